"""The gate: whether a candidate may become the champion, by a paired test against each reference.

The champion is the model in use. The anchor is the last champion that was clearly better than the
anchor before it. A candidate must be within `gate.tolerance` of both, so losses cannot add up.
"""

import logging
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from sft_core.base.errors import BadInput, did_you_mean
from sft_core.config.settings import GateSettings, Recipe
from sft_core.data.split import has_several_labels
from sft_core.evaluation import paired, solving
from sft_core.evaluation.benchmarks import BENCHMARKS, benchmark_names, over_the_anchor
from sft_core.evaluation.slices import SOURCES
from sft_core.evaluation.solving import PASS_RATE
from sft_core.inference.interface import TaskPin
from sft_core.metrics import (
    FOR_ALL_ROWS,
    FOR_LABELLED_ROWS,
    PLAIN,
    compared_rows,
    judged_rows,
)
from sft_core.metrics.bounds import Estimate
from sft_core.store.runs import Against, Comparison, Decision, Limit, Metrics, Verdict

log = logging.getLogger(__name__)

# JOINED: `gate.min` and `gate.max`. A misspelt metric is caught before the training, not after
# JOINED: it.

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
    if solving.sources_to_solve(recipe) and plain:
        known += solving.NAMES
    known += [f"{prefix}.{name}" for prefix in recipe.validation.sets for name in in_sets]
    for source in recipe.data.sources:
        solved = solving.NAMES if source in solving.sources_to_solve(recipe) else ()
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


METRIC_NAMES = {
    "accuracy": "balanced accuracy",
    "loss_per_byte": "loss per byte",
    PASS_RATE: "pass rate",
}
"""What the gate may judge on."""


def judge(
    settings: GateSettings,
    candidate: pd.DataFrame,
    references: Mapping[Against, pd.DataFrame],
    metrics: Metrics,
    capped: bool = False,
) -> Decision:
    """All tables hold the same examples in the same order. The anchor, if it is another model than
    the champion, comes last. `capped` says that `validation.max_rows` left examples unscored."""
    metric, note = paired.gate_metric(candidate), _on_single_labels(candidate)
    groups, limits = compared_rows(candidate).group.nunique(), check_limits(settings, metrics)

    def decision(verdict: Verdict, finding: str, **fields: Any) -> Decision:
        return Decision.of(
            verdict, finding + note, metric=metric, groups=groups, limits=limits, **fields
        )

    if groups < (least := max(settings.min_groups, 2)):
        return decision(
            "inconclusive",
            f"there are {groups} held-out groups, and gate.min_groups asks for {least}. "
            f"{way_to_more_groups(capped).capitalize()}.",
        )

    if metric == "accuracy" and candidate.label.nunique() < 2:
        return decision(
            "inconclusive",
            "the held-out rows that could be used all have one label, so a model that always gives "
            f"it would pass. {way_to_more_groups(capped).capitalize()}.",
        )

    gains = {against: paired.gain(candidate, each) for against, each in references.items()}
    comparisons = tuple(_compare(gain, name, settings.tolerance) for name, gain in gains.items())
    first = comparisons[0]
    figures = {"comparisons": comparisons, "gain": first.gain, "bound": first.bound}
    short = [each for each in comparisons if not each.bound > each.needed]
    if worse := [each for each in short if each.upper < 0]:
        return decision("worse", _in_words(worse[0], metric, groups), **figures)
    if broken := [limit for limit in limits if not limit.holds]:
        return decision("out-of-limits", "; ".join(map(_breach, broken)) + ".", **figures)
    if short:
        advice = _what_would_settle(short[0], gains[short[0].against], capped)
        return decision("inconclusive", _in_words(short[0], metric, groups) + advice, **figures)
    return decision("promoted", _in_words(first, metric, groups), **figures)


def becomes_anchor(decision: Decision) -> bool:
    """A model does if it is clearly better than the anchor, or if someone promotes it by hand."""
    return decision.verdict == "forced" or decision.comparisons[-1].bound > 0


