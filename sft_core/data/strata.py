"""Strata: sets of rows within which it says nothing about a row's label where the row came from.

A model can often tell a row's origin by its style. If one origin has more right solutions than
another, that alone earns accuracy. So labels are balanced, and models compared, within strata.
"""

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from sft_core.data.tables import NO_LABEL

_RISK = 0.001
# Origins whose shares of each label agree to this are one stratum, so that small files add up.
_STEP = 0.02


def strata_of(keys: pd.DataFrame) -> pd.Series:
    """Each source is a stratum. Its files and generators are too, if their labels differ by more
    than chance. Mostly they are mere shards, whose number should not change what is trained on."""
    strata = keys.member.astype("int32")
    labelled = keys.loc[keys.label != NO_LABEL, ["source", "generator", "same", "label"]]
    for _, rows in labelled.groupby([keys.member, keys.fate], observed=True):
        origins = rows.groupby(["source", "generator"]).ngroup()
        if not origins.any():
            continue
        counts = rows.groupby([origins, rows.label]).size().unstack(fill_value=0)
        shares = counts.div(counts.sum(axis=1), axis=0)
        is_far = (shares - counts.sum() / len(rows)).abs().max(axis=None) > _STEP
        if (
            is_far
            and min(_chance(rows, origins, each) for each in shares) < _RISK / shares.shape[1]
        ):
            steps = np.ceil(shares.to_numpy() / _STEP - 1e-9)  # One label alone has its own step.
            places = np.unique(steps, axis=0, return_inverse=True)[1]
            strata[rows.index] = (strata.max() + 1 + places[origins]).astype("int32")
    return strata


def _chance(rows: pd.DataFrame, origins: pd.Series, label: int) -> float:
    """How likely origins are to differ this much in a label's share, all of them or any one, if
    they are alike. The solutions to a question resemble each other, so questions count."""
    excess = (rows.label == label) - (rows.label == label).mean()
    cells = excess.groupby([origins.rename("origin"), rows.same]).sum()
    by_question, size = cells.groupby("same"), origins.value_counts(normalize=True).sort_index()
    own, crossed = (
        (cells * each).groupby("origin").sum() for each in (cells, by_question.transform("sum"))
    )
    variances = own - 2 * size * crossed + size**2 * (by_question.sum() ** 2).sum()
    squares = cells.groupby("origin").sum() ** 2 / variances.clip(lower=1e-9)
    count = len(squares)
    return min(chdtrc(count - 1, squares.mean() * (count - 1)), count * chdtrc(1, squares.max()))


def has_several_labels(rows: pd.DataFrame) -> pd.Series:
    """For each row, whether its stratum has more than one label among these rows."""
    return rows.groupby("stratum").label.transform("nunique") > 1
