"""The balance step: writes the rows to train on and to hold out, as `selection` decides."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from sft_core.base.errors import BadInput, excerpt
from sft_core.config.settings import Recipe
from sft_core.data.download import data_version
from sft_core.data.example import Example
from sft_core.data.questions import same_questions
from sft_core.data.row_stats import FATES, RowStats, place
from sft_core.data.selection import BalanceSettings, decide
from sft_core.data.source import RowTable
from sft_core.data.tables import (
    SELECTION,
    SPLITS,
    TableWriter,
    both_sides,
    read_blocks,
    read_rows,
    rows_in,
    with_column,
)
from sft_core.store import UNBUILT, Figures, Home, Part, Work

GATE_HASHES = "gate.npy"
"""With `data.tuning`, this file has the ids, groups and questions of the gate's rows."""

_KEYS = ["id", "group", "label", "question", "member", "source", "generator"]
_DECIDED = ("id", "group", "question", "times", "copies", "stratum")
_REJECTIONS = {
    "conflict": "the same input also appears with another label",
    "leak": "its group or its question is in the validation split",
    "crossing": "its group is on one side of the split, and its question on the other",
}


def balance_work(recipe: Recipe, table: RowTable, overlap: Part | None = None) -> Work:
    """`overlap` has the questions that the model is measured on, for `data.decontaminate`."""
    inputs = {"rows": table.rows}
    inputs |= {"overlap": overlap} if overlap and recipe.data.decontaminate else {}
    version, settings = data_version("pyarrow", "pandas"), BalanceSettings.of(recipe)
    return Work("balance", version, balance, settings, inputs, {"files": table.files})


def check_mix(home: Home, recipe: Recipe, table: RowTable, overlap: Part | None) -> None:
    """Raise now what the step would raise later. It writes nothing."""
    if UNBUILT not in (table.rows, overlap) and not balance_work(recipe, table, overlap).find(home):
        found = overlap.path if overlap and recipe.data.decontaminate else None
        _decided(BalanceSettings.of(recipe), table.rows.path, table.files, found)


def balance(
    settings: BalanceSettings,
    output: Path,
    rows: Path,
    files: Sequence[str],
    overlap: Path | None = None,
) -> Figures:
    keys = _decided(settings, rows, files, overlap)
    with RowStats(output, files) as ledger, ExitStack() as stack:
        writers = {
            side: stack.enter_context(TableWriter(output / f"rows/{side}.parquet"))
            for side in ((*SPLITS, SELECTION) if settings.keep_best else SPLITS)
        }
        for places, block in read_blocks(*both_sides(rows)):
            decided = keys[places]
            for name in _DECIDED:
                block = with_column(block, name, decided[name].to_numpy())
            for fate, writer in writers.items():
                writer.extend(block.filter(pa.array(decided.fate == fate)))
            _reject(ledger, block, decided.fate)
        counts = keys[~keys.fate.isin(_REJECTIONS)].groupby(["fate", "member", "label"])
        for (fate, member, label), count in counts.size().items():
            ledger.count_many(fate, int(member), int(label), count)
    if settings.tuning:
        hashes = keys.loc[keys.fate == "gate", ["id", "group", "question"]]
        np.save(output / "rows" / GATE_HASHES, np.unique(hashes))
    return ledger.figures | {"holdout_groups": int(keys.group[keys.fate == "holdout"].nunique())}


def _reject(ledger: RowStats, block: pa.Table, fates: pd.Series) -> None:
    is_rejected = fates.isin(_REJECTIONS)
    for row, fate in zip(
        rows_in(block.filter(pa.array(is_rejected))), fates[is_rejected], strict=True
    ):
        ledger.reject(row, _REJECTIONS[fate], is_fault=fate == "conflict")


def _decided(
    settings: BalanceSettings, rows: Path, files: Sequence[str], overlap: Path | None = None
) -> pd.DataFrame:
    def keys_of(side: str) -> pd.DataFrame:
        return pq.read_table(rows / f"{side}.parquet", columns=_KEYS).to_pandas().assign(fate=side)

    keys = pd.concat(map(keys_of, SPLITS), ignore_index=True)
    keys["same"] = _same_questions(rows)
    keys = decide(settings, keys, np.load(overlap) if overlap else ())
    used = set(keys.member[keys.fate.isin([*SPLITS, SELECTION])].unique())
    for member, share in enumerate(settings.shares or ()):
        if share.weight and member not in used:
            fates = keys.fate[keys.member == member].value_counts()
            why = ", ".join(f"{FATES[fate]}: {count:,}" for fate, count in fates.items() if count)
            raise BadInput(
                f"data.sources.{share.name} ends up with no rows ({why or 'all are set aside'}). "
                f"{_first_row(rows, files, member)}Change it, or set its weight to 0."
            )
    return keys


@lru_cache(maxsize=1)  # For the step after `check_mix`. A stored output never changes.
def _same_questions(rows: Path) -> np.ndarray:
    return same_questions(*both_sides(rows))


def _first_row(rows: Path, files: Sequence[str], member: int) -> str:
    for row in read_rows(*both_sides(rows)):
        if row.member == member:
            question = excerpt(Example.model_validate_json(row.body).question())
            return f"Its first is {place(files[row.source], row.row, row.line)}: {question}. "
    return ""
