"""Metrics of a pick among choices: accuracy, ranking and calibration."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sft_core.metrics import MetricSet
from sft_core.metrics.bounds import Estimate, balancing_shares, strata_in

_TENTHS = np.linspace(0, 1, 11)[1:-1]


def picks(scores: pd.DataFrame) -> pd.Series:
    return scores.predicted_label.astype(int)


def correct(scores: pd.DataFrame) -> pd.Series:
    return (picks(scores) == scores.label).astype(int)


def balanced_accuracy(scores: pd.DataFrame) -> float:
    """Rounded, so that a half is 0.5."""
    return round(float(balancing_shares(scores) @ correct(scores)), 12)


def accuracy_gain(ours: pd.DataFrame, theirs: pd.DataFrame) -> Estimate:
    """In balanced accuracy, on the same rows."""
    return Estimate.of_balanced_mean(ours, correct(ours) - correct(theirs), least=-1)


def is_binary(scores: pd.DataFrame) -> bool:
    return bool(scores.predicted_log_odds.notna().all())


def confusion(scores: pd.DataFrame) -> pd.DataFrame:
    """A row for each label, and a column for each pick."""
    picked = picks(scores).to_numpy()
    counts = np.zeros((max(picked.max(), scores.label.max()) + 1,) * 2, int)
    np.add.at(counts, (scores.label.to_numpy(), picked), 1)
    return pd.DataFrame(counts)


def _accuracy(scores: pd.DataFrame) -> dict[str, float]:
    """Balanced accuracy with its 95% interval, and each class's precision and recall."""
    low, high = Estimate.of_balanced_mean(scores, correct(scores), least=0).interval(least=0)
    metrics = {"accuracy": balanced_accuracy(scores), "accuracy_low": low, "accuracy_high": high}
    counts = confusion(scores)
    for label in sorted(scores.label.unique()):
        hits = counts.loc[label, label]
        metrics[f"precision_{label}"] = hits / max(counts[label].sum(), 1)
        metrics[f"recall_{label}"] = hits / counts.loc[label].sum()
    return metrics


ACCURACY = MetricSet(
    _accuracy,
    ("accuracy", "accuracy_low", "accuracy_high", "precision_0", "recall_0"),
    {"accuracy": "Balanced accuracy"},
)


def auroc(values: ArrayLike, right: ArrayLike, wrong: ArrayLike) -> float:
    """The chance that a right solution has a higher value than a wrong one, with a tie as half.
    `right` and `wrong` say how many of them have each of the values."""
    places = np.unique(values, return_inverse=True)[1]
    right, wrong = np.bincount(places, right), np.bincount(places, wrong)
    return float(right @ (wrong.cumsum() - wrong / 2) / (right.sum() * wrong.sum()))


def _ranking(scores: pd.DataFrame) -> dict[str, float]:
    """How well a verdict's confidence orders solutions: within each stratum, and each question."""
    if not is_binary(scores):
        return {}
    # Log-odds, since probabilities near 1 round to a tie.
    rows = scores[["question", "label"]].assign(odds=scores.predicted_log_odds.astype(float))
    found = {}
    if rows.label.nunique() > 1:
        rows = rows.assign(share=balancing_shares(scores), stratum=strata_in(scores))
        strata = (own for _, own in rows[rows.share > 0].groupby("stratum"))
        weighed = (it.share.sum() * auroc(it.odds, it.label, 1 - it.label) for it in strata)
        found["auroc"] = round(sum(weighed), 12)
    return found | _best_of_n(rows[rows.duplicated("question", keep=False)])


def _best_of_n(rows: pd.DataFrame) -> dict[str, float]:
    """The share of questions whose picked solution is right. A tie is a random pick among those."""
    if rows.empty:
        return {}
    best = rows[rows.odds == rows.groupby("question").odds.transform("max")]
    return {
        "best_of_n": best.groupby("question").label.mean().mean(),
        "random_pick": rows.groupby("question").label.mean().mean(),
        "oracle": rows.groupby("question").label.max().mean(),
    }


RANKING = MetricSet(
    _ranking,
    ("auroc", "best_of_n", "random_pick", "oracle"),
    {
        "auroc": "AUROC",
        "best_of_n": "Right, if the model picks one solution per question",
        "random_pick": "Right, if one is picked at random",
        "oracle": "Right, if the best is always picked",
    },
)


def calibration_curve(scores: pd.DataFrame) -> pd.DataFrame:
    """The mean `forecast` and `outcome`, and the number of `rows`, in each tenth that has any."""
    rows = _forecasts(scores)
    bins = rows.groupby(np.searchsorted(_TENTHS, rows.forecast))
    return bins.mean().assign(rows=bins.size())


def calibration_error(forecasts: ArrayLike, outcomes: ArrayLike, weights: ArrayLike) -> float:
    """How far the mean forecast in each tenth is from the mean outcome there, on average."""
    excess = np.multiply(weights, np.subtract(forecasts, outcomes))
    by_tenth = np.bincount(np.searchsorted(_TENTHS, np.asarray(forecasts)), excess)
    return float(np.abs(by_tenth).sum() / np.sum(weights))


def _calibration(scores: pd.DataFrame) -> dict[str, float]:
    """Whether a verdict that is given with 80% probability is right 80% of the time."""
    rows = _forecasts(scores).astype(float)
    return {
        "calibration_error": calibration_error(rows.forecast, rows.outcome, np.ones(len(rows))),
        "brier": ((rows.forecast - rows.outcome) ** 2).mean(),
    }


def _forecasts(scores: pd.DataFrame) -> pd.DataFrame:
    """With two choices the forecast is the probability of label 1; with more, that of the pick."""
    if is_binary(scores):
        return pd.DataFrame({"forecast": scores.predicted_score, "outcome": scores.label})
    return pd.DataFrame({"forecast": scores.predicted_probability, "outcome": correct(scores)})


CALIBRATION = MetricSet(_calibration, ("calibration_error", "brier"), {"brier": "Brier score"})
