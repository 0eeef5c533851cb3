"""Confidence bounds on a mean over groups, which hold with few groups as with many.

A group is the rows of one question. They are not independent, so groups count and not rows.
A bootstrap would call two models surely equal if they agreed on 30 groups. A score test takes
the variance under the hypothesis that it tests, which allows for bad groups that did not turn up.
With one row in a group it is Tango's test for paired proportions, and for one model Wilson's.
"""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import stdtrit

_BISECTIONS = 32
_MOST_GROUPS = 10**8


@dataclass(frozen=True)
class Estimate:
    by_group: np.ndarray
    """Each group's own estimate of the value. Their mean is the estimate."""
    worst: float
    best: float
    """The lowest and highest estimate that a group outside the sample might give."""

    @property
    def value(self) -> float:
        return float(self.by_group.mean())

    def lower(self, confidence: float = 0.95, groups: int | None = None) -> float:
        """The one-sided lower bound. With `groups`, what it would be on that many like these."""
        groups = groups or len(self.by_group)
        # Student's quantile, since the variance is estimated from the same few groups.
        quantile = stdtrit(max(groups - 1, 1), confidence)
        return _score_bound(self.by_group, self.worst, 1 + quantile**2 / groups)

    def upper(self, confidence: float = 0.95) -> float:
        return -self.negated().lower(confidence)

    def interval(self, least: float) -> tuple[float, float]:
        """The two-sided 95% interval of a value that lies between `least` and 1."""
        return max(self.lower(0.975), least), min(self.upper(0.975), 1)

    def negated(self) -> "Estimate":
        return Estimate(-self.by_group, -self.best, -self.worst)

    def groups_to_exceed(self, needed: float, confidence: float = 0.95) -> int | None:
        """How many groups like these would bring the lower bound above `needed`."""
        counts = range(1, _MOST_GROUPS + 1)
        first = bisect_right(counts, needed, key=lambda groups: self.lower(confidence, groups))
        return counts[first] if first < len(counts) else None

    @classmethod
    def of_mean(cls, groups: pd.Series, values: pd.Series, least: float) -> Self:
        return cls.of_balanced_mean(pd.DataFrame({"group": groups, "label": 0}), values, least)

    @classmethod
    def of_balanced_mean(cls, scores: pd.DataFrame, values: pd.Series, least: float) -> Self:
        """The mean over classes of each class's mean value, within each stratum if there are
        several. A value is from `least` to 1."""
        shares = balancing_shares(scores)
        counts = shares > 0
        groups, classes = (
            pd.factorize(scores[n].to_numpy()[counts])[0] for n in ("group", "label")
        )
        shares, found = shares[counts], values.to_numpy()[counts]
        # These span the strata, as the mean of a small one would hide its rows' own spread.
        means = np.bincount(classes, shares * found) / (sizes := np.bincount(classes, shares))
        weights = (groups.max() + 1) * shares
        by_group = np.bincount(groups, weights * (found - means[classes]))
        # A row of a rare class weighs more, and so does the group that an unseen fault might hit.
        heaviest = (
            np.bincount(classes, shares * np.bincount(groups, weights)[groups]) / sizes
        ).max()
        value = means @ sizes / sizes.sum()
        worst, best = value + heaviest * (least - value), value + heaviest * (1 - value)
        return cls(value + by_group, worst, best)

    @classmethod
    def of_relative_fall(cls, ours: pd.DataFrame, theirs: pd.DataFrame) -> Self:
        """The share by which our loss per byte is lower. In an unseen group it might be doubled."""
        groups = pd.factorize(ours.group.to_numpy())[0]
        sums = [np.bincount(groups, each[n]) for each in (ours, theirs) for n in ("loss", "bytes")]
        columns = np.maximum(np.column_stack(sums), 1e-12)
        our_loss, our_bytes, their_loss, their_bytes = means = columns.mean(axis=0)
        ratio = (our_loss / our_bytes) / (their_loss / their_bytes)
        by_group = 1 - ratio - ratio * ((columns / means) @ [1, -1, -1, 1])
        # A loss has no ceiling, so the worst may be yet to come: the further, the fewer groups
        # have shown what the bad side looks like. The numbers are those that the simulation needs.
        reach = min(4, 1 + 15 / np.sqrt(max((by_group < by_group.mean()).sum(), 1)))
        return cls(by_group, min(-1, reach * by_group.min()), max(1, by_group.max()))


def balancing_shares(scores: pd.DataFrame) -> np.ndarray:
    """Each row's share of a balanced mean. Within a stratum, every label has the same share.

    Strata are weighed by their precision, as Mantel and Haenszel's are. One that has a single label
    gets no weight beside the others: to know that stratum is to know the label.
    """
    strata, labels = strata_in(scores), pd.factorize(scores.label.to_numpy())[0]
    sizes = np.zeros((strata.max() + 1, labels.max() + 1))
    np.add.at(sizes, (strata, labels), 1)
    kinds, inverses = (sizes > 0).sum(axis=1), 1 / np.where(sizes, sizes, np.inf)
    precisions = (kinds >= min(kinds.max(), 2)) * kinds**2 / inverses.sum(axis=1)
    return (precisions / precisions.sum() / kinds)[strata] / sizes[strata, labels]


def folds_by_group(groups: pd.Series, count: int) -> np.ndarray:
    """Each row's fold, from 0. The rows of a group share one."""
    return pd.factorize(groups.to_numpy(), sort=True)[0] % count


def strata_in(scores: pd.DataFrame) -> np.ndarray:
    """Each row's stratum, numbered from 0. If none has two labels, they all count as one."""
    if "stratum" in scores and np.ptp(scores.stratum.to_numpy()):
        strata, names = pd.factorize(scores.stratum.to_numpy())
        if len(np.unique(strata + len(names) * scores.label.to_numpy(int))) > len(names):
            return strata
    return np.zeros(len(scores), int)


def _score_bound(values: np.ndarray, worst: float, ratio: float) -> float:
    """Given a lower mean, the likeliest population weighs each value by 1 / (value - pole), and
    Pearson's statistic is n * (A / H - 1), with the arithmetic and harmonic means of those
    distances. Once the pole reaches `worst` it stays, and the rest of the weight goes there."""

    def is_beyond(pole: float) -> bool:
        distances = np.maximum(values - pole, 1e-300)
        return bool(distances.mean() * (1 / distances).mean() > ratio)

    mean = float(values.mean())
    near = min(worst, float(values.min()))
    if is_beyond(near):
        far = near - (float(values.max()) - near) / np.sqrt(ratio - 1)
        for _ in range(_BISECTIONS):
            middle = (near + far) / 2
            near, far = (middle, far) if is_beyond(middle) else (near, middle)
    return float(near + (mean - near) / ratio)
