"""The examples of an *increment*, a training that continues from the champion: all the new rows,
and a *replay* of old ones, without which it would forget those."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sft_core.text.token_rows import TokenRows

# Adam starts without its moments, and float16 skips steps until it has found its loss scale. So an
# increment has this many steps, or a tenth of a short full training's, by replaying more.
_FEWEST_STEPS = 8


def examples_of_increment(
    rows: TokenRows, table: Path, is_new: NDArray[np.bool_], size: int, seed: int
) -> NDArray[np.intp]:
    """About `size` examples, of which each is listed as often as its weight says. `table` has the
    balance step's training rows.

    The replay takes each label of each stratum in one seeded order of the groups. So groups stay
    whole, but for the few at which one label has had its share and another has not.
    """
    strata = pd.read_parquet(table, columns=["id", "stratum"]).drop_duplicates("id").set_index("id")
    epoch = pd.DataFrame(rows.examples).join(strata, on="id").fillna({"stratum": -1})
    cells = epoch.assign(is_new=is_new).groupby(["stratum", "label"]).is_new
    quotas = _quotas(cells.size(), cells.sum(), size - int(is_new.sum()))

    old = epoch[~is_new]
    groups, names = pd.factorize(old.group, sort=True)
    turns = np.random.RandomState(seed).permutation(len(names))[groups]
    old = old.iloc[np.argsort(turns, kind="stable")]
    place = old.groupby(["stratum", "label"]).cumcount()
    quota = quotas.reindex(pd.MultiIndex.from_frame(old[["stratum", "label"]])).to_numpy()
    replayed = old["first"][place + 0.5 < quota]
    return np.flatnonzero(is_new | epoch["first"].isin(replayed))


def size_of_increment(new: int, replay: float, examples: int, steps: int) -> int:
    """How many of its `examples` go into an increment of a training that has this many `steps`."""
    least = examples * min(_FEWEST_STEPS / steps, 0.1) if replay else 0
    return min(examples, math.ceil(max(new * (1 + replay), least)))


def _quotas(everything: pd.Series, new: pd.Series, replayed: int) -> pd.Series:
    """How many old examples to take of each label in each stratum. Up to half of them even out the
    new ones' labels, and the rest are in the proportions of a whole epoch."""
    fullest = (new / everything).groupby("stratum").transform("max")
    evening = fullest * everything - new
    evening *= min(1, replayed / 2 / max(evening.sum(), 1))
    rest = everything - new - evening
    return evening + rest * (replayed - evening.sum()) / max(rest.sum(), 1)
