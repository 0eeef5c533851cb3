"""Stores the columns that `validation.slice_by` names. They have a file of their own, apart from
the rows, so that naming another column does not repeat tokenizing or training."""

from pathlib import Path
from typing import Any

import pandas as pd

from sft_core.base.errors import BadInput, did_you_mean
from sft_core.data.formats.cells import label_text, plain_name

COLUMNS = "columns.parquet"

_LONGEST_VALUE = 80


class KeptColumns:
    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names
        self._found: set[str] = set()
        self._values: dict[tuple[int, int], list[str]] = {}

    def add(self, file_index: int, row: int, record: dict[str, Any]) -> None:
        cells = {plain_name(name): value for name, value in record.items()}
        self._found.update(cells)
        self._values[file_index, row] = [_text(cells.get(plain_name(name))) for name in self._names]

    def save(self, path: Path) -> None:
        for name in self._names:
            if plain_name(name) not in self._found:
                raise BadInput(
                    f"validation.slice_by names {name!r}, but the data has the columns "
                    f"{', '.join(sorted(self._found))}. {did_you_mean(name, self._found)}"
                )
        if self._names:
            places = pd.MultiIndex.from_tuples(self._values, names=[".source", ".row"])
            pd.DataFrame(self._values.values(), places, self._names).to_parquet(path)


def columns_of(columns: Path, table: Path) -> pd.DataFrame:
    """The stored columns for the rows of `table`, indexed by row id."""
    rows = pd.read_parquet(table, columns=["source", "row", "id"])
    places = pd.MultiIndex.from_frame(rows[["source", "row"]])
    return pd.read_parquet(columns).loc[places].set_axis(rows.id)


def _text(value: Any) -> str:
    text = str(value) if isinstance(value, list | dict | bytes) else label_text(value)
    return text.strip()[:_LONGEST_VALUE].encode(errors="replace").decode()
