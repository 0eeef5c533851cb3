"""The metrics of `validation.benchmarks`, from the results of a model and of its reference."""

import re
from collections.abc import Iterator, Mapping
from itertools import product

import numpy as np
import pandas as pd

from sft_core.evaluation.paired import Difference
from sft_core.inference.interface import Results, TaskMetric, TaskPin
from sft_core.metrics.bounds import Estimate
from sft_core.store.runs import Metrics

BENCHMARKS = "benchmarks"

Pairs = Mapping[str, tuple[Results, Results]]


def benchmark_names(pins: Mapping[str, TaskPin]) -> Iterator[str]:
    """The metrics that these tasks will give."""
    for benchmark, pin in pins.items():
        for name, is_mean in pin.metrics.items():
            for figure, bound in product(
                ("", "_gain"), ("", "_low", "_high") if is_mean else ("",)
            ):
                yield f"{BENCHMARKS}.{benchmark}.{name}{figure}{bound}"


def benchmark_metrics(pairs: Pairs) -> tuple[Metrics, Metrics]:
    """The model's, which include its gain over the reference, and the reference's."""
    metrics: Metrics = {}
    reference: Metrics = {}
    for name, ours, theirs in _measures(pairs):
        metrics |= _with_bounds(name, ours.value, _share(ours))
        reference |= _with_bounds(name, theirs.value, _share(theirs))
        change, bounds = ours.value - theirs.value, _change(ours, theirs)
        if not ours.higher_is_better:
            change, bounds = -change, bounds and (-bounds[1], -bounds[0])
        metrics |= _with_bounds(f"{name}_gain", change, bounds)
    return metrics, reference


def anchor_gains(pairs: Pairs) -> Metrics:
    """The model's gains over the anchor, which is the second of each pair."""
    gains = benchmark_metrics(pairs)[0]
    return {name: value for each, value in gains.items() if (name := over_the_anchor(each))}


def over_the_anchor(metric: str) -> str | None:
    """If this is a benchmark's gain or its bound, the name of the same over the anchor."""
    found = re.fullmatch(rf"({BENCHMARKS}\..+)(_gain(_low|_high)?)", metric)
    return f"{found[1]}_anchor{found[2]}" if found else None


def benchmark_differences(pairs: Pairs) -> Iterator[Difference]:
    for name, ours, theirs in _measures(pairs):
        yield Difference.of(name, ours.value, theirs.value, _change(ours, theirs))


def _measures(pairs: Pairs) -> Iterator[tuple[str, TaskMetric, TaskMetric]]:
    for benchmark, (ours, theirs) in pairs.items():
        for name in (name for name in ours.measures if name in theirs.measures):
            yield f"{BENCHMARKS}.{benchmark}.{name}", ours.measures[name], theirs.measures[name]


def _share(measure: TaskMetric) -> tuple[float, float] | None:
    return _interval(np.array(measure.by_document), least=0) if measure.by_document else None


def _change(ours: TaskMetric, theirs: TaskMetric) -> tuple[float, float] | None:
    if not (ours.by_document and theirs.by_document):
        return None
    return _interval(np.subtract(ours.by_document, theirs.by_document), least=-1)


def _interval(values: np.ndarray, least: int) -> tuple[float, float]:
    estimate = Estimate.of_mean(pd.Series(range(len(values))), pd.Series(values), least)
    return estimate.interval(least)


def _with_bounds(name: str, value: float, bounds: tuple[float, float] | None) -> Metrics:
    return {name: value} | dict(zip((f"{name}_low", f"{name}_high"), bounds or (), strict=False))
