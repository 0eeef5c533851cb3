"""The form of the rows that a model was trained on, so that later rows can be given the same."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple, Self

from tokenizers import Tokenizer

from sft_core.base.errors import Unusable
from sft_core.config.settings import DataSettings
from sft_core.data.example import QUESTION_HEADING, SOLUTION_HEADING, Example, exchange
from sft_core.data.prompt_template import render_prompt, variables_of
from sft_core.data.tables import read_rows
from sft_core.store.models import PromptFrame, RowForm
from sft_core.text.rendering import Renderer

# With fewer questions than this, what their prompts have in common may be chance.
_LEAST_QUESTIONS = 5
_MOST_ROWS = 1000
_ROLES = ("question", "solution")

_PLACE = re.compile(r"Q7x(\d+)x7Q", re.IGNORECASE)
# How a prompt introduces its question or its solution: `Problem:`, `<problem>` or a heading.
_LABEL = re.compile(r"\s|#|[*_]*[^\W\d]+(?: [^\W\d]+){0,5}[*_]*:|[<\[][^\W\d]+[>\]]")


class Blank(NamedTuple):
    """A prompt with its variables left out."""

    texts: tuple[str, ...]
    """What stands before, between and after them."""
    names: tuple[str, ...] = _ROLES

    @classmethod
    def of(cls, template: str, wrap: Callable[[str], str] = str) -> Self:
        """Of `data.prompt_template`, as `wrap` leaves the prompt."""
        names = variables_of(template)
        places = {name: f"Q7x{number}x7Q" for number, name in enumerate(names)}
        pieces = _PLACE.split(wrap(render_prompt(template, places)))
        return cls(tuple(pieces[::2]), tuple(names[int(number)] for number in pieces[1::2]))

    def stripped(self) -> Self:
        return self._replace(texts=tuple(text.strip() for text in self.texts))

    def values_in(self, prompt: str) -> list[str] | None:
        """What the prompt has in each variable's place. None if it has other words around them."""
        if not (
            self.names and prompt.startswith(self.texts[0]) and prompt.endswith(self.texts[-1])
        ):
            return None
        rest, values = prompt[len(self.texts[0]) : len(prompt) - len(self.texts[-1])], []
        for text in self.texts[1:-1]:
            if text not in rest:
                return None
            value, rest = rest.split(text, 1) if text else ("", rest)
            values.append(value)
        return [*values, rest]

    def fits(self, prompt: str) -> bool:
        """Whether the prompt has these words, around a question and a solution."""
        values = dict(zip(self.names, self.values_in(prompt) or (), strict=False))
        return bool(values) and all(values.get(name, name).strip() for name in _ROLES)

    def accounts_for(self, prompts: Sequence[str]) -> bool:
        """Whether it writes these prompts, and leaves none of their own words to the variables.
        `{{ question }} {{ solution }}` would otherwise fit any prompt."""
        found = list(map(self.values_in, prompts))
        if None in found or not set(_ROLES) <= set(self.names):
            return False
        by_variable = zip(*filter(None, found), strict=True)
        return not any(map(_share_words, by_variable, self.names, self.texts))


def form_of(held_out: Path, prompt_template: str | None = None) -> RowForm:
    """In a mix, graded solutions stand for the model's task, or else any rows with a label."""
    bodies: dict[int, list[str]] = defaultdict(list)
    for row in read_rows(held_out):
        if len(bodies[row.member]) < _MOST_ROWS:
            bodies[row.member].append(row.body)
    sources = [list(map(Example.model_validate_json, each)) for each in bodies.values()]
    examples = min(sources, key=lambda each: (each[0].kind != "graded", each[0].label is None))
    first = examples[0]
    verdicts = tuple(first.choices) if first.kind != "statement" else ()
    form = RowForm(kind=first.kind, labelled=first.label is not None, verdicts=verdicts)
    if not verdicts:
        return form
    return form.but(frame=frame_of(examples) or _frame_in(prompt_template, examples))


