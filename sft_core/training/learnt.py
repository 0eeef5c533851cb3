"""What a model has learnt: the rows of its own training, and of every model that it continues.

A model that continues another cannot unlearn a row. So each keeps this list, by which a later night
tells whether the data still stands behind all of it.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sft_core.data.tables import JUNK
from sft_core.store.models import GROUPS, LEARNT, ROW_IDS
from sft_core.text.token_rows import TokenRows


class Withdrawn(NamedTuple):
    """How many of the rows that a model has learnt are no longer to be learnt, by the reason."""

    deleted: int
    """Or filtered out, or set aside."""
    relabelled: int
    held_out: int
    rewritten: int
    """It has the same input and label, but other tokens or another mask."""


def learnable(rows: TokenRows, table: Path | None = None) -> pd.DataFrame:
    """A row for each distinct example. `table` has the balance step's training rows."""
    found = pd.DataFrame(rows.examples[rows.distinct])[["id", "group", "label"]]
    keys = pd.read_parquet(table, columns=["id", "generator"]) if table else None
    is_junk = keys is not None and found.id.isin(keys.id[keys.generator == JUNK])
    return found.assign(fingerprint=rows.fingerprints(rows.distinct), is_junk=is_junk)


def save_learnt(output: Path, rows: TokenRows, table: Path | None, start: Path | None) -> None:
    """The gate needs the ids and the groups, to leave out whatever a model was trained on."""
    for file, column in ((GROUPS, "group"), (ROW_IDS, "id")):
        earlier = map(np.load, start.glob(file)) if start else ()
        np.save(output / file, np.unique(np.concatenate([rows.examples[column], *earlier])))
    inherited = map(pd.read_parquet, start.glob(LEARNT)) if start else ()
    learnt = pd.concat([learnable(rows, table), *inherited]).drop_duplicates()
    learnt.to_parquet(output / LEARNT, index=False)


def withdrawn(learnt: pd.DataFrame, training: pd.DataFrame, left_out: pd.DataFrame) -> Withdrawn:
    """`training` is what a run would learn, and `left_out` the balance step's list of the rest."""
    spare = left_out[left_out.is_spare]
    is_trained, is_spare = learnt.id.isin(training.id), _among(learnt, spare, "label")
    # Junk is drawn anew as the data grows. It stays wrong, as long as its question may be learnt.
    is_spare |= learnt.is_junk & (
        learnt.group.isin(training.group) | learnt.group.isin(spare.group)
    )
    gone = learnt[~_among(learnt, training, "label", "fingerprint") & (is_trained | ~is_spare)]

    labels = pd.concat([each[["id", "label"]] for each in (training, left_out)])
    others = labels[labels.id.isin(gone.id) & ~_among(labels, gone, "label")]
    is_relabelled = gone.id.isin(others.id)
    is_rewritten = ~is_relabelled & gone.id.isin(training.id)
    is_held_out = ~is_relabelled & ~is_rewritten & gone.id.isin(left_out.id)
    counts = [int(each.sum()) for each in (is_relabelled, is_held_out, is_rewritten)]
    return Withdrawn(len(gone) - sum(counts), *counts)


def _among(rows: pd.DataFrame, others: pd.DataFrame, *columns: str) -> pd.Series:
    """Whether each row is among the others, with its id and these columns alike."""
    ours, theirs = (
        pd.util.hash_pandas_object(each[["id", *columns]].astype({"label": "int64"}), index=False)
        for each in (rows, others)
    )
    return ours.isin(theirs)
