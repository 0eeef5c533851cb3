"""A verifier: a classifier of worked solutions, whose choices are No and Yes.

Its rows are graded solutions, which `data.prompt_template` makes into prompts, or ready-made
prompts with a response that starts with a verdict. It gives any text a confident score, which in
another prompt than its own means nothing. So a caller's row is put into that prompt, or refused.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from sft_core.base.errors import BadInput, Unusable
from sft_core.config.settings import DataSettings, Recipe
from sft_core.data.example import SOLUTION_HEADING, Example, exchange, verdicts_of
from sft_core.data.formats.cells import plain_name
from sft_core.data.prompt_template import render_prompt, variables_of
from sft_core.data.row_reader import VERDICT, Unanswered
from sft_core.data.source import Source
from sft_core.objectives.base import Prediction
from sft_core.objectives.classifier import Classifier, check_choices, choosing_among
from sft_core.objectives.ready_made import Blank, PromptSamples, ReadyMade
from sft_core.store.models import RowForm

_CARD_TEXTS = {
    "question": "What is 7 + 5?",
    "solution": "7 + 5 = 12. The answer is 12.",
    "prompt": "What is 7 + 5?",
    "statement": "Statement: Paris is in France. True or false?",
    "text": "The sum of 7 and 5 is",
}
_SOLUTION_COLUMNS = ("solution", "completion", "response", "output")

_GIVE_BOTH = "Give the row a `question` and a `solution`"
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


class Verifier(Classifier):
    name = "verifier"
    needs = (
        "rows with a `question`, a `solution` and a `label`, or data.verdict with responses that "
        "start with Yes or No"
    )

    def takes(self, form: RowForm) -> bool:
        return form.labelled and form.kind != "statement"

    def render(self, example: Example, prompt_template: str, responses: Sequence[str]) -> Example:
        if example.kind != "graded":
            return example
        prompt = render_prompt(prompt_template, example.fields)
        turns = exchange(prompt, responses[example.label or 0])
        return example.but(messages=turns, choices=verdicts_of(responses))

    def prompt_template(self, form: RowForm, data: DataSettings) -> str | None:
        return data.prompt_template if form.kind == "graded" else None

    def ready_made(self, form: RowForm, data: DataSettings) -> ReadyMade | None:
        if not form.verdicts:
            return None
        is_own = tuple(verdicts_of(data.responses)) == form.verdicts
        responses = data.responses if is_own else form.verdicts
        return ReadyMade(frame=form.frame, verdicts=form.verdicts, responses=responses)

    def query_settings(self, form: RowForm, own: DataSettings, now: DataSettings) -> DataSettings:
        # A model that was trained on ready-made prompts never used its recipe's template.
        template = now.prompt_template if form.verdicts else own.prompt_template
        return own.but(verdict=True, prompt_template=template)

    def query_shapes(self, form: RowForm) -> list[Unanswered]:
        """A question and a solution win over a `prompt` where sft can write the model's prompt, as
        an RL dataset has a prompt of its own."""
        [label] = super().query_shapes(form)
        response = label._replace(roles=("response", "output"))
        return [response, label] if form.verdicts and not form.frame else [label, response]

    def query_roles(self, form: RowForm) -> tuple[str, ...]:
        return ("question", "solution") if form.frame else super().query_roles(form)

    def check_record(self, example: Example, record: Mapping[str, Any], source: Source) -> None:
        """A row with a `prompt` is read as a finished one, which its solution must be part of."""
        if example.kind in ("graded", "statement"):
            return
        prompt = "".join(example.messages[-2]["content"].split())
        columns = (*_SOLUTION_COLUMNS, plain_name(source.columns.get("solution", "solution")))
        for name in (name for name in record if plain_name(name) in columns):
            text = _last_words(record[name])
            is_verdict = plain_name(name) != "solution" and VERDICT.match(text)
            if not is_verdict and "".join(text.split()) not in prompt:
                raise Unusable(f"the solution in `{name}` is not in the row's prompt. {_GIVE_BOTH}")

    def prompter(
        self, form: RowForm, data: DataSettings, samples: PromptSamples
    ) -> Callable[[Example], Example]:
        return _TrainedPrompt(form, data, samples).around

    def reward(self, prediction: Prediction) -> float:
        return prediction["score"]

    def label_names(self, form: RowForm, data: DataSettings) -> Sequence[str]:
        return form.verdicts or verdicts_of(data.responses)

    def card_choices(self, form: RowForm, data: DataSettings) -> Example | None:
        return choosing_among(self.label_names(form, data))

    def card_row(self, form: RowForm, data: DataSettings) -> dict[str, str]:
        if form.frame:
            return {"prompt": form.frame.around(_CARD_TEXTS["question"], _CARD_TEXTS["solution"])}
        template = self.prompt_template(form, data)
        names = variables_of(template) if template else ("prompt",)
        return {name: _CARD_TEXTS.get(name, "...") for name in names}


class SolutionVerifier(Verifier):
    """What step verifiers and critics have in common. They write their own prompts, so they take no
    ready-made ones, and their rows are read in the formats that have steps."""

    def takes(self, form: RowForm) -> bool:
        return form.kind == "graded"

    def check(self, recipe: Recipe) -> None:
        if recipe.data.train_on != "response":
            raise BadInput(f"objective: {self.name} needs data.train_on=response.")

    def query_shapes(self, form: RowForm) -> list[Unanswered]:
        return [Unanswered(("label",), "No")]

    def prompter(
        self, form: RowForm, data: DataSettings, samples: PromptSamples
    ) -> Callable[[Example], Example]:
        """With no wrong step, each has a prompt."""
        return lambda example: example.in_steps(self.separator(form, data)).but(label=1)


class _TrainedPrompt:
    """The prompt that one verifier was trained on."""

    def __init__(self, form: RowForm, data: DataSettings, samples: PromptSamples) -> None:
        self._form, self._data, self._samples = form, data, samples
        self._ready_made = ReadyMade(
            frame=form.frame, verdicts=form.verdicts, responses=form.verdicts
        )

    def around(self, example: Example) -> Example:
        check_choices(example)
        if example.kind == "statement":
            if not self._data.sources:  # A mix may have had rows of any kind.
                raise Unusable(f"this model is a verifier, and takes no `statement`. {_GIVE_BOTH}")
            return example
        if example.kind != "graded":
            return self._checked_whole(example)
        if self._form.frame:
            return self._ready_made.framed(example.but(label=0))
        if not self._form.verdicts:
            return example  # `render` writes its prompt, as in training.
        if self._fault_of_template:
            raise Unusable(self._fault_of_template)
        return self._as_pair(example, render_prompt(self._data.prompt_template, example.fields))

    def _checked_whole(self, example: Example) -> Example:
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
        raise Unusable(f"the row's prompt is not one that this model was trained on. {_GIVE_BOTH}")

    @cached_property
    def _own_words(self) -> Blank | None:
        if frame := self._form.frame:
            return Blank((frame.before, frame.between, frame.after))
        return None if self._form.verdicts else Blank.of(self._data.prompt_template)

    @cached_property
    def _fault_of_template(self) -> str | None:
        """The held-out rows have been through the chat template, so the blank goes through too."""
        if not self._samples.held_out:
            return _NOTHING_TO_COMPARE

        def as_the_model_gets(prompt: str) -> str:
            return self._samples.prompt_of(self._as_pair(Example(kind="pair", group=""), prompt))

        blank = Blank.of(self._data.prompt_template, as_the_model_gets)
        first, last = blank.texts[0], blank.texts[-1]
        prompts = []
        for text in self._samples.held_out:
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


def _last_words(cell: Any) -> str:
    """A cell's text, its last step, or what the assistant says at the end of its turns."""
    last = cell[-1] if isinstance(cell, list) and cell else cell
    if isinstance(last, dict) and last.get("role") == "assistant":
        last = last.get("content")
    return last if isinstance(last, str) else ""
