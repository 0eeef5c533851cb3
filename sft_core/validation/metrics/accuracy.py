"""Balanced accuracy with its 95% interval, and each class's precision and recall."""

import numpy as np
import pandas as pd

from sft_core.validation.bootstrap import resampled_sums

NAMES = ("accuracy", "accuracy_low", "accuracy_high", "precision_0", "recall_0")


def measure(scores: pd.DataFrame) -> dict[str, float]:
    value, *resamples = balanced_means(scores, correct(scores))
    low, high = np.percentile(resamples, [2.5, 97.5])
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


def balanced_means(scores: pd.DataFrame, values: pd.Series) -> np.ndarray:
    """The mean over classes of each class's mean value: as it is, and then in each resample."""
    groups, classes = pd.factorize(scores.group)[0], pd.factorize(scores.label, sort=True)[0]
    table = np.zeros((groups.max() + 1, 2, classes.max() + 1))
    np.add.at(table, (groups, 0, classes), values.to_numpy())
    np.add.at(table, (groups, 1, classes), 1)
    sums, sizes = np.hsplit(resampled_sums(table.reshape(len(table), -1)), 2)
    return (sums / sizes.clip(1)).sum(axis=1) / (sizes > 0).sum(axis=1)
