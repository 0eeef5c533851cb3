"""Metrics of naming a solution's first wrong step, as ProcessBench defines them.

They need the columns `first_error` and `predicted_first_error`, and take every row alike, whatever
its stratum, so that a figure can be set beside a published one.
"""

import numpy as np
import pandas as pd

from sft_core.base.first_error import CLEAN, UNKNOWN
from sft_core.metrics import MetricSet
from sft_core.metrics.bounds import Estimate


def has_f1(rows: pd.DataFrame) -> bool:
    """Whether each row says where its first error is, and some are flawed and some clean."""
    places = rows.get("first_error", pd.Series([UNKNOWN]))
    return bool((places != UNKNOWN).all() and (places == CLEAN).nunique() == 2)


def is_named(scores: pd.DataFrame) -> pd.Series:
    """Whether each row's prediction is exactly its first wrong step, or none if it is clean."""
    return scores.predicted_first_error == scores.first_error


def accuracies(scores: pd.DataFrame) -> pd.Series:
    """On the flawed rows, under False, and on the clean ones, if there are any."""
    return is_named(scores).groupby(scores.first_error == CLEAN).mean()


def harmonic_mean(first: float, second: float) -> float:
    return 2 * first * second / (first + second) if first + second else 0.0


def first_error_f1(scores: pd.DataFrame) -> float:
    """ProcessBench's "F1": the harmonic mean of the two accuracies."""
    return harmonic_mean(*accuracies(scores))


def f1_gain(ours: pd.DataFrame, theirs: pd.DataFrame) -> Estimate:
    """On the same rows."""
    (own, most), (other, most_of_theirs) = _credits(ours), _credits(theirs)
    return _estimate(ours, own - other, least=-1, scale=max(most, most_of_theirs))


def _credits(scores: pd.DataFrame) -> tuple[pd.Series, float]:
    """What each row adds to the F1, and the most that one could.

    A harmonic mean is the sum of its two terms, each times its slope there. So it is exactly the
    balanced mean of these credits, and to first order it varies as that does (the delta method).
    """
    flawed, clean = accuracies(scores)
    share = clean / (flawed + clean) if flawed + clean else 0.5
    slopes = 4 * share**2, 4 * (1 - share) ** 2
    return is_named(scores) * np.where(scores.first_error == CLEAN, *slopes[::-1]), max(slopes)


def _estimate(scores: pd.DataFrame, values: pd.Series, least: float, scale: float) -> Estimate:
    kinds = scores[["group"]].assign(label=scores.first_error == CLEAN)
    found = Estimate.of_balanced_mean(kinds, values / scale, least)
    return Estimate(found.by_group * scale, found.worst * scale, found.best * scale)


def _first_errors(scores: pd.DataFrame) -> dict[str, float]:
    names = {False: "error_accuracy", True: "clean_accuracy"}
    found = accuracies(scores[scores.first_error != UNKNOWN]).rename(names).to_dict()
    if not has_f1(scores):
        return found
    credits, most = _credits(scores)
    low, high = _estimate(scores, credits, least=0, scale=most).interval(least=0)
    bounds = {"first_error_f1_low": low, "first_error_f1_high": high}
    return {"first_error_f1": first_error_f1(scores), **bounds, **found}


FIRST_ERRORS = MetricSet(
    _first_errors,
    (
        *("first_error_f1", "first_error_f1_low", "first_error_f1_high"),
        *("error_accuracy", "clean_accuracy"),
    ),
    {
        "first_error_f1": "First-error F1",
        "error_accuracy": "Flawed solutions whose first wrong step is named",
        "clean_accuracy": "Clean solutions that pass",
    },
)


def _drift(scores: pd.DataFrame) -> dict[str, float]:
    """Two signs of a verifier that judges only the final answer."""
    found, several = {}, scores.predicted_step_log_odds[lambda each: each.map(len) > 1]
    if len(several):
        found["lowest_on_last"] = several.map(lambda odds: odds[-1] < min(odds[:-1])).mean()
    if len(lucky := scores[(scores.first_error >= 0) & (scores.answer_is_right == 1)]):
        found["right_answer_error_accuracy"] = is_named(lucky).mean()
    return found


DRIFT = MetricSet(
    _drift,
    ("lowest_on_last", "right_answer_error_accuracy"),
    {
        "lowest_on_last": "Solutions whose lowest score is on the last step",
        "right_answer_error_accuracy": "Wrong step named, where the final answer is right",
    },
)
