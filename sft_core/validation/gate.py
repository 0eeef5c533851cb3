"""Whether a candidate may become the champion, by a paired bootstrap against each reference."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from sft_core.settings import GateSettings
from sft_core.store.runs import Against, Comparison, Decision, Limit, Metrics, Verdict
from sft_core.validation.bootstrap import resampled_sums
from sft_core.validation.limits import check_limits
from sft_core.validation.metrics import is_labelled
from sft_core.validation.metrics.accuracy import balanced_means, correct


def judge(
    settings: GateSettings,
    candidate: pd.DataFrame,
    references: Mapping[Against, pd.DataFrame],
    metrics: Metrics,
) -> Decision:
    """All tables hold the same examples in the same order. The anchor, if it is another model than
    the champion, comes last."""
    metric = "accuracy" if is_labelled(candidate) else "loss_per_byte"
    groups, limits = candidate.group.nunique(), check_limits(settings, metrics)

    def decision(verdict: Verdict, reason: str, **fields: Any) -> Decision:
        return Decision(
            promoted=verdict == "promoted",
            verdict=verdict,
            reason=f"{verdict.replace('-', ' ').capitalize()}: {reason}",
            metric=metric,
            groups=groups,
            limits=limits,
            **fields,
        )

    if groups < (least := max(settings.min_groups, 2)):
        return decision(
            "inconclusive",
            f"there are {groups} held-out groups, and gate.min_groups asks for {least}. "
            "Add data, or raise data.holdout.",
        )

    comparisons = tuple(
        _compare(candidate, reference, against, settings.tolerance)
        for against, reference in references.items()
    )
    first = comparisons[0]
    figures = {"comparisons": comparisons, "gain": first.gain, "bound": first.bound}
    short = [each for each in comparisons if not each.bound > each.needed]
    if worse := [each for each in short if each.upper < 0]:
        return decision("worse", _in_words(worse[0], metric, groups), **figures)
    if broken := [limit for limit in limits if not limit.holds]:
        return decision("out-of-limits", "; ".join(map(_breach, broken)) + ".", **figures)
    if short:
        reason = _in_words(short[0], metric, groups) + _what_would_settle(short[0], groups)
        return decision("inconclusive", reason, **figures)
    return decision("promoted", _in_words(first, metric, groups), **figures)


def becomes_anchor(decision: Decision) -> bool:
    """Someone who promotes by hand sets the standard that later nights are held to."""
    return decision.verdict == "forced" or decision.comparisons[-1].bound > 0


def gain_style(metric: str) -> Callable[[float], str]:
    return "{:+.3f}".format if metric == "accuracy" else "{:+.1%}".format


def _compare(
    candidate: pd.DataFrame, reference: pd.DataFrame, against: Against, tolerance: float
) -> Comparison:
    if is_labelled(candidate):
        gains = balanced_means(candidate, correct(candidate) - correct(reference))
    else:
        sums = [each.groupby("group")[["loss", "bytes"]].sum() for each in (candidate, reference)]
        our_loss, our_bytes, their_loss, their_bytes = resampled_sums(np.hstack(sums)).T
        gains = 1 - (our_loss / our_bytes) / np.maximum(their_loss / their_bytes, 1e-12)
    bound, upper = np.percentile(gains[1:], [5, 95])
    needed = 0.0 if against == "base model" else -tolerance
    return Comparison(against=against, gain=gains[0], bound=bound, upper=upper, needed=needed)


def _in_words(each: Comparison, metric: str, groups: int) -> str:
    show, name = gain_style(metric), metric.replace("accuracy", "balanced accuracy")
    return (
        f"the gain in {name.replace('_', ' ')} over the {each.against} is {show(each.gain)} on "
        f"{groups:,} groups, and its 95% lower bound, {show(each.bound)}, is "
        f"{'above' if each.bound > each.needed else 'not above'} {show(each.needed)}."
    )


def _what_would_settle(each: Comparison, groups: int) -> str:
    """The distance from a gain to its bounds shrinks with the root of the number of groups."""
    if each.gain > each.needed:
        shrink = (each.gain - each.bound) / (each.gain - each.needed)
    elif each.gain < 0:
        shrink = (each.upper - each.gain) / -each.gain
    else:
        return " The two do equally well here."
    return f" About {int(np.ceil(groups * shrink**2 / 10)) * 10:,} groups would settle it."


def _breach(limit: Limit) -> str:
    found = "could not be measured" if limit.value is None else f"is {limit.value:.4g}"
    return f"{limit.metric} {found}, and gate.{limit.kind} is {limit.limit:g}"