def frame_of(examples: list[Example]) -> PromptFrame | None:
    """What ready-made verifier prompts, such as VeriThinker's, all have around their question and
    solution: whole lines, the headings, and white space. None if they have no solution heading."""
    systems, openings, closings = set(), [], []
    for example in examples:
        *context, asked, _ = example.messages
        opening, heading, closing = asked["content"].rpartition(SOLUTION_HEADING)
        if not heading or [turn["role"] for turn in context] not in ([], ["system"]):
            return None
        systems.add(context[0]["content"] if context else "")
        openings.append(opening)
        closings.append(closing)
    if len(set(openings)) < _LEAST_QUESTIONS or len(systems) > 1:
        return None
    if QUESTION_HEADING in openings[0] and QUESTION_HEADING not in commonprefix(openings):
        return None  # Their instructions differ.

    before = _found(rf"^(.*{QUESTION_HEADING}\s*|.*\n)", commonprefix(openings))
    ending = _found(r"\n.*|\s*\Z", _common_suffix(openings))
    if QUESTION_HEADING not in before and _LABEL.match(commonprefix(openings)[len(before) :]):
        return None  # It may be the prompt's, or the start of every question.
    return PromptFrame(
        system=systems.pop(),
        before=before,
        between=ending + SOLUTION_HEADING + _found(r"^\s*", commonprefix(closings)),
        after=_found(r"\n.*", _common_suffix(closings)),
    )


def framed(example: Example, form: RowForm, responses: Sequence[str]) -> Example:
    """A graded row as the ready-made prompt that a model of this form was trained on."""
    assert form.frame
    prompt = form.frame.around(example.fields["question"], example.fields["solution"])
    return example.but(
        kind="pair",
        messages=exchange(prompt, responses[example.label or 0], form.frame.system),
        choices=list(form.verdicts),
        fields={},
        group=prompt.rpartition(SOLUTION_HEADING)[0] or prompt,
    )


def _frame_in(template: str | None, examples: list[Example]) -> PromptFrame | None:
    """The template as a frame, if it writes the prompts of these rows."""
    contexts = {tuple((t["role"], t["content"]) for t in each.messages[:-2]) for each in examples}
    context = dict(contexts.pop()) if len(contexts) == 1 else None
    if not template or context is None or set(context) - {"system"}:
        return None
    try:
        blank = Blank.of(template)
    except Unusable:
        return None
    prompts = [example.messages[-2]["content"] for example in examples]
    if blank.names != _ROLES or not blank.accounts_for(prompts):
        return None
    before, between, after = blank.texts
    frame = PromptFrame(
        system=context.get("system", ""), before=before, between=between, after=after
    )
    # A template that branches or filters is more than the words around its variables.
    probe = {"question": " Is <a> so? ", "solution": "\nIt Is."}
    return frame if render_prompt(template, probe) == frame.around(**probe) else None


def _share_words(values: Sequence[str], name: str, before: str) -> bool:
    """Whether a variable's values all have a label in front, or a line of words in common. The
    few rows of one question may well share a line that has its answer, so one with a digit is no
    sign. A solution does not end by asking something."""
    opening, is_one = commonprefix(values), len(set(values)) == 1
    if opening[:1].isspace() or _common_suffix(list(values))[-1:].isspace():
        return True
    # A single question that has its label may itself start with `Solve for x:`.
    if _LABEL.match(opening) and not (is_one and before.rstrip().endswith(":")):
        return True
    if name == "solution" and all(value.endswith(("?", ":")) for value in values):
        return True
    lines = set.intersection(*(set(value.splitlines()) for value in values))
    return not is_one and any(_is_words(line) for line in lines)


def _is_words(line: str) -> bool:
    return not re.search(r"\d|\\", line) and bool(re.search(r"[^\W\d]{2}(?:[:?>]|\W+\w)", line))


def _common_suffix(texts: list[str]) -> str:
    return commonprefix([text[::-1] for text in texts])[::-1]


def _found(pattern: str, text: str) -> str:
    return match[0] if (match := re.search(pattern, text, re.DOTALL)) else ""


# JOINED: `TrainedPrompt`: puts a row into the prompt that a model was trained on, or refuses it.
# JOINED: A verifier gives any text a confident score. In another prompt than its own, that means
# JOINED: nothing.

GIVE_BOTH = "Give the row a `question` and a `solution`"

