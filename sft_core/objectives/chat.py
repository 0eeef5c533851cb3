"""A chat model: it writes a response, and is judged by its loss on held-out responses."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import pandas as pd

from sft_core.base.errors import Unusable
from sft_core.config.settings import DataSettings, Recipe
from sft_core.data.example import Example
from sft_core.data.row_reader import Unanswered
from sft_core.data.tables import NO_LABEL
from sft_core.metrics import LIKELIHOOD, MetricSet
from sft_core.metrics.bounds import Estimate
from sft_core.objectives.base import EncodedQuery, GateMetric, Inference, Objective, Prediction
from sft_core.objectives.ready_made import PromptSamples
from sft_core.store.models import RowForm


class Chat(Objective):
    name = "chat"
    needs = "conversations, prompts with responses, or texts, with no labels and no data.verdict"
    rows = "rows without labels"
    # Per byte, so that models with different tokenizers can be compared.
    gate = GateMetric("loss_per_byte", "loss per byte", Estimate.of_relative_fall, is_loss=True)
    metric_sets: ClassVar[tuple[MetricSet, ...]] = (LIKELIHOOD,)
    converses = True

    def takes(self, form: RowForm) -> bool:
        return not (form.labelled or form.paired)

    def query_shapes(self, form: RowForm) -> list[Unanswered]:
        response, nothing = Unanswered(("response", "output"), "No"), Unanswered((), "No")
        return [nothing, response] if form.kind == "text" else [response, nothing]

    def prompter(
        self, form: RowForm, data: DataSettings, samples: PromptSamples
    ) -> Callable[[Example], Example]:
        def checked(example: Example) -> Example:
            refuse_solutions(example, form, data)
            return example

        return checked

    def answer(
        self, model: Inference, queries: Sequence[EncodedQuery], form: RowForm, recipe: Recipe
    ) -> list[Prediction]:
        return [
            {"response": each.text, "tokens": each.tokens, "cut_off": each.cut_off}
            for each in model.generate(queries)
        ]

    def measures(self, table: pd.DataFrame) -> bool:
        return "label" in table and bool((table.label == NO_LABEL).all())


def refuse_solutions(example: Example, form: RowForm, data: DataSettings) -> None:
    """For a model that is no verifier. A mix may have had rows of any kind."""
    if example.kind == "graded" and not data.sources:
        own = form.kind if form.kind in ("statement", "text") else "prompt"
        raise Unusable(f"this model was not trained to judge solutions. Give it a `{own}`")
