"""Balanced accuracy with its 95% interval, and each class's precision and recall."""

import numpy as np
import pandas as pd

from sft_core.evaluation.bounds import Estimate, balancing_shares

NAMES = ("accuracy", "accuracy_low", "accuracy_high", "precision_0", "recall_0")


def measure(scores: pd.DataFrame) -> dict[str, float]:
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