def gain_style(metric: str) -> Callable[[float], str]:
    return "{:+.3f}".format if metric in ("accuracy", PASS_RATE) else "{:+.1%}".format


def groups_for_a_tie(tolerance: float) -> int | None:
    """The fewest groups on which a model that equals the champion passes, with even classes."""
    return _rounded(Estimate(np.zeros(1), -1, 1).groups_to_exceed(-tolerance))


def way_to_more_groups(capped: bool) -> str:
    if capped:
        return "raise validation.max_rows, which leaves some held-out rows unscored"
    return "add data, or raise data.holdout"


def is_capped(recipe: Recipe, held_out: Path) -> bool:
    most = recipe.validation.max_rows
    return most is not None and most < len(
        judged_rows(pd.read_parquet(held_out, columns=["label"]))
    )


def warn_of_few_groups(recipe: Recipe, held_out: Path) -> None:
    """Say before any training if the gate will have too few groups, or sources with one label."""
    rows = judged_rows(pd.read_parquet(held_out, columns=["group", "id", "label", "stratum"]))
    rows = rows.sort_values(["group", "id"])[: recipe.validation.max_rows]  # As scoring picks.
    if note := _on_single_labels(rows):
        log.warning("%s", note.strip())
    groups = compared_rows(rows).group.nunique()
    if groups < recipe.gate.min_groups:
        need = f"gate.min_groups asks for {recipe.gate.min_groups}"
    elif groups < (least := groups_for_a_tie(recipe.gate.tolerance) or 0):
        need = f"a model that only equals the champion needs about {least}"
    else:
        return
    advice = way_to_more_groups(is_capped(recipe, held_out))
    log.warning("The gate will judge on %d groups, and %s. For more, %s", groups, need, advice)


def _on_single_labels(scores: pd.DataFrame) -> str:
    """A sentence on how the sources with one label are treated, if there are any."""
    if "stratum" not in scores or scores.stratum.nunique() < 2 or scores.label.nunique() < 2:
        return ""
    if not has_several_labels(scores).any():
        return (
            " No source has held-out rows of both labels, so a model that only tells the sources "
            "apart does well on them."
        )
    left_out = len(scores) - len(compared_rows(scores))
    counted = f"{left_out:,} held-out {'row' if left_out == 1 else 'rows'}"
    return f" The gain leaves out {counted} from sources with one label." * bool(left_out)


def _compare(gain: Estimate, against: Against, tolerance: float) -> Comparison:
    return Comparison(
        against=against,
        gain=round(gain.value, 12) + 0.0,  # A tie is 0, and not a rounding error to either side.
        bound=gain.lower(),
        upper=gain.upper(),
        needed=0.0 if against == "base model" else -tolerance,
    )


def _in_words(each: Comparison, metric: str, groups: int) -> str:
    show, name = gain_style(metric), METRIC_NAMES[metric]
    return (
        f"the gain in {name} over the {each.against} is {show(each.gain)} on "
        f"{groups:,} groups, and its 95% lower bound, {show(each.bound)}, is "
        f"{'above' if each.bound > each.needed else 'not above'} {show(each.needed)}."
    )


def _what_would_settle(each: Comparison, gain: Estimate, capped: bool) -> str:
    to_pass = gain.groups_to_exceed(each.needed)
    if not (groups := _rounded(to_pass or gain.negated().groups_to_exceed(0))):
        return " The two do equally well here."
    remedies = way_to_more_groups(capped)
    if to_pass and each.against != "base model":
        remedies += ". To accept a larger risk instead, raise gate.tolerance"
    return f" About {groups:,} groups would settle it: {remedies}."


def _rounded(groups: int | None) -> int | None:
    return groups and 5 * math.ceil(groups / 5)


def _breach(limit: Limit) -> str:
    found = "could not be measured" if limit.value is None else f"is {limit.value:.4g}"
    return f"{limit.metric} {found}, and gate.{limit.kind} is {limit.limit:g}"
