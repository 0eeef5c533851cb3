"""The download step: reads every pinned file of a source, and stores its rows as Parquet.

A file that an earlier output has read, with the same settings, is copied from that output. So is
each line of graded samples that it has read, as their file changes whenever one is added.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from sft_core.base.digests import digest_of, source_version
from sft_core.base.errors import BadInput, Excused, Unusable, listing
from sft_core.base.frozen import Document, Frozen
from sft_core.data.example import stable_hash
from sft_core.data.file_rows import FileRows, no_rows
from sft_core.data.formats.cells import plain_name
from sft_core.data.kept_columns import COLUMNS, KeptColumns
from sft_core.data.new_lines import new_lines
from sft_core.data.parsers import format_of
from sft_core.data.pinning import DataFile, PinnedFile, Side, list_files
from sft_core.data.questions import outline_of, question_of, same_questions
from sft_core.data.reuse import NEW
from sft_core.data.row_reader import Filtered
from sft_core.data.row_stats import (
    REJECTED,
    DownloadStats,
    FileStats,
    Rejection,
    RowCounter,
    RowStats,
)
from sft_core.data.source import Mix, Source, errors_under
from sft_core.data.split import pooled
from sft_core.data.tables import (
    HOLDOUT,
    NO_LABEL,
    SPLITS,
    Row,
    SetAside,
    TableReader,
    TableWriter,
    count_rows,
    read_rows,
    with_column,
)
from sft_core.store import Part, Work

log = logging.getLogger(__name__)

READER_LIBRARIES = ("pyarrow", "datasets", "pydantic", "jinja2", "jmespath", "openpyxl")

_INDEX, _LINES = "files.json", "{}.lines.npy"
_NO_BEARING_ON_ROWS = {"pins", "section", "split"}


def data_version(*libraries: str) -> str:
    """A step's version, for its cache key: a hash of this package and the libraries' versions."""
    return source_version(("data/**/*.py",), libraries)


def download_work(source: Source | Mix, step: str = "download") -> Work:
    version = data_version(*READER_LIBRARIES)
    return Work(step, version, download, source, builds_on=lambda _earlier, _now: True)


def named_set_work(source: Source, rows: Part) -> Work:
    """Makes the rows of a set in `validation.sets` look like held-out rows."""
    return Work("set", data_version("pyarrow", "pandas"), _without_repeats, source, {"rows": rows})


def download(mix: Source | Mix, output: Path, earlier: Sequence[Path] = ()) -> DownloadStats:
    stored = {
        extent.key: _EarlierFile(folder, extent)
        for folder in reversed(earlier)
        for extent in _Index.load(folder / _INDEX).files
    }
    with _Download(output, mix.members[0].kept_columns, stored, earlier) as done:
        for member, source in enumerate(mix.members):
            with errors_under(source.section):
                done.add_source(source, member)
    done.kept.check_found(name for extent in done.extents for name in extent.columns)
    for side, hashes in done.lines.items():
        if len(hashes):
            np.save(output / _LINES.format(side), hashes)
    _Index(files=tuple(done.extents)).save(output / _INDEX)
    if copied := sum(extent.key in stored for extent in done.extents):
        log.info(f"{copied:,} of {len(done.extents):,} files were read before, and are reused")
    return done.counter.stats(DownloadStats, files=done.files)


class _Extent(Frozen):
    """Where one file's rows are in an output. Each pair is a start and an end."""

    key: str
    """A digest of the file's content, and of all that decides how it is read."""
    side: Side
    rows: tuple[int, int]
    kept_columns: tuple[int, int]
    rejected: tuple[int, int]
    """In bytes of the list of rejected rows."""
    filtered: int
    excused: tuple[int, ...]
    """The numbers of the rows that are `Excused`."""
    columns: tuple[str, ...]
    sample: str
    """Its first record, for error messages."""


class _Index(Document):
    files: tuple[_Extent, ...]


class _EarlierFile(NamedTuple):
    folder: Path
    extent: _Extent


