"""The gate: whether a candidate may become the champion, by a paired test against each reference.

The champion is the model in use. The anchor is the last champion that was clearly better than the
anchor before it. A candidate must be within `gate.tolerance` of both, so losses cannot add up.
"""

import logging
import math
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import pandas as pd

from sft_core.base.errors import BadInput, did_you_mean
from sft_core.config.settings import GateSettings, Recipe
from sft_core.evaluation.benchmarks import BENCHMARKS, benchmark_names, over_the_anchor
from sft_core.evaluation.paired import PLAIN, ScoreTables
from sft_core.evaluation.slices import SOURCES
from sft_core.inference.interface import TaskPin
from sft_core.metrics import LIKELIHOOD, PASS_RATE
from sft_core.metrics.bounds import Estimate
from sft_core.objectives import OBJECTIVES, check_recipe, objective_for_table
from sft_core.objectives.base import GateMetric, Objective
from sft_core.store.runs import Against, Comparison, Decision, Limit, Metrics, Verdict
from sft_core.trust.findings import ACCEPT_NAMES, BLIND_NAMES, NAMES

log = logging.getLogger(__name__)

TRIES_OF_AN_INCREMENT = 2
"""Its own, and that of the full training which follows if it is refused."""

REASONING = "reasoning"
REASONING_NAMES = (
    *("accuracy", "mean_tokens", "cut_off", "ungradable", "accuracy_gain", "token_ratio"),
    *("base_accuracy", "base_mean_tokens", "base_cut_off", "base_ungradable", "overlap"),
)


