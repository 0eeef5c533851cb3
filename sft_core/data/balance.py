"""The balance step: drop repeats, split by group, undersample.

Every choice is made by hash, never by position or chance, so a row keeps its split (its `side`)
and its rank in the sampling order as the data grows. Only the hashes are held in memory.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from sft_core.base.errors import BadInput
from sft_core.base.frozen import Frozen
from sft_core.config.settings import DataSettings
from sft_core.config.settings.data import Balance
from sft_core.data.download import data_version
from sft_core.data.ledger import Ledger
from sft_core.data.source import Table
from sft_core.data.tables import NO_LABEL, SPLITS, TableWriter, read_rows
from sft_core.store import Figures, Work


class BalanceSettings(Frozen):
    holdout: float
    balance: Balance
    max_rows: int | None


def balance_work(data: DataSettings, table: Table) -> Work:
    settings = BalanceSettings(holdout=data.holdout, balance=data.balance, max_rows=data.max_rows)
    version = data_version("pyarrow", "pandas")
    return Work("balance", version, balance, settings, {"rows": table.rows}, {"files": table.files})


def balance(settings: BalanceSettings, output: Path, rows: Path, files: Sequence[str]) -> Figures:
    def keys_of(side: str) -> pd.DataFrame:
        table = pq.read_table(rows / f"{side}.parquet", columns=["id", "group", "label"])
        return table.to_pandas().assign(fate=side)

    keys = pd.concat(map(keys_of, SPLITS), ignore_index=True)
    fates = decide(settings, keys)
    with (
        Ledger(output, files) as ledger,
        TableWriter(output / "rows/train.parquet") as train,
        TableWriter(output / "rows/holdout.parquet") as holdout,
    ):
        writers = {"train": train, "holdout": holdout}
        every_row = (row for side in SPLITS for row in read_rows(rows / f"{side}.parquet"))
        for row, fate in zip(every_row, fates, strict=True):
            if fate == "conflict":
                ledger.reject(row, "the same input also appears with another label")
            elif fate == "leak":
                ledger.reject(row, "its group is in the validation split", is_fault=False)
            else:
                ledger.count(fate, row.label)
                if fate in writers:
                    writers[fate].add(row)
    return ledger.figures | {"holdout_groups": int(keys.group[fates == "holdout"].nunique())}


def decide(settings: BalanceSettings, keys: pd.DataFrame) -> pd.Series:
    """Each row's fate: `train`, `holdout`, or why it is dropped. It starts as its file's side."""
    keys = keys.copy()
    _check_labels(settings, keys)
    in_given_holdout = keys.fate == "holdout"
    if in_given_holdout.any():
        held = keys[in_given_holdout]
        overlaps = keys.group.isin(held.group) | keys.id.isin(held.id)
        keys.loc[~in_given_holdout & overlaps, "fate"] = "leak"
    else:
        keys.loc[keys.group < np.uint64(settings.holdout * 2**64), "fate"] = "holdout"

    remaining = keys[keys.fate != "leak"].sort_values("group", kind="stable")
    keys.loc[remaining.index[remaining.duplicated(["id", "label"])], "fate"] = "repeats"
    has_conflict = remaining.groupby("id").label.transform("nunique") > 1
    keys.loc[remaining.index[has_conflict], "fate"] = "conflict"

    for side in SPLITS:
        check_side(side, keys.label[keys.fate == side].value_counts().to_dict())
    for side in {"none": (), "train": ("train",), "both": SPLITS}[settings.balance]:
        rows = keys[keys.fate == side].sort_values("id")
        surplus = rows.groupby("label").cumcount() >= rows.label.value_counts().min()
        keys.loc[rows.index[surplus], "fate"] = "undersampled"
    if settings.max_rows:
        rows = keys[keys.fate == "train"].sort_values(["group", "id"])
        if settings.balance != "none":  # Take from each class in turn.
            rows = rows.iloc[np.argsort(rows.groupby("label").cumcount().to_numpy(), kind="stable")]
        keys.loc[rows.index[settings.max_rows :], "fate"] = "over_max_rows"
    return keys.fate


def check_side(side: str, by_label: dict[int, int]) -> None:
    """Refuse a split that is empty, or that has only one class."""
    advice = "Add rows, or " + ("raise" if side == "holdout" else "lower") + " data.holdout."
    name = "held-out" if side == "holdout" else "training"
    if not by_label:
        raise BadInput(f"No {name} rows are left: the {side} split came out empty. {advice}")
    if len(by_label) == 1 and NO_LABEL not in by_label:
        raise BadInput(f"The {name} rows are all of one class, label {min(by_label)}. {advice}")


def _check_labels(settings: BalanceSettings, keys: pd.DataFrame) -> None:
    labels = set(keys.label.unique())
    if NO_LABEL in labels and len(labels) > 1:
        raise BadInput("data.path mixes rows that have a label with rows that have none.")
    if labels == {NO_LABEL} and settings.balance != "none":
        raise BadInput(
            f"data.balance is {settings.balance}, but the rows have no labels. "
            "Use the chat recipe, or --set data.balance=none"
        )
    if len(labels) == 1 and NO_LABEL not in labels:
        raise BadInput(f"Only one class is present: every row has label {min(labels)}.")
