"""`TrainedPrompt`: puts a row into the prompt that a model was trained on, or refuses it.

A verifier gives any text a confident score. In another prompt than its own, that means nothing.
"""

from collections.abc import Sequence
from functools import cached_property

from tokenizers import Tokenizer

from sft_core.base.errors import Unusable
from sft_core.config.settings import DataSettings
from sft_core.data.example import SOLUTION_HEADING, Example, exchange
from sft_core.data.prompt_template import render_prompt
from sft_core.data.row_form import Blank, framed
from sft_core.store.models import RowForm
from sft_core.text.rendering import Renderer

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
