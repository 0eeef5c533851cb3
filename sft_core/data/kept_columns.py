"""The columns that `validation.slice_by` names. The download step stores them in a file of their
own, so that naming another column repeats neither tokenizing nor training."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sft_core.base.errors import BadInput, SettingKey, did_you_mean
from sft_core.data.formats.cells import label_text, plain_name
from sft_core.data.tables import TableReader, TableWriter, with_column
from sft_core.data.values import Unshown

COLUMNS = "columns.parquet"

_PLACE = {".source": "int32", ".row": "int64"}
_LONGEST_VALUE = 80


def columns_of(columns: Path, table: Path) -> pd.DataFrame:
    """The stored columns for the rows of `table`, indexed by row id."""
    rows = pd.read_parquet(table, columns=["source", "row", "id"])
    places = pd.MultiIndex.from_frame(rows[["source", "row"]])
    return pd.read_parquet(columns).set_index(list(_PLACE)).loc[places].set_axis(rows.id)


class KeptColumns(ExitStack):
    def __init__(self, names: tuple[str, ...], path: Path) -> None:
        super().__init__()
        schema = pa.schema(_PLACE | dict.fromkeys(names, "string"))
        self._names, self._reader, self._places = names, cache(TableReader), cache(_stored_places)
        self._table = self.enter_context(TableWriter(path, schema)) if names else None

    @property
    def count(self) -> int:
        return self._table.count if self._table else 0

    def add(self, file_index: int, row: int, record: dict[str, Any]) -> None:
        if self._table:
            cells = {plain_name(name): value for name, value in record.items()}
            texts = (_text(cells.get(plain_name(name))) for name in self._names)
            self._table.add((file_index, row, *texts))

    def copy(self, earlier: Path, positions: NDArray[np.intp], file_index: int) -> None:
        """From the table in an earlier output."""
        if self._table:
            for block in self._reader(earlier / COLUMNS).take(positions):
                self._table.extend(with_column(block, ".source", file_index))

    def copy_for(self, earlier: Path, rows: pa.Table, file_index: int, numbers: NDArray) -> None:
        """Those of these rows of an earlier output, which now have other numbers."""
        if self._table:
            positions = np.searchsorted(self._places(earlier), _places(rows, "source", "row"))
            block = pa.concat_tables(self._reader(earlier / COLUMNS).take(positions))
            block = with_column(block, ".row", numbers)
            self._table.extend(with_column(block, ".source", file_index))

    def relevant(self, columns: Iterable[str]) -> tuple[str, ...]:
        """What `check_found` needs to know of a file's columns."""
        return tuple(map(plain_name, columns)) if self._names else ()

    def check_found(self, columns: Iterable[str]) -> None:
        found = set(columns)
        for name in self._names:
            if plain_name(name) not in found:
                raise BadInput(
                    SettingKey("validation.slice_by"),
                    f" names {name!r}, but the data has the columns "
                    f"{', '.join(sorted(found))}. {did_you_mean(name, found)}",
                )


def _stored_places(output: Path) -> NDArray[np.int64]:
    return _places(pq.read_table(output / COLUMNS, columns=list(_PLACE)), *_PLACE)


def _places(table: pa.Table, file: str, row: str) -> NDArray[np.int64]:
    """Each row's file and number as one value, which rises through an output."""
    return table[file].to_numpy().astype(np.int64) << 40 | table[row].to_numpy()


def _text(value: Any) -> str:
    text = str(value) if isinstance(value, list | dict | bytes | Unshown) else label_text(value)
    return text.strip()[:_LONGEST_VALUE].encode(errors="replace").decode()
