"""`ScoreTables`: models' scores of the same rows, and the paired comparison between them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from sft_core.base.frozen import Frozen
from sft_core.metrics.bounds import Estimate, folds_by_group
from sft_core.objectives import objective_for_table
from sft_core.objectives.base import Objective
from sft_core.operations.progress import Meter
from sft_core.reports.sections import Span, WithInterval
from sft_core.store.runs import Metrics, is_bound

PLAIN = "plain"
"""In a mix, the prefix of the metrics of those rows that the gate does not judge on."""

_ONE_SIDE = 0.975
# With this many, the jackknife's interval varies in width by about a ninth.
_BLOCKS = 40


class Difference(Frozen):
    """One metric of a model, less that of its reference."""

    metric: str
    value: float
    reference: float
    difference: float
    low: float | None = None
    high: float | None = None
    """The 95% interval of `difference`. None where there is too little to tell."""

    @classmethod
    def of(
        cls,
        metric: str,
        value: float,
        reference: float,
        interval: tuple[float, float] | None = None,
    ) -> Self:
        low, high = interval or (None, None)
        figures = {"value": value, "reference": reference, "difference": value - reference}
        return cls(metric=metric, low=low, high=high, **figures)

    @property
    def in_words(self) -> Span:
        figures = (self.difference, self.low or 0, self.high or 0)
        difference, low, high = (f"{round(each, 3) + 0.0:+.3f}" for each in figures)
        return difference if self.low is None else WithInterval(difference, f"{low} to {high}")

    @property
    def is_clear(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high


@dataclass(frozen=True)
class ScoreTables:
    """A model's scores and its references', of the same rows in the same order."""

    objective: Objective
    ours: pd.DataFrame
    references: Mapping[str, pd.DataFrame]
    """Under what each is called. Metrics and differences are beside the first."""

    @classmethod
    def of(
        cls, named: str | None, ours: pd.DataFrame, references: Mapping[str, pd.DataFrame]
    ) -> Self:
        """With each row's prediction. The `named` objective makes those, if these rows suit it."""
        objective = objective_for_table(named, ours)
        return cls(objective, ours, references).each(objective.with_predictions)

    def each(self, change: Callable[[pd.DataFrame], pd.DataFrame]) -> Self:
        """With every table changed alike, such as to some of its rows."""
        references = {name: change(table) for name, table in self.references.items()}
        return replace(self, ours=change(self.ours), references=references)

    def only(self, rows: pd.Index) -> Self:
        return self.each(lambda table: table.loc[rows])

    @property
    def theirs(self) -> pd.DataFrame:
        return next(iter(self.references.values()))

    @cached_property
    def judged(self) -> Self:
        """The rows of a mix that a model is judged by."""
        return self.each(self.objective.judged_rows)

    @property
    def groups(self) -> int:
        """How many count towards a gain."""
        return self.objective.compared_rows(self.judged.ours).group.nunique()

    @cached_property
    def metrics(self) -> Metrics:
        return metrics_of(self.objective, self.ours)

    @cached_property
    def reference_metrics(self) -> Metrics:
        return metrics_of(self.objective, self.theirs) if self.references else {}

    def gains(self) -> dict[str, Estimate]:
        """How much better ours is than each reference, in the gate's metric."""
        judged, gain = self.judged, self.objective.gate.gain
        return {name: gain(judged.ours, table) for name, table in judged.references.items()}

    def differences(self, prefix: str = "") -> list[Difference]:
        """The gate's metric has the gate's interval, and every other has a jackknife's."""
        own, other = self.metrics, self.reference_metrics
        found = {n: own[n] - other[n] for n in own if n in other and not is_bound(n)}
        if not found or _is_one_model(self.ours, self.theirs):
            intervals = dict.fromkeys(found, (0.0, 0.0))
        elif self.groups < 2:
            intervals = {}
        else:
            intervals = dict(self._jackknife(found))
            intervals[self.objective.gate.name] = self._gates_interval()
        return [Difference.of(prefix + n, own[n], other[n], intervals.get(n)) for n in found]

    def _gates_interval(self) -> tuple[float, float]:
        gate, gain = self.objective.gate, next(iter(self.gains().values()))
        low, high = gain.lower(_ONE_SIDE), gain.upper(_ONE_SIDE)
        reference = self.reference_metrics[gate.name]
        return (-high * reference, -low * reference) if gate.is_loss else (low, high)

    def _jackknife(self, found: Metrics) -> Iterator[tuple[str, tuple[float, float]]]:
        """Leaves out one block of groups at a time. That suits any metric, as a bootstrap would,
        but takes 40 passes over the rows where a bootstrap takes thousands."""
        blocks = folds_by_group(self.ours.group, _BLOCKS)
        count, replicates = int(blocks.max()) + 1, []
        meter = Meter("Working out the intervals", count)
        for block in range(count):
            own, other = (
                pd.Series(metrics_of(self.objective, table[blocks != block]))
                for table in (self.ours, self.theirs)
            )
            replicates.append(own - other)
            meter.update(block + 1)
        spread = pd.DataFrame(replicates).std(ddof=0, skipna=False)
        # If every group gave the same difference, that says nothing of how far others might stray.
        margins = stdtrit(count - 1, _ONE_SIDE) * np.sqrt(count - 1) * spread[spread > 1e-12]
        for name in found.keys() & margins.keys():
            yield name, (found[name] - margins[name], found[name] + margins[name])


def metrics_of(objective: Objective, table: pd.DataFrame) -> Metrics:
    """`table` has that objective's predictions. If it is part of a mix, another may measure it."""
    if (own := objective_for_table(objective.name, table)) is not objective:
        table = own.with_predictions(table)
    judged = own.judged_rows(table)
    if len(judged) == len(table):
        return own.metrics(table)
    return own.metrics(judged) | prefixed(PLAIN, metrics_of(own, table.drop(judged.index)))


def prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}.{name}": value for name, value in metrics.items()}


def _is_one_model(ours: pd.DataFrame, theirs: pd.DataFrame) -> bool:
    """Two models may agree on every verdict by chance, but not on every bit of every loss."""
    return "loss" in ours and ours.loss.equals(theirs.loss) and ours.choices.equals(theirs.choices)
