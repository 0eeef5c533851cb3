"""The Parquet tables that carry rows from one step to the next, a block at a time."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sft_core.base.errors import Unusable
from sft_core.base.first_error import UNKNOWN
from sft_core.data.example import Example, stable_hash

NO_LABEL = -1
SPLITS = ("train", "holdout")
TRAINING, HOLDOUT = "rows/train.parquet", "rows/holdout.parquet"
SELECTION = "selection"
"""With `train.keep_best`, a third side: the rows on which the best weights are picked."""
JUNK = stable_hash("data.junk")
"""The `generator` of the rows that this setting adds."""

_BLOCK_ROWS = 4096
_BLOCK_BYTES = 4 << 20
_BLOCKS_HELD = 4


class Row(NamedTuple):
    source: int
    """The index of the row's file; `member` is that of its `Source`. The file's name is not stored,
    so renaming it changes no digest."""
    row: int
    line: int
    """0 where the file has no lines."""
    id: int
    """A hash of the row's content or, if it has a label, of its input alone."""
    group: int
    label: int
    body: str
    """An `Example` or, after the template step, a `Rendered`, as JSON."""
    question: int = 0
    """A hash of what the row asks, which is the same whatever the row's format."""
    member: int = 0
    """The index of the row's source in `data.sources`."""
    times: int = 1
    """How often the row is seen in an epoch."""
    copies: int = 1
    """How often a held-out row is in its source. It is scored once, and each copy is a vote."""
    outline: bytes = b""
    """Hashes of the parts of its question, by which `questions` finds those that ask the same."""
    generator: int = 0
    """A hash of its column `generator`, which names the model that wrote a solution."""
    stratum: int = 0
    """Labels are balanced, and models compared, among the rows of a stratum. See split.py."""
    first_error: int = UNKNOWN
    answer_is_right: int = UNKNOWN
    critique: int = 0
    """A hash of its critique, if it has one."""

    @property
    def example(self) -> Example:
        """Its body, before the template step."""
        return Example.model_validate_json(self.body)

    def with_keys_of(self, example: Example) -> "Row":
        """With what its body says of the steps and the critique, as columns."""
        first_error, is_right = example.first_error, example.answer_is_right
        return self._replace(
            first_error=UNKNOWN if first_error is None else first_error,
            answer_is_right=UNKNOWN if is_right is None else int(is_right),
            critique=stable_hash(example.critique) if example.critique else 0,
        )


class SetAside(NamedTuple):
    """A row that cannot be used, with its place in its file and the reason."""

    source: int
    row: int
    line: int
    reason: str
    label: int = NO_LABEL
    member: int = 0
    cause: type[Unusable] = Unusable
    """The type of the error that gave the reason, such as `Filtered`."""


_TYPES = (
    "int32", "int64", "int64", "uint64", "uint64", "int32", "string", "uint64", "int32", "int32",
    "int32", "binary", "uint64", "int32", "int32", "int8", "uint64",
)  # fmt: skip
SCHEMA = pa.schema(zip(Row._fields, _TYPES, strict=True))
_PARQUET_OPTIONS = {"compression": "lz4", "use_dictionary": False, "write_statistics": False}