_OWN_WORDS = "this model was trained on ready-made prompts, and data.prompt_template"
_GIVE_WHOLE = "give each row its whole `prompt`"
_NOT_REPRODUCED = (
    f"{_OWN_WORDS} does not write those. Set it to their exact words, with {{{{ question }}}} and "
    f"{{{{ solution }}}} where those stood, or {_GIVE_WHOLE}"
)
_NOTHING_TO_COMPARE = (
    f"{_OWN_WORDS} cannot be checked, as an export holds none of them. Load the model where it was "
    f"trained, or {_GIVE_WHOLE}"
)


class TrainedPrompt:
    def __init__(
        self,
        form: RowForm,
        data: DataSettings,
        renderer: Renderer,
        tokenizer: Tokenizer,
        held_out: Sequence[list[int]],
    ) -> None:
        """`held_out` has the ids of a few rows that the model was validated on, if any are kept."""
        self._form, self._data, self._renderer = form, data, renderer
        self._tokenizer, self._held_out = tokenizer, held_out

    def around(self, example: Example) -> Example:
        form = self._form
        self._check_kind(example)
        if not form.is_verifier or example.kind == "statement":
            return example
        if example.kind != "graded":
            return self._ready_made(example)
        if form.frame:
            return framed(example.but(label=0), form, form.verdicts)
        if not form.verdicts:
            return example
        if self._fault_of_template:
            raise Unusable(self._fault_of_template)
        return self._as_pair(example, render_prompt(self._data.prompt_template, example.fields))

    def _check_kind(self, example: Example) -> None:
        form = self._form
        if form.labelled and example.label is None:
            raise Unusable("the row has no choices for the model to pick from")
        if self._data.sources:  # A mix may have had rows of any kind.
            return
        if form.is_verifier and example.kind == "statement":
            raise Unusable(f"this model is a verifier, and takes no `statement`. {GIVE_BOTH}")
        if not form.is_verifier and example.kind == "graded":
            own = form.kind if form.kind in ("statement", "text") else "prompt"
            raise Unusable(f"this model was not trained to judge solutions. Give it a `{own}`")

    def _ready_made(self, example: Example) -> Example:
        """A row that brings its whole prompt must have the words of the trained ones."""
        if not (own := self._own_words):
            return example
        *context, asked, _ = example.messages
        if self._data.sources and SOLUTION_HEADING in asked["content"]:
            return example
        system = self._form.frame.system if self._form.frame else ""
        expected = exchange("", "", system)[:-2]
        prompt = asked["content"]
        if context in ([], expected) and (own.fits(prompt) or own.stripped().fits(prompt.strip())):
            return example.but(messages=[*expected, *example.messages[-2:]])
        raise Unusable(f"the row's prompt is not one that this model was trained on. {GIVE_BOTH}")

    @cached_property
    def _own_words(self) -> Blank | None:
        if frame := self._form.frame:
            return Blank((frame.before, frame.between, frame.after))
        return None if self._form.verdicts else Blank.of(self._data.prompt_template)

    @cached_property
    def _fault_of_template(self) -> str | None:
        """The held-out rows have been through the chat template, so the blank goes through too."""
        if not self._held_out:
            return _NOTHING_TO_COMPARE

        def as_the_model_gets(prompt: str) -> str:
            pair = self._as_pair(Example(kind="pair", group=""), prompt)
            [passage] = self._renderer.render(pair).passages
            text = passage.text[: passage.responses[-1][0]]
            return decode(self._tokenizer.encode(text, add_special_tokens=False).ids)

        def decode(ids: list[int]) -> str:
            return self._tokenizer.decode(ids, skip_special_tokens=False)

        blank = Blank.of(self._data.prompt_template, as_the_model_gets)
        first, last = blank.texts[0], blank.texts[-1]
        prompts = []
        for text in map(decode, self._held_out):
            # A row may have a BOS before its prompt, and has its response after it.
            end = text.rfind(last) + len(last) if last else self._start_of_verdict(text)
            prompts.append(text[max(text.find(first), 0) : end])
        return None if blank.accounts_for(prompts) else _NOT_REPRODUCED

    def _start_of_verdict(self, text: str) -> int:
        return max(map(text.rfind, self._form.verdicts))

    def _as_pair(self, example: Example, prompt: str) -> Example:
        verdicts = list(self._form.verdicts)
        messages = exchange(prompt, verdicts[0])
        return example.but(kind="pair", messages=messages, choices=verdicts, label=0)
