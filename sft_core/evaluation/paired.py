"""The paired comparison of two models on the same rows, for the gate and for experiments."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from sft_core.base.frozen import Frozen
from sft_core.evaluation import solving
from sft_core.evaluation.solving import PASS_RATE
from sft_core.metrics import compared_rows, is_labelled, judged_rows, metrics_of
from sft_core.metrics.bounds import Estimate
from sft_core.metrics.classification import correct
from sft_core.operations.progress import Meter
from sft_core.reports.sections import Span, WithInterval
from sft_core.store.runs import Metrics, is_bound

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


def gate_metric(scores: pd.DataFrame) -> str:
    if PASS_RATE in scores:
        return PASS_RATE
    return "accuracy" if is_labelled(judged_rows(scores)) else "loss_per_byte"


def gain(ours: pd.DataFrame, theirs: pd.DataFrame) -> Estimate:
    """How much better ours is in the gate's metric. Both tables hold the same judged rows."""
    if PASS_RATE in ours:
        return Estimate.of_mean(ours.group, ours[PASS_RATE] - theirs[PASS_RATE], least=-1)
    if not is_labelled(ours):
        return Estimate.of_relative_fall(ours, theirs)
    return Estimate.of_balanced_mean(ours, correct(ours) - correct(theirs), least=-1)


def measured(scores: pd.DataFrame) -> Metrics:
    """The metrics of a table of scores, or of one of pass rates."""
    return solving.measure(scores) if PASS_RATE in scores else metrics_of(scores)


def differences(ours: pd.DataFrame, theirs: pd.DataFrame, prefix: str = "") -> list[Difference]:
    """The gate's metric has the gate's interval, and every other has a jackknife's."""
    own, other = measured(ours), measured(theirs)
    found = {name: own[name] - other[name] for name in own if name in other and not is_bound(name)}
    if _is_one_model(ours, theirs):
        intervals = dict.fromkeys(found, (0.0, 0.0))
    elif compared_rows(_judged(ours)).group.nunique() < 2:
        intervals = {}
    else:
        intervals = dict(_jackknife(ours, theirs, found))
        metric = gate_metric(ours)
        intervals[metric] = _gates_interval(ours, theirs, other[metric])
    return [Difference.of(prefix + n, own[n], other[n], intervals.get(n)) for n in found]


def _judged(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that the gate judges on. Pass rates have no labels to choose by."""
    return table if PASS_RATE in table else judged_rows(table)


def _is_one_model(ours: pd.DataFrame, theirs: pd.DataFrame) -> bool:
    """Two models may agree on every verdict by chance, but not on every bit of every loss."""
    return "loss" in ours and ours.loss.equals(theirs.loss) and ours.choices.equals(theirs.choices)


def _gates_interval(
    ours: pd.DataFrame, theirs: pd.DataFrame, reference: float
) -> tuple[float, float]:
    estimate = gain(_judged(ours), _judged(theirs))
    low, high = estimate.lower(_ONE_SIDE), estimate.upper(_ONE_SIDE)
    if gate_metric(ours) == "loss_per_byte":  # Its gain is a fall, as a share of the reference's.
        return -high * reference, -low * reference
    return low, high


def _jackknife(
    ours: pd.DataFrame, theirs: pd.DataFrame, found: Metrics
) -> Iterator[tuple[str, tuple[float, float]]]:
    """Leaves out one block of groups at a time. That suits any metric, as a bootstrap would, but
    takes 40 passes over the rows where a bootstrap takes thousands."""
    blocks = pd.factorize(ours.group.to_numpy(), sort=True)[0] % _BLOCKS
    count, replicates = int(blocks.max()) + 1, []
    meter = Meter("Working out the intervals", count)
    for block in range(count):
        own, other = (pd.Series(measured(each[blocks != block])) for each in (ours, theirs))
        replicates.append(own - other)
        meter.update(block + 1)
    spread = pd.DataFrame(replicates).std(ddof=0, skipna=False)
    # If every group gave the same difference, that says nothing of how far others might stray.
    margins = stdtrit(count - 1, _ONE_SIDE) * np.sqrt(count - 1) * spread[spread > 1e-12]
    for name in found.keys() & margins.keys():
        yield name, (found[name] - margins[name], found[name] + margins[name])
