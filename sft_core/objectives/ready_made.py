"""Ready-made verifier prompts: rows that came with their whole prompt, as VeriThinker's do.

A model that was trained on those has never seen `data.prompt_template`. To judge a question and a
solution that come apart, it needs the words that stood around them in training: its *frame*.
"""

import re
from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import NamedTuple, Self

from sft_core.base.errors import Unusable
from sft_core.base.frozen import Frozen
from sft_core.data.example import QUESTION_HEADING, SOLUTION_HEADING, Example, exchange
from sft_core.data.prompt_template import render_prompt, variables_of
from sft_core.store.models import PromptFrame

# With fewer questions than this, what their prompts have in common may be chance.
_LEAST_QUESTIONS = 5
_ROLES = ("question", "solution")

_PLACE = re.compile(r"Q7x(\d+)x7Q", re.IGNORECASE)
# How a prompt introduces its question or its solution: `Problem:`, `<problem>` or a heading.
_LABEL = re.compile(r"\s|#|[*_]*[^\W\d]+(?: [^\W\d]+){0,5}[*_]*:|[<\[][^\W\d]+[>\]]")


class ReadyMade(Frozen):
    """What is known of a model's ready-made prompts."""

    frame: PromptFrame | None
    """None if sft could not tell what they have in common."""
    verdicts: tuple[str, ...]
    responses: tuple[str, ...]
    """For each label: its word, and the whole response that starts with it."""

    def framed(self, graded: Example) -> Example:
        """A graded solution as one of those prompts."""
        assert self.frame
        prompt = self.frame.around(graded.fields["question"], graded.fields["solution"])
        return graded.but(
            kind="pair",
            messages=exchange(prompt, self.responses[graded.label or 0], self.frame.system),
            choices=list(self.verdicts),
            fields={},
            group=prompt.rpartition(SOLUTION_HEADING)[0] or prompt,
        )


class PromptSamples(NamedTuple):
    """For a model with no frame: the means to check whether a template writes its prompts."""

    held_out: Sequence[str]
    """A few rows that it was validated on, as it read them. An export has none."""
    prompt_of: Callable[[Example], str]
    """The text that it would read before its response to an example."""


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


def frame_of(examples: list[Example], prompt_template: str | None = None) -> PromptFrame | None:
    return _common_frame(examples) or _frame_in(prompt_template, examples)


def _common_frame(examples: list[Example]) -> PromptFrame | None:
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
    ending = _found(r"\n.*|\s*\Z", common_suffix(openings))
    if QUESTION_HEADING not in before and _LABEL.match(commonprefix(openings)[len(before) :]):
        return None  # It may be the prompt's, or the start of every question.
    return PromptFrame(
        system=systems.pop(),
        before=before,
        between=ending + SOLUTION_HEADING + _found(r"^\s*", commonprefix(closings)),
        after=_found(r"\n.*", common_suffix(closings)),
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
    if opening[:1].isspace() or common_suffix(list(values))[-1:].isspace():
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


def common_suffix(texts: list[str]) -> str:
    return commonprefix([text[::-1] for text in texts])[::-1]


def _found(pattern: str, text: str) -> str:
    return match[0] if (match := re.search(pattern, text, re.DOTALL)) else ""
