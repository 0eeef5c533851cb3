"""Calibration: whether a verdict that is given with 80% probability is right 80% of the time.

With two choices the forecast is the probability of label 1; with more, that of the pick.
"""

import numpy as np
import pandas as pd

from sft_core.evaluation.metrics.accuracy import correct
from sft_core.evaluation.metrics.ranking import is_binary

NAMES = ("calibration_error", "brier")

_EDGES = np.linspace(0, 1, 11)[1:-1]


def measure(scores: pd.DataFrame) -> dict[str, float]:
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