class TableWriter(ExitStack):
    """The file's bytes depend only on the rows, not on whether they came singly or in tables."""

    def __init__(self, path: Path, schema: pa.Schema = SCHEMA) -> None:
        super().__init__()
        path.parent.mkdir(exist_ok=True)
        self._file = self.enter_context(pq.ParquetWriter(path, schema, **_PARQUET_OPTIONS))
        self.callback(self._finish)
        self._schema = schema
        self._texts = [index for index, kind in enumerate(schema.types) if kind == pa.string()]
        self._rows: list[Sequence[Any]] = []
        self._tables: list[pa.Table] = []
        self._unwritten = self._size = self.count = 0

    def add(self, row: Sequence[Any]) -> None:
        self._rows.append(row)
        self._added(1, sum(len(row[index]) for index in self._texts))

    def extend(self, table: pa.Table) -> None:
        self._gather_rows()
        self._tables.append(table.select(self._schema.names).cast(self._schema))
        self._added(len(table), table.nbytes)

    def _added(self, rows: int, size: int) -> None:
        self.count += rows
        self._unwritten += rows
        self._size += size
        if self._unwritten >= 2 * _BLOCK_ROWS or self._size >= 2 * _BLOCK_BYTES:
            self._write_whole_blocks()

    def _gather_rows(self) -> None:
        if self._rows:
            self._tables.append(pa.table(list(zip(*self._rows, strict=True)), schema=self._schema))
            self._rows = []

    def _write_whole_blocks(self) -> None:
        self._gather_rows()
        rest = pa.concat_tables([self._schema.empty_table(), *self._tables])
        while True:
            sizes = sum(pc.binary_length(rest[:_BLOCK_ROWS][i]).to_numpy() for i in self._texts)
            rows = min(int(np.searchsorted(np.cumsum(sizes), _BLOCK_BYTES)) + 1, _BLOCK_ROWS)
            if rows > len(rest):
                break
            self._file.write_table(rest[:rows].combine_chunks())
            rest = rest[rows:]
        self._tables, self._unwritten, self._size = [rest], len(rest), rest.nbytes

    def _finish(self) -> None:
        self._write_whole_blocks()
        if self._unwritten:
            self._file.write_table(self._tables[0].combine_chunks())


class TableReader:
    """Rows by position. It is quick as long as the positions mostly rise."""

    def __init__(self, path: Path) -> None:
        self._path, self._metadata = path, pq.read_metadata(path)
        blocks = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        self._starts = np.cumsum([0, *(block.num_rows for block in blocks)])
        self._block = lru_cache(maxsize=_BLOCKS_HELD)(self._read_block)

    def take(self, positions: NDArray[np.integer]) -> Iterator[pa.Table]:
        """The rows in that order, as a table for each stretch of them that lies in one block."""
        blocks = np.searchsorted(self._starts, positions, side="right") - 1
        for run in runs(blocks[1:] != blocks[:-1], len(positions)):
            block = int(blocks[run.start])
            yield self._block(block).take(positions[run] - self._starts[block])

    def _read_block(self, index: int) -> pa.Table:
        with pq.ParquetFile(self._path, metadata=self._metadata) as file:
            return file.read_row_group(index, use_threads=False)


def runs(breaks: NDArray[np.bool_], length: int) -> list[slice]:
    """Cut `range(length)` into slices, after each position at which `breaks` is true."""
    ends = [*(np.flatnonzero(breaks) + 1).tolist(), length] if length else []
    return list(map(slice, [0, *ends], ends))


def read_blocks(*paths: Path, columns: list[str] | None = None) -> Iterator[tuple[slice, pa.Table]]:
    """Each block, after the positions of its rows. Several tables are read as one."""
    start = 0
    for path in paths:
        with pq.ParquetFile(path) as file:
            for index in range(file.num_row_groups):
                block = file.read_row_group(index, columns, use_threads=False)
                yield slice(start, start := start + len(block)), block


def both_sides(rows: Path) -> list[Path]:
    """The tables in a step's folder of rows, in the order of `SPLITS`."""
    return [rows / f"{side}.parquet" for side in SPLITS]


def tuples_in(block: pa.Table) -> Iterator[tuple[Any, ...]]:
    return zip(*block.to_pydict().values(), strict=True)


def rows_in(block: pa.Table) -> list[Row]:
    return list(map(Row._make, tuples_in(block.select(Row._fields))))


def rows_with(table: Path, ids: Collection[int]) -> Iterator[Row]:
    """The rows of a table that have these ids, in its order."""
    wanted = pa.array(ids, pa.uint64())
    for _, block in read_blocks(table):
        yield from rows_in(block.filter(pc.is_in(block["id"], wanted)))


def with_column(block: pa.Table, name: str, values: Any) -> pa.Table:
    """The block with other values in a column: one for each row, or a number for all."""
    index = block.schema.get_field_index(name)
    values = np.full(len(block), values) if isinstance(values, int) else values
    return block.set_column(index, name, pa.array(values, block.schema.types[index]))


def count_rows(path: Path) -> int:
    return pq.read_metadata(path).num_rows


def read_rows(*paths: Path) -> Iterator[Row]:
    return (row for _, block in read_blocks(*paths) for row in rows_in(block))