def check_names(
    recipe: Recipe, held_out: pd.DataFrame | None = None, judges_solutions: bool = True
) -> None:
    """Catch a misspelt objective or limit before the training. With the `held_out_keys`, also catch
    a limit that those rows cannot give. `judges_solutions` is false once the model is known to be
    no verifier."""
    check_recipe(recipe)
    data, validation = recipe.data, recipe.validation
    for name in (REASONING, PLAIN) if data.sources else (REASONING,):
        if name in validation.sets:
            raise BadInput(f"validation.sets: the name {name} is taken. Choose another.")
    every = [name for each in OBJECTIVES for name in each.metric_names()]
    every = [name for name in every if name not in PASS_RATE.names]
    of_rows, whose, has_plain = every, "this recipe", bool(data.sources)
    if held_out is not None:
        objective = objective_for_table(recipe.objective, held_out)
        of_rows, whose = objective.metric_names(), objective.rows
        has_plain = len(objective.judged_rows(held_out)) < len(held_out)
    known = [*of_rows, *(PASS_RATE.names if data.sources_to_solve else ())]
    known += [f"{PLAIN}.{name}" for name in LIKELIHOOD.names if has_plain]
    of_sets = (*every, "rows", "overlap", *(BLIND_NAMES if judges_solutions else ()))
    known += [f"{set_}.{name}" for set_ in validation.sets for name in of_sets]
    known += [*NAMES, *(ACCEPT_NAMES if validation.precision else ())] if judges_solutions else []
    for source in data.sources:
        solved = PASS_RATE.names if source in data.sources_to_solve else ()
        known += [f"{SOURCES}.{source}.{name}" for name in (*of_rows, *solved, "rows")]
    known += [f"{REASONING}.{name}" for name in REASONING_NAMES if validation.reasoning]
    for kind, limits in (("min", recipe.gate.min), ("max", recipe.gate.max)):
        for name in limits:
            if name.startswith(f"{BENCHMARKS}.") and validation.benchmarks:
                continue  # Its metrics are known once its task is loaded.
            if name in ACCEPT_NAMES and not validation.precision:
                raise BadInput(f"gate.{kind}: {name} needs validation.precision.")
            if re.sub(r"_\d+$", "_0", name) not in known:
                raise BadInput(
                    f"gate.{kind}: {name} is not a metric of {whose}. {did_you_mean(name, known)}"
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


def judge(
    settings: GateSettings,
    scores: ScoreTables,
    metrics: Metrics,
    capped: bool = False,
    tries: int = 1,
) -> Decision:
    """The anchor, if it is another model than the champion, is the last of the references.
    `capped` says that `validation.max_rows` left examples unscored. `tries` is how many models the
    run may put forward."""
    objective, rows, groups = scores.objective, scores.judged.ours, scores.groups
    gate, limits = objective.gate, check_limits(settings, metrics)

    def decision(verdict: Verdict, finding: str, **fields: Any) -> Decision:
        finding = " ".join(filter(None, (finding, objective.caveat(rows))))
        fields |= {"groups": groups, "limits": limits, "tries": tries}
        return Decision.of(verdict, finding, metric=gate.name, **fields)

    lack = objective.cannot_judge(rows)
    if groups < (least := max(settings.min_groups, 2)):
        lack = f"there are {groups} held-out groups, and gate.min_groups asks for {least}."
    if lack:
        return decision("inconclusive", f"{lack} {way_to_more_groups(capped).capitalize()}.")

    gains, confidence = scores.gains(), confidence_for(tries)
    in_words = partial(_in_words, gate=gate, groups=groups, confidence=confidence)
    comparisons = tuple(
        _compare(gain, name, settings.tolerance, confidence) for name, gain in gains.items()
    )
    first = comparisons[0]
    figures = {"comparisons": comparisons, "gain": first.gain, "bound": first.bound}
    short = [each for each in comparisons if not each.bound > each.needed]
    if worse := [each for each in short if each.upper < 0]:
        return decision("worse", in_words(worse[0]), **figures)
    if broken := [limit for limit in limits if not limit.holds]:
        return decision("out-of-limits", "; ".join(map(_breach, broken)) + ".", **figures)
    if short:
        advice = _what_would_settle(short[0], gains[short[0].against], confidence, capped)
        return decision("inconclusive", in_words(short[0]) + advice, **figures)
    return decision("promoted", in_words(first), **figures)


def becomes_anchor(decision: Decision) -> bool:
    """A model does if it is clearly better than the anchor, or if someone promotes it by hand."""
    return decision.verdict == "forced" or decision.comparisons[-1].bound > 0


def lacks_only_groups(decision: Decision) -> bool:
    """Whether there are too few to judge on, or more groups like these would let the model pass."""
    is_within = all(each.gain > each.needed for each in decision.comparisons)
    return decision.verdict == "inconclusive" and is_within


def groups_for_a_tie(tolerance: float, tries: int = 1) -> int | None:
    """The fewest groups on which a model that equals the champion passes, with even classes."""
    return _rounded(
        Estimate(np.zeros(1), -1, 1).groups_to_exceed(-tolerance, confidence_for(tries))
    )


def way_to_more_groups(capped: bool) -> str:
    if capped:
        return "raise validation.max_rows, which leaves some held-out rows unscored"
    return "add data, or raise data.holdout"


def held_out_keys(table: Path) -> pd.DataFrame:
    """What an objective needs to know of rows, before any model has scored them."""
    return pd.read_parquet(table, columns=["group", "id", "label", "stratum", "first_error"])


def is_capped(recipe: Recipe, table: Path) -> bool:
    if (most := recipe.validation.max_rows) is None:
        return False
    held_out = held_out_keys(table)
    return most < len(objective_for_table(recipe.objective, held_out).judged_rows(held_out))


def warn_of_few_groups(recipe: Recipe, objective: Objective, held_out: pd.DataFrame) -> None:
    """Say before any training if the gate will have too few groups, or will leave some out."""
    judged = objective.judged_rows(held_out)
    rows = judged.sort_values(["group", "id"])[: recipe.validation.max_rows]  # As scoring picks.
    if lack := objective.cannot_judge(rows):
        log.warning("No model can be promoted: %s", lack)
    if caveat := objective.caveat(rows):
        log.warning("%s", caveat)
    groups = objective.compared_rows(rows).group.nunique()
    tries = TRIES_OF_AN_INCREMENT if recipe.train.incremental else 1
    if groups < recipe.gate.min_groups:
        need = f"gate.min_groups asks for {recipe.gate.min_groups}"
    elif groups < (least := groups_for_a_tie(recipe.gate.tolerance, tries) or 0):
        need = f"a model that only equals the champion needs about {least}"
    else:
        return
    advice = way_to_more_groups(capped=len(rows) < len(judged))
    log.warning("The gate will judge on %d groups, and %s. For more, %s", groups, need, advice)


def confidence_for(tries: int) -> float:
    """Each try gets its share of the 5% risk (Bonferroni), so that together they have no more."""
    return 1 - 0.05 / tries


def _compare(gain: Estimate, against: str, tolerance: float, confidence: float) -> Comparison:
    return Comparison(
        against=cast(Against, against),
        gain=round(gain.value, 12) + 0.0,  # A tie is 0, and not a rounding error to either side.
        bound=gain.lower(confidence),
        upper=gain.upper(confidence),
        needed=0.0 if against == "base model" else -tolerance,
    )


def _in_words(each: Comparison, gate: GateMetric, groups: int, confidence: float) -> str:
    show, name = gate.show, gate.title
    return (
        f"the gain in {name} over the {each.against} is {show(each.gain)} on "
        f"{groups:,} groups, and its {100 * confidence:g}% lower bound, {show(each.bound)}, is "
        f"{'above' if each.bound > each.needed else 'not above'} {show(each.needed)}."
    )


def _what_would_settle(each: Comparison, gain: Estimate, confidence: float, capped: bool) -> str:
    to_pass = gain.groups_to_exceed(each.needed, confidence)
    if not (groups := _rounded(to_pass or gain.negated().groups_to_exceed(0, confidence))):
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
