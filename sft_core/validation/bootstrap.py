"""The seeded bootstrap. Groups are resampled, not rows: the solutions to one question stand or
fall together, and counting them as independent would make every difference look surer than it is.
"""

import numpy as np

_RESAMPLES = 2000
_CELLS_AT_ONCE = 1 << 22


def resampled_sums(table: np.ndarray) -> np.ndarray:
    """`table` has a row for each group. The first row of the result is its own sum, and each of
    the others that of a resample."""
    # Groups that are alike are drawn as one. Counts of right verdicts come in only a few kinds.
    kinds, counts = np.unique(table, axis=0, return_counts=True)
    random, size = np.random.RandomState(0), min(_RESAMPLES, _CELLS_AT_ONCE // len(kinds) + 1)
    sums = [
        random.multinomial(len(table), counts / len(table), size) @ kinds
        for _ in range(0, _RESAMPLES, size)
    ]
    return np.vstack([table.sum(axis=0), *sums])
