"""The examples of an *increment*, a training that continues from the champion: the new rows, and a
*replay* of old ones, without which it would forget those."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sft_core.text.token_rows import TokenRows
from sft_core.training.batching import BatchSchedule, shuffled
from sft_core.training.job import TrainingSettings

# Adam starts without its moments, and float16 skips steps until it has found its loss scale. So an
# increment has this many steps, or a tenth of a short full training's, by replaying more.
_FEWEST_STEPS = 8
_CELL = ["stratum", "label"]


def increment_order(
    rows: TokenRows,
    table: Path,
    is_new: NDArray[np.bool_],
    settings: TrainingSettings,
    replay: float,
    seed: int,
) -> NDArray[np.intp]:
    """The examples of all its steps in turn. `table` has the balance step's training rows.

    It has as many epochs as a full training. Each has all the new rows and another replay, which
    forgets less than the same one again, at no more cost.
    """
    full_steps, new = BatchSchedule.of(rows, settings).steps, int(is_new.sum())
    least = len(rows) * min(_FEWEST_STEPS / full_steps, 0.1) if replay else 0
    size = min(len(rows), math.ceil(max(new * (1 + replay), least)))
    length = settings.batch_size * math.ceil(full_steps * size / len(rows))

    strata = pd.read_parquet(table, columns=["id", "stratum"]).drop_duplicates("id").set_index("id")
    examples = pd.DataFrame(rows.examples).join(strata, on="id").fillna({"stratum": -1})
    cells = examples.assign(is_new=is_new).groupby(_CELL).is_new
    quotas = _quotas(cells.size(), cells.sum(), size - new)
    old, groups = examples[~is_new].join(quotas.rename("quota"), on=_CELL), rows.groups_to_shuffle

    epochs: list[NDArray[np.intp]] = []
    while sum(map(len, epochs)) < length:
        replayed = _draw(old, np.random.RandomState([len(epochs), seed]))
        chosen = np.flatnonzero(is_new | examples["first"].isin(replayed))
        epochs.append(chosen[shuffled(groups[chosen], seed, len(epochs))])
    return np.concatenate(epochs)[:length]


def _quotas(everything: pd.Series, new: pd.Series, replayed: int) -> pd.Series:
    """How many old examples to take of each label in each stratum. Up to half of them even out the
    new ones' labels, and the rest are in the proportions of a whole epoch."""
    fullest = (new / everything).groupby("stratum").transform("max")
    evening = fullest * everything - new
    evening *= min(1, replayed / 2 / max(evening.sum(), 1))
    rest = everything - new - evening
    return evening + rest * (replayed - evening.sum()) / max(rest.sum(), 1)


def _draw(old: pd.DataFrame, random: np.random.RandomState) -> pd.Series:
    """The rows to replay, each with all its repeats. Every quota is filled in one order of the
    groups. So they stay whole, but for a few at which one label has had its share."""
    groups, names = pd.factorize(old.group, sort=True)
    old = old.iloc[np.argsort(random.permutation(len(names))[groups], kind="stable")]
    # Rounding by chance gives a small source its share too.
    return old["first"][old.groupby(_CELL).cumcount() + random.rand() < old.quota]
