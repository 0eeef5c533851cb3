"""The model's own process: from queries to predictions, by the code that validation uses."""

import logging
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby

import numpy as np

from sft_core.base.errors import Failure, Unusable
from sft_core.config.settings import Recipe
from sft_core.data.example import SOLUTION_HEADING, Example, exchange
from sft_core.data.expressions.prompt_template import render_prompt
from sft_core.data.row_form import framed
from sft_core.evaluation.metrics.calibration import probabilities
from sft_core.inference.engine import Engine
from sft_core.inference.generation import Prompt, Sampling
from sft_core.inference.judge import Case
from sft_core.loaded.queries import Answers, Prediction, Query, isolating, rejected
from sft_core.model.spec import DeviceMap, ModelSpec
from sft_core.store.models import RowForm
from sft_core.store.samples import Sample
from sft_core.text.encoding import Encoded, Encoder, TokenizeSettings
from sft_core.text.profile import Profile
from sft_core.text.rendering import Rendered, Renderer, TemplateSettings, verdicts_of

_warn_once = cache(logging.getLogger(__name__).warning)

_NO_FRAME = (
    "This model was trained on ready-made prompts, whose form is not known. A question and a "
    "solution are put into data.prompt_template, so make that match them."
)
_NO_SOLUTION = (
    f"A row's prompt has no `{SOLUTION_HEADING}`, unlike those that this model was trained on. "
    "Give the row a `question` and a `solution` instead."
)


class Answerer:
    def __init__(self) -> None:
        self._engine = Engine()

    def use(
        self, spec: ModelSpec, device_map: DeviceMap | None, recipe: Recipe, form: RowForm
    ) -> None:
        profile, self._data, self._form = Profile.read(spec.tokenizer), recipe.data, form
        self._renderer = Renderer(TemplateSettings.of(recipe), profile, recipe.model.template_name)
        self._encoder = Encoder(TokenizeSettings.of(recipe.data), spec.tokenizer)
        self._engine.use(spec, device_map)
        self._judge = self._engine.judge if form.labelled else None

    def answer(self, batch: Sequence[Query]) -> Answers:
        return isolating(self._answer, batch, Failure)

    def _answer(self, batch: Sequence[Query]) -> Answers:
        examples = [query.example for query in batch]
        found, rows = {}, {}
        for index, result in self._encoded(examples):
            if isinstance(result, Unusable):
                found[index] = rejected(result)
            elif (length := len(result.sequences[-1].ids)) > (batch[index].max_length or length):
                limit = f"data.max_length is {batch[index].max_length:,}"
                found[index] = rejected(f"the row is too long: {length:,} tokens, and {limit}")
            else:
                rows[index] = result
        prompts = {at: row.sequences[-1].ids[: row.prompt_length] for at, row in rows.items()}
        if rows:
            self._engine.check_vocabulary(np.array(list(map(max, prompts.values()))))
        if not self._judge:
            found |= self._responses(batch, prompts)
            return Answers([found[index] for index in range(len(batch))])

        cases = [Case(np.array(prompts[at], np.int32), row.choices) for at, row in rows.items()]
        before = self._judge.positions
        for index, likelihoods in zip(rows, self._judge.log_likelihoods(cases), strict=True):
            words = examples[index].choices or self._verdicts
            found[index] = _verdict(likelihoods, words)
        return Answers(
            [found[index] for index in range(len(batch))],
            tokens=sum(map(len, prompts.values())),
            positions=self._judge.positions - before,
        )

    @property
    def _verdicts(self) -> Sequence[str]:
        return self._form.verdicts or verdicts_of(self._data.responses)

    def _encoded(self, examples: list[Example]) -> Iterator[tuple[int, Encoded | Unusable]]:
        rendered: dict[int, Rendered] = {}
        for index, example in enumerate(examples):
            try:
                if self._form.labelled and example.label is None:
                    raise Unusable("the row has no choices for the model to pick from")
                rendered[index] = self._renderer.render(self._as_trained(example))
            except Unusable as reason:
                yield index, reason
        labels = [examples[index].label or 0 for index in rendered]
        yield from zip(rendered, self._encoder.encode(list(rendered.values()), labels), strict=True)

    def _as_trained(self, example: Example) -> Example:
        """A question and its solution, for a verifier that was trained on ready-made prompts."""
        fields, frame, verdicts = example.fields, self._form.frame, list(self._form.verdicts)
        if frame and example.messages and SOLUTION_HEADING not in example.messages[-2]["content"]:
            _warn_once(_NO_SOLUTION)
        if example.kind != "graded" or not verdicts:
            return example
        if frame:
            return framed(example.but(label=0), self._form, verdicts)
        _warn_once(_NO_FRAME)
        messages = exchange(render_prompt(self._data.prompt_template, fields), verdicts[0])
        return example.but(kind="pair", messages=messages, choices=verdicts, label=0)

    def _responses(
        self, batch: Sequence[Query], prompts: dict[int, list[int]]
    ) -> dict[int, Prediction]:
        def limit_of(index: int) -> int:
            return batch[index].max_new_tokens

        samples: list[Sample] = []
        for limit, indexes in groupby(sorted(prompts, key=limit_of), limit_of):
            asked = [Prompt(key=index, ids=prompts[index]) for index in indexes]
            self._engine.generate(asked, Sampling(max_tokens=limit), samples.extend)
        return {
            each.prompt: {"response": each.text, "tokens": each.tokens, "cut_off": each.cut_off}
            for each in samples
        }


def _verdict(log_likelihoods: np.ndarray, words: Sequence[str]) -> Prediction:
    chances, label = probabilities(log_likelihoods).tolist(), int(log_likelihoods.argmax())
    names = [word.strip() for word in words]
    prediction = {
        "verdict": names[label],
        "label": label,
        "probability": chances[label],
        "probabilities": dict(zip(names, chances, strict=True)),
    }
    if len(names) != 2:
        return prediction | {"log_odds": None}
    odds = float(log_likelihoods[1] - log_likelihoods[0])
    return prediction | {"log_odds": odds, "score": chances[1]}


ANSWERER = Answerer()
"""The one that a replica's calls go to."""
