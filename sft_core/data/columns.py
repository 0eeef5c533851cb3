"""Stores the columns that `validation.slice_by` names. They have a file of their own, apart from
the rows, so that naming another column does not repeat tokenizing or training."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from sft_core.base.errors import BadInput, did_you_mean
from sft_core.data.formats.cells import label_text, plain_name
from sft_core.data.tables import TableWriter, with_column
from sft_core.data.values import Unshown

COLUMNS = "columns.parquet"

_PLACE = {".source": "int32", ".row": "int64"}
_LONGEST_VALUE = 80


class KeptColumns(ExitStack):
    def __init__(self, names: tuple[str, ...], path: Path) -> None:
        super().__init__()
        schema = pa.schema(_PLACE | dict.fromkeys(names, "string"))
        self._names = names
        self._table = self.enter_context(TableWriter(path, schema)) if names else None

    @property
    def count(self) -> int:
        return self._table.count if self._table else 0

    def add(self, file_index: int, row: int, record: dict[str, Any]) -> None:
        if self._table:
            cells = {plain_name(name): value for name, value in record.items()}
            texts = (_text(cells.get(plain_name(name))) for name in self._names)
            self._table.add((file_index, row, *texts))

    def extend(self, file_index: int, block: pa.Table) -> None:
        if self._table:
            self._table.extend(with_column(block, ".source", file_index))

    def relevant(self, columns: Iterable[str]) -> tuple[str, ...]:
        """What `check_found` needs to know of a file's columns."""
        return tuple(map(plain_name, columns)) if self._names else ()

    def check_found(self, columns: Iterable[str]) -> None:
        found = set(columns)
        for name in self._names:
            if plain_name(name) not in found:
                raise BadInput(
                    f"validation.slice_by names {name!r}, but the data has the columns "
                    f"{', '.join(sorted(found))}. {did_you_mean(name, found)}"
                )


def columns_of(columns: Path, table: Path) -> pd.DataFrame:
    """The stored columns for the rows of `table`, indexed by row id."""
    rows = pd.read_parquet(table, columns=["source", "row", "id"])
    places = pd.MultiIndex.from_frame(rows[["source", "row"]])
    return pd.read_parquet(columns).set_index(list(_PLACE)).loc[places].set_axis(rows.id)


def _text(value: Any) -> str:
    text = str(value) if isinstance(value, list | dict | bytes | Unshown) else label_text(value)
    return text.strip()[:_LONGEST_VALUE].encode(errors="replace").decode()
