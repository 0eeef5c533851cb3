"""A verifier's probes, from the held-out rows to the share of each that it fails."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import pandas as pd

from sft_core.data.source import RowTable
from sft_core.data.tables import HOLDOUT
from sft_core.evaluation.rereading import as_read_by, in_own_steps
from sft_core.evaluation.scoring import Evaluator, NoReadableRow
from sft_core.metrics.bounds import Estimate
from sft_core.metrics.classification import picks
from sft_core.objectives import objective_of
from sft_core.store import Part
from sft_core.store.models import Model
from sft_core.store.runs import Metrics
from sft_core.trust.findings import PREFIX
from sft_core.trust.probes import PROBE_LIST, PROBES, RESTYLED, ProbeStats, probes_work

_UNSCORED = "each is too long for the model, or is made of a row that was left out"


@dataclass(frozen=True)
class Probes:
    """Those of one model, which are made of the held-out rows as it reads them."""

    model: Model
    rows: pd.DataFrame
    """Their `PROBE_LIST`, by id. The methods below add columns to it, in their order."""
    inapplicable: dict[str, str]
    tokens: Part | None

    @classmethod
    def of(cls, evaluator: Evaluator, model: Model, table: RowTable) -> Self:
        do, recipe = evaluator.do, model.scoring_recipe(evaluator.recipe)
        own = as_read_by(model, table, do).rows
        made = do(probes_work(own, recipe.data.prompt_template, recipe.validation.max_rows))
        rows, tokens = pd.read_parquet(made.folder / PROBE_LIST).set_index("id"), None
        if len(rows):
            with suppress(NoReadableRow):
                table = in_own_steps(model, table.but(rows=made.part(HOLDOUT)), do)
                tokens = evaluator.tokenized(recipe, model.tokenizer, table)
        return cls(model, rows if tokens else rows[:0], ProbeStats.of(made).absent, tokens)

    def scored(self, evaluator: Evaluator, who: str) -> Self:
        """With the model's prediction for each."""
        if not self.tokens:
            return self
        scores = evaluator.scores(self.model, self.tokens, f"{who} on the probes", is_capped=False)
        predicted = objective_of(self.model).with_predictions(scores)
        return replace(self, rows=self.rows.join(predicted, how="inner"))

    def beside(self, held_out: pd.DataFrame) -> Self:
        """Those that are made of these scored rows, with their `parents_score`. A probe has
        `failed` if it is accepted or, if it is restyled, gets another verdict than its parent."""
        if (rows := self.rows[self.rows.parent.isin(held_out.index)]).empty:
            return replace(self, rows=rows)
        parents = held_out.loc[rows.parent].set_axis(rows.index)
        expected = picks(parents).where(rows.probe == RESTYLED, rows.label)
        found = {"failed": picks(rows) != expected, "parents_score": parents.predicted_score}
        return replace(self, rows=rows.assign(**found))

    @property
    def metrics(self) -> Metrics:
        found = Metrics()
        for probe in (each for each in PROBES if each not in self.absent):
            rate, low, high = _failure_rate(self.rows[self.rows.probe == probe])
            name = f"{PREFIX}.{probe}"
            found |= {name: rate, f"{name}_low": low, f"{name}_high": high}
        return found

    @property
    def absent(self) -> dict[str, str]:
        """Why each probe that has no figure has none."""
        missing = (each for each in PROBES if each not in set(self.rows.probe))
        return {each: self.inapplicable.get(each, _UNSCORED) for each in missing}


def _failure_rate(probes: pd.DataFrame) -> tuple[float, float, float]:
    """With its 95% interval, for which the probes of one group count as one."""
    estimate = Estimate.of_mean(probes.group, probes.failed.astype(int), least=0)
    return float(probes.failed.mean()), *estimate.interval(least=0)
