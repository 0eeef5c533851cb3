"""`gate.min` and `gate.max`. A misspelt metric is caught before the training, not after it."""

import re
from collections.abc import Mapping
from typing import Literal

from sft_core.base.errors import BadInput, did_you_mean
from sft_core.config.settings import GateSettings, Recipe
from sft_core.evaluation import pass_rates
from sft_core.evaluation.benchmarks import BENCHMARKS, benchmark_names, over_the_anchor
from sft_core.evaluation.metrics import FOR_ALL_ROWS, FOR_LABELLED_ROWS, PLAIN
from sft_core.evaluation.slices import SOURCES
from sft_core.inference.interface import TaskPin
from sft_core.store.runs import Limit, Metrics

REASONING = "reasoning"
REASONING_NAMES = (
    *("accuracy", "mean_tokens", "cut_off", "ungradable", "accuracy_gain", "token_ratio"),
    *("base_accuracy", "base_mean_tokens", "base_cut_off", "base_ungradable", "overlap"),
)


def check_names(recipe: Recipe, labelled: bool = True, plain: bool = True) -> None:
    """`labelled` and `plain` say whether there may be held-out rows with a label, and without."""
    for name in (REASONING, PLAIN) if recipe.data.sources else (REASONING,):
        if name in recipe.validation.sets:
            raise BadInput(f"validation.sets: the name {name} is taken. Choose another.")
    every = [name for module in (*FOR_LABELLED_ROWS, *FOR_ALL_ROWS) for name in module.NAMES]
    of_rows = every if labelled else [name for each in FOR_ALL_ROWS for name in each.NAMES]
    known, in_sets = list(of_rows), (*every, "rows", "overlap")
    if recipe.data.sources and labelled and plain:
        known += [f"{PLAIN}.{name}" for each in FOR_ALL_ROWS for name in each.NAMES]
    if pass_rates.sources_to_solve(recipe) and plain:
        known += pass_rates.NAMES
    known += [f"{prefix}.{name}" for prefix in recipe.validation.sets for name in in_sets]
    for source in recipe.data.sources:
        solved = pass_rates.NAMES if source in pass_rates.sources_to_solve(recipe) else ()
        known += [f"{SOURCES}.{source}.{name}" for name in (*of_rows, *solved, "rows")]
    known += [f"{REASONING}.{name}" for name in REASONING_NAMES if recipe.validation.reasoning]
    for kind, limits in (("min", recipe.gate.min), ("max", recipe.gate.max)):
        for name in limits:
            if name.startswith(f"{BENCHMARKS}.") and recipe.validation.benchmarks:
                continue  # Its metrics are known once its task is loaded.
            if re.sub(r"_\d+$", "_0", name) not in known:
                rows = "this recipe" if labelled else "rows without labels"
                raise BadInput(
                    f"gate.{kind}: {name} is not a metric of {rows}. {did_you_mean(name, known)}"
                )


def check_benchmark_names(gate: GateSettings, pins: Mapping[str, TaskPin]) -> None:
    known = list(benchmark_names(pins))
    for kind, limits in (("min", gate.min), ("max", gate.max)):
        for name in limits:
            if name.startswith(f"{BENCHMARKS}.") and name not in known:
                raise BadInput(f"gate.{kind}: {name} is not a metric. {did_you_mean(name, known)}")


def limited_gains(gate: GateSettings) -> set[str]:
    """The benchmarks that have a limit on a gain."""
    return {name.split(".")[1] for name in (*gate.min, *gate.max) if over_the_anchor(name)}


def check_limits(settings: GateSettings, metrics: Metrics) -> tuple[Limit, ...]:
    """Check `gate.min` and `gate.max`. A limit on a metric that could not be measured fails. One on
    a benchmark's gain applies to its gain over the anchor too, so that losses cannot add up."""
    sides: dict[Literal["min", "max"], int] = {"min": 1, "max": -1}
    return tuple(
        Limit(
            kind=kind,
            metric=name,
            limit=limit,
            value=metrics.get(name),
            holds=name in metrics and sign * metrics[name] >= sign * limit,
        )
        for kind, sign in sides.items()
        for limited, limit in getattr(settings, kind).items()
        for name in (limited, *metrics.keys() & {over_the_anchor(limited)})
    )
