"""The Parquet tables that carry rows from one step to the next, a block at a time."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

NO_LABEL = -1
SPLITS = ("train", "holdout")
HOLDOUT = "rows/holdout.parquet"

_BLOCK_ROWS = 4096
_BLOCK_CHARACTERS = 4 << 20


class Row(NamedTuple):
    source: int
    """The index of the row's file. Its name is not stored, so renaming it changes no digest."""
    row: int
    line: int
    """0 where the file has no lines."""
    id: int
    """A hash of the row's content or, if it has a label, of its input alone."""
    group: int
    label: int
    body: str
    """An `Example` or, after the template step, a `Rendered`, as JSON."""


class SetAside(NamedTuple):
    """A row that cannot be used, with its place in its file and the reason."""

    source: int
    row: int
    line: int
    reason: str
    label: int = NO_LABEL


_TYPES = (pa.int32(), pa.int64(), pa.int64(), pa.uint64(), pa.uint64(), pa.int32(), pa.string())
SCHEMA = pa.schema(zip(Row._fields, _TYPES, strict=True))
_PARQUET_OPTIONS = {"compression": "lz4", "use_dictionary": False, "write_statistics": False}


class TableWriter(ExitStack):
    def __init__(self, path: Path) -> None:
        super().__init__()
        path.parent.mkdir(exist_ok=True)
        self._file = self.enter_context(pq.ParquetWriter(path, SCHEMA, **_PARQUET_OPTIONS))
        self.callback(self._flush)
        self._block: list[Row] = []
        self._characters = 0

    def add(self, row: Row) -> None:
        self._block.append(row)
        self._characters += len(row.body)
        if len(self._block) >= _BLOCK_ROWS or self._characters >= _BLOCK_CHARACTERS:
            self._flush()

    def _flush(self) -> None:
        if self._block:
            self._file.write_table(pa.table(list(zip(*self._block, strict=True)), schema=SCHEMA))
        self._block, self._characters = [], 0


def read_blocks(path: Path) -> Iterator[list[Row]]:
    with pq.ParquetFile(path) as file:
        for index in range(file.num_row_groups):
            columns = file.read_row_group(index, use_threads=False).to_pydict().values()
            yield list(map(Row._make, zip(*columns, strict=True)))


def count_rows(path: Path) -> int:
    return pq.read_metadata(path).num_rows


def read_rows(path: Path) -> Iterator[Row]:
    return (row for block in read_blocks(path) for row in block)
