"""Balanced accuracy with its 95% interval, and each class's precision and recall."""

import numpy as np
import pandas as pd

from sft_core.metrics.bounds import Estimate, balancing_shares, strata_in

ACCURACY_NAMES = ("accuracy", "accuracy_low", "accuracy_high", "precision_0", "recall_0")


def measure_accuracy(scores: pd.DataFrame) -> dict[str, float]:
    right = correct(scores)
    estimate = Estimate.of_balanced_mean(scores, right, least=0)
    value = round(float(balancing_shares(scores) @ right), 12)  # Rounded, so that a half is 0.5.
    low, high = estimate.interval(least=0)
    metrics = {"accuracy": value, "accuracy_low": low, "accuracy_high": high}
    counts = confusion(scores)
    for label in sorted(scores.label.unique()):
        hits = counts.loc[label, label]
        metrics[f"precision_{label}"] = hits / max(counts[label].sum(), 1)
        metrics[f"recall_{label}"] = hits / counts.loc[label].sum()
    return metrics


def picks(scores: pd.DataFrame) -> pd.Series:
    return pd.Series([each.argmax() for each in scores.choices], scores.index)


def correct(scores: pd.DataFrame) -> pd.Series:
    return (picks(scores) == scores.label).astype(int)


def confusion(scores: pd.DataFrame) -> pd.DataFrame:
    """A row for each label, and a column for each pick."""
    picked = picks(scores).to_numpy()
    counts = np.zeros((max(picked.max(), scores.label.max()) + 1,) * 2, int)
    np.add.at(counts, (scores.label.to_numpy(), picked), 1)
    return pd.DataFrame(counts)


# JOINED: How well a verdict's confidence orders solutions: within each stratum, and each
# JOINED: question.

RANKING_NAMES = ("auroc", "best_of_n", "random_pick", "oracle")


def measure_ranking(scores: pd.DataFrame) -> dict[str, float]:
    if not is_binary(scores):
        return {}
    # Log-odds, since probabilities near 1 round to a tie.
    rows = scores.assign(odds=[yes - no for no, yes in scores.choices])
    return _auroc(rows) | _best_of_n(rows[rows.duplicated("question", keep=False)])


def is_binary(scores: pd.DataFrame) -> bool:
    return all(len(each) == 2 for each in scores.choices)


def _auroc(rows: pd.DataFrame) -> dict[str, float]:
    if rows.label.nunique() < 2:
        return {}
    shares, is_right, strata = balancing_shares(rows), rows.label == 1, strata_in(rows)
    wrong_below = rows.odds.groupby(strata).rank() - rows.odds.groupby([strata, is_right]).rank()
    wins = wrong_below / (~is_right).groupby(strata).transform("sum").clip(lower=1)
    return {"auroc": round(np.average(wins[is_right], weights=shares[is_right]), 12)}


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


# JOINED: Calibration: whether a verdict that is given with 80% probability is right 80% of the
# JOINED: time.  With two choices the forecast is the probability of label 1; with more, that of
# JOINED: the pick.

CALIBRATION_NAMES = ("calibration_error", "brier")

_EDGES = np.linspace(0, 1, 11)[1:-1]


def measure_calibration(scores: pd.DataFrame) -> dict[str, float]:
    rows = _forecasts(scores)
    bins = _binned(rows)
    return {
        "calibration_error": np.average((bins.forecast - bins.outcome).abs(), weights=bins.rows),
        "brier": ((rows.forecast - rows.outcome) ** 2).mean(),
    }


def probabilities(log_likelihoods: np.ndarray) -> np.ndarray:
    return np.exp(log_likelihoods - np.logaddexp.reduce(log_likelihoods))


def curve(scores: pd.DataFrame) -> pd.DataFrame:
    """The mean `forecast` and `outcome`, and the number of `rows`, in each tenth that has any."""
    return _binned(_forecasts(scores))


def _forecasts(scores: pd.DataFrame) -> pd.DataFrame:
    chances = list(map(probabilities, scores.choices))
    if is_binary(scores):
        return pd.DataFrame({"forecast": [each[1] for each in chances], "outcome": scores.label})
    return pd.DataFrame({"forecast": [each.max() for each in chances], "outcome": correct(scores)})


def _binned(rows: pd.DataFrame) -> pd.DataFrame:
    bins = rows.groupby(np.searchsorted(_EDGES, rows.forecast))
    return bins.mean().assign(rows=bins.size())


NAMES = (*ACCURACY_NAMES, *RANKING_NAMES, *CALIBRATION_NAMES)


def measure(scores: pd.DataFrame) -> dict[str, float]:
    return measure_accuracy(scores) | measure_ranking(scores) | measure_calibration(scores)