class _Download(ExitStack):
    """The output while it is written."""

    def __init__(
        self,
        output: Path,
        kept: tuple[str, ...],
        stored: dict[str, _EarlierFile],
        earlier: Sequence[Path],
    ) -> None:
        super().__init__()
        self._earlier = earlier
        self.lines = dict.fromkeys(SPLITS, np.empty(0, np.uint64))
        """For each side's rows, the hash of the line, or 0 if the source is not `by_line`."""
        self._output, self._stored, self._reader = output, stored, cache(TableReader)
        self._names: list[str] = []
        self._excused: dict[int, list[int]] = defaultdict(list)
        self.files: list[FileStats] = []
        self.extents: list[_Extent] = []
        self.counter = self.enter_context(RowCounter(output, self._names))
        self.kept = self.enter_context(KeptColumns(kept, output / COLUMNS))
        self._tables = {
            side: self.enter_context(TableWriter(output / f"rows/{side}.parquet"))
            for side in SPLITS
        }

    def add_source(self, source: Source, member: int) -> None:
        first, settings = len(self.files), source.model_dump(exclude=_NO_BEARING_ON_ROWS)
        for file in list_files(source.pins, self._output):
            key = digest_of([file.digest, format_of(file.name), settings])
            self._add_file(source, member, file, key)
        if not any(file.rows for file in self.files[first:]):
            samples = (extent.sample for extent in self.extents[first:])
            raise no_rows(source, dict(zip(self._names[first:], samples, strict=True)))

    def _add_file(self, source: Source, member: int, file: DataFile, key: str) -> None:
        index, table, counter = len(self.files), self._tables[file.side], self.counter
        self._names.append(file.name)
        rows, kept, rejected = table.count, self.kept.count, counter.bytes_written
        set_aside, filtered = counter.total("rejected"), counter.total("filtered")
        if not source.by_line and (stored := self._stored.get(key)):
            columns, sample = self._copy(stored, index, member)
        else:
            with file.local_copy() as path:
                read = self._read_new_lines if source.by_line else self._read_all
                done = read(source, file.at(path), index, member)
            _check_generator(done)
            columns, sample = self.kept.relevant(done.columns), done.sample
        extent = _Extent(
            key=key,
            side=file.side,
            rows=(rows, table.count),
            kept_columns=(kept, self.kept.count),
            rejected=(rejected, counter.bytes_written),
            filtered=counter.total("filtered") - filtered,
            excused=tuple(self._excused[index]),
            columns=columns,
            sample=sample,
        )
        self.extents.append(extent)
        count = table.count - rows + counter.total("rejected") - set_aside
        stats = FileStats(name=file.name, rows=count, side=file.side)
        self.files.append(stats.but(section=source.section) if source.section else stats)

    def _read_all(self, source: Source, pinned: PinnedFile, index: int, member: int) -> FileRows:
        for row in self._rows_of(file := FileRows(source, pinned, index, member)):
            self._add(row, file.side)
        return file

    def _read_new_lines(
        self, source: Source, pinned: PinnedFile, index: int, member: int
    ) -> FileRows:
        name, path, side = pinned
        settings = source.model_dump(exclude=_NO_BEARING_ON_ROWS)
        with new_lines(path, settings, self._earlier, _LINES.format(side)) as (reuse, lines):
            file = FileRows(source, (name, lines, side), index, member)
            rows = self._rows_of(file, numbers=np.flatnonzero(reuse.is_new) + 1)
            start, is_row = self._tables[side].count, ~reuse.is_new
            for run, output, position in reuse.stretches():
                if output != NEW:
                    self._copy_lines(self._earlier[output], position, run, file, member)
                    continue
                for at, row in enumerate(islice(rows, run.stop - run.start), start=run.start):
                    self._add(row, side)
                    is_row[at] = isinstance(row, Row)
        others = np.zeros(start - len(self.lines[side]), np.uint64)
        self.lines[side] = np.concatenate([self.lines[side], others, reuse.hashes[is_row]])
        return file

    def _rows_of(
        self, file: FileRows, numbers: NDArray[np.intp] | None = None
    ) -> Iterator[Row | SetAside]:
        """With `numbers`, the file has only those lines of the real one."""
        generator, wanted = 0, plain_name(file.source.generator or "generator")

        def note(number: int, record: dict[str, Any]) -> None:
            nonlocal generator
            self.kept.add(file.index, number if numbers is None else numbers[number - 1], record)
            names = (name for column, name in record.items() if plain_name(column) == wanted)
            generator = next((stable_hash(str(name)) for name in names), 0)

        file.on_record = note
        for row in file:
            if numbers is not None:
                row = row._replace(row=(number := int(numbers[row.row - 1])), line=number)
            if isinstance(row, Row):
                row = row._replace(outline=outline_of(question_of(row.body)), generator=generator)
            yield row

    def _add(self, row: Row | SetAside, side: Side) -> None:
        if isinstance(row, Row):
            self._tables[side].add(row)
            self.counter.count("rows", row)
        elif row.cause is Filtered:
            self.counter.count("filtered", row)
        else:
            self._reject(row)

    def _copy_lines(
        self, folder: Path, position: int, lines: slice, file: FileRows, member: int
    ) -> None:
        """The rows of these lines, which start at `position` in that output's table."""
        first, rows = lines.start + 1, self._reader(folder / f"rows/{file.side}.parquet")
        for block in rows.take(position + np.arange(lines.stop - lines.start)):
            numbers = np.arange(first, first := first + len(block))
            self.kept.copy_for(folder, block, file.index, numbers)
            block = with_column(with_column(block, "row", numbers), "line", numbers)
            self._add_block(block, file.side, file.index, member)

    def _add_block(self, block: pa.Table, side: Side, index: int, member: int) -> None:
        block = with_column(with_column(block, "source", index), "member", member)
        self._tables[side].extend(block)
        self.counter.count_block("rows", block)

    def _copy(self, stored: _EarlierFile, index: int, member: int) -> tuple[tuple[str, ...], str]:
        folder, extent = stored
        rows = self._reader(folder / f"rows/{extent.side}.parquet")
        for block in rows.take(np.arange(*extent.rows)):
            self._add_block(block, extent.side, index, member)
        self.kept.copy(folder, np.arange(*extent.kept_columns), index)
        excused = set(extent.excused)
        with (folder / REJECTED).open("rb") as lines:
            lines.seek(extent.rejected[0])
            while lines.tell() < extent.rejected[1]:
                entry = Rejection.parse(lines.readline())
                place = (index, entry.row, entry.line or 0)
                cause = Excused if entry.row in excused else Unusable
                self._reject(SetAside(*place, entry.reason, member=member, cause=cause))
        self.counter.count_many("filtered", member, NO_LABEL, extent.filtered)
        return extent.columns, extent.sample

    def _reject(self, row: SetAside) -> None:
        if is_excused := issubclass(row.cause, Excused):
            self._excused[row.source].append(row.row)
        self.counter.reject(row, row.reason, is_fault=not is_excused)


def _check_generator(file: FileRows) -> None:
    """A named set takes its columns from `data`, and need not say who wrote its solutions."""
    named, is_a_set = file.source.generator, file.source.is_scored_only
    found = set(map(plain_name, file.columns))
    if named and found and not is_a_set and plain_name(named) not in found:
        has = f"{file.name} has the columns {listing(file.columns)}"
        raise BadInput(f"data.columns.generator is {named!r}, but {has}.")


def _without_repeats(source: Source, output: Path, rows: Path) -> RowStats:
    side = source.side_to_score(has_holdout=count_rows(rows / "holdout.parquet") > 0)
    keys = pd.read_parquet(table := rows / f"{side}.parquet", columns=["id", "group", "question"])
    scored = pooled(keys.assign(same=same_questions(table))).itertuples(index=False)
    copies = Counter(keys.id.tolist())
    with TableWriter(output / HOLDOUT) as writer:
        for row, (group, question) in zip(read_rows(table), scored, strict=True):
            if count := copies.pop(row.id, 0):
                writer.add(row._replace(copies=count, group=group, question=question))
    return RowStats(rows=writer.count)
