"""Fitting a verifier's `Calibration` on its held-out scores.

Each class is weighed to its share in use, the *prior*, which is seldom its share in training.
"""

import numpy as np
import pandas as pd
from scipy.optimize import isotonic_regression

from sft_core.metrics.bounds import Estimate, folds_by_group
from sft_core.metrics.classification import calibration_error
from sft_core.store.runs import Metrics
from sft_core.store.trust import Calibration

_FOLDS = 5
_MOST_THRESHOLDS = 100


def calibrate(
    scores: pd.DataFrame, prior: float | None, precision: float | None
) -> tuple[Calibration | None, Metrics]:
    """Without a `prior`, it is that of these rows. They need both labels."""
    rows = scores[["group", "label"]].assign(odds=scores.predicted_log_odds.astype(float)).dropna()
    if rows.label.nunique() < 2:
        return None, {}
    prior = prior or float(rows.label.mean())
    calibration, metrics = _fit(rows, prior), {"prior": prior} | _error_across_folds(rows, prior)
    if precision is None:
        return calibration, metrics
    threshold, found = _lowest_threshold(rows, prior, precision)
    return calibration.but(precision=precision, threshold=threshold), metrics | found


def _weights(labels: pd.Series, prior: float) -> np.ndarray:
    return (np.array([1 - prior, prior]) / np.bincount(labels))[labels]


def _fit(rows: pd.DataFrame, prior: float) -> Calibration:
    """Isotonic regression. Its targets are Platt's, so that few rows never give a 0 or a 1."""
    wrong, right = np.bincount(rows.label)
    targets = np.array([1 / (wrong + 2), 1 - 1 / (right + 2)])[rows.label]
    odds, places = np.unique(rows.odds, return_inverse=True)
    weights = _weights(rows.label, prior)
    totals = np.bincount(places, weights)
    fit = isotonic_regression(np.bincount(places, weights * targets) / totals, weights=totals)
    chances = fit.x.round(6)
    steps = np.flatnonzero(np.diff(chances))
    corners = np.unique([0, *steps, *(steps + 1)])
    return Calibration(log_odds=odds[corners].tolist(), chances=chances[corners].tolist())


def _error_across_folds(rows: pd.DataFrame, prior: float) -> Metrics:
    """Each row's chance comes from a fit that has not seen its group."""
    folds = folds_by_group(rows.group, _FOLDS)
    chances = np.empty(len(rows))
    for fold in np.unique(folds):
        if (others := rows[folds != fold]).label.nunique() < 2:
            return {}
        fit = _fit(others, prior)
        chances[folds == fold] = np.interp(rows.odds[folds == fold], fit.log_odds, fit.chances)
    return {"calibrated_error": calibration_error(chances, rows.label, _weights(rows.label, prior))}


def _lowest_threshold(
    rows: pd.DataFrame, prior: float, wanted: float
) -> tuple[float | None, Metrics]:
    """Precision follows from the prior and the share of each class that is accepted. It is shown
    to hold if it does with both shares at their one-sided 95% bounds. Taking two bounds at once
    makes up for trying many thresholds, as the tests' simulation shows."""

    def precision(recall: float, errors: float) -> float:
        hits, misses = prior * max(recall, 0), (1 - prior) * max(errors, 0)
        return hits / (hits + misses) if hits else 0

    def accepted(among: pd.DataFrame, least: float) -> Estimate:
        return Estimate.of_mean(among.group, among.odds >= least, least=0)

    right, wrong = rows[rows.label == 1], rows[rows.label == 0]
    levels = np.linspace(0, 1, _MOST_THRESHOLDS, endpoint=False)
    thresholds = np.unique(np.quantile(right.odds, levels, method="lower"))
    shares = (1 - np.searchsorted(np.sort(it.odds), thresholds) / len(it) for it in (right, wrong))
    at_best = accepted(wrong, np.inf).upper()
    for least, hits, misses in zip(thresholds, *shares, strict=True):
        if precision(hits, max(misses, at_best)) < wanted:
            continue
        recall, errors = accepted(right, least), accepted(wrong, least)
        if (low := precision(recall.lower(), errors.upper())) >= wanted:
            # Halfway to the next score, so that rounding moves no held-out row across it.
            below = rows.odds[rows.odds < least]
            return float((least + below.max()) / 2 if len(below) else least), {
                "accept_precision": precision(hits, misses),
                "accept_precision_low": low,
                "accept_precision_high": precision(min(recall.upper(), 1), errors.lower()),
                "accept_recall": float(hits),
            }
    return None, {"accept_recall": 0}
