"""Reads one file: each record becomes a `Row`, or a `SetAside` that says why it is unusable."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from sft_core.base.errors import BadInput, Unusable, listing
from sft_core.data import formats, labels, sidecars
from sft_core.data.example import Example, stable_hash
from sft_core.data.formats.cells import NotALabel, plain_name
from sft_core.data.pinning import PinnedFile, fetch
from sft_core.data.readers import read_records
from sft_core.data.readers.records import Record
from sft_core.data.row_reader import RowReader
from sft_core.data.source import Source
from sft_core.data.tables import NO_LABEL, Row, SetAside

_SAMPLE_ROWS = 200
_KTO_COLUMNS = {"label", "kto_tag"}


class Unanswered(NamedTuple):
    """Describes rows that a model is to answer: the roles they lack, and a placeholder answer."""

    roles: tuple[str, ...]
    answer: str


class FileRows:
    """The rows of one file. They count from 1, and neither blank lines nor a header count."""

    def __init__(
        self, source: Source, pinned: PinnedFile, index: int, unanswered: Unanswered | None = None
    ) -> None:
        self._source, self.index = source, index
        self.name, self._path, self.side = pinned
        self.on_record: Callable[[int, dict[str, Any]], None] | None = None
        """A callback that gets each row's number and its record."""
        self._answer = unanswered.answer if unanswered else None
        self._named = source.columns
        self._lacking = [self._named.get(r, r) for r in unanswered.roles] if unanswered else []
        self._found: dict[str, None] = {}
        self._checked: set[str] = set()

    @property
    def unused_columns(self) -> list[str]:
        """The columns that no row read so far has made use of."""
        return [name for name in self._found if plain_name(name) not in self._reader.used]

    def __iter__(self) -> Iterator[Row | SetAside]:
        records = self._records()
        if not (sample := list(islice(records, _SAMPLE_ROWS))):
            return
        self._reader = self._reader_for(sample)
        for number, (line, cells) in enumerate(chain(sample, records), start=1):
            try:
                if isinstance(cells, Unusable):
                    raise cells
                self._found.update(dict.fromkeys(cells))
                if self.on_record:
                    self.on_record(number, cells)
                yield _as_row(self._example(cells), self.index, number, line)
            except Unusable as reason:
                yield SetAside(self.index, number, line, str(reason))

    def _records(self) -> Iterator[Record]:
        def fits(columns: Sequence[str]) -> list[formats.RowFormat]:
            return [each for each, _ in formats.fitting([*columns, *self._lacking], self._named)]

        return read_records(
            self._path,
            self.name,
            self._source.format,
            self._source.encoding,
            is_header=lambda columns: any(self._named or not each.rank for each in fits(columns)),
            may_be_header=lambda columns: bool(fits(columns)),
        )

    def _reader_for(self, sample: list[Record]) -> RowReader:
        found = {key: None for _, cells in sample if isinstance(cells, dict) for key in cells}
        if not found:
            raise BadInput(
                f"{self.name} has no readable row. Row 1: {sample[0].cells or 'it is empty'}. If "
                "the file is not what its name says, such as one JSON array, set data.format."
            )
        columns = list(found | dict.fromkeys(self._lacking))
        try:
            return RowReader(self._source, self.name, columns)
        except BadInput as error:
            if formats.fitting(columns, self._named):
                raise
            values = [each for _, row in sample if isinstance(row, dict) for each in row.values()]
            is_turns = len(found) == 1 and isinstance(values[0], list)
            is_nested = all(isinstance(each, dict | list) for each in values) and not is_turns
            nested = (
                f"{self.name} has the columns {listing(found)}, which all hold lists or objects. "
                "If the rows are inside those, save them as JSON Lines, with one flat object on "
                "each line. Else name each role's column with data.columns."
            )
            message = nested if is_nested and not self._named else str(error)
            if len(sample) == 1:  # One object, such as a file of statistics next to the data.
                message = sidecars.advice(self._source.pins, self.name) or message
            raise BadInput(message) from None

    def _example(self, record: dict[str, Any]) -> Example:
        reader = self._reader
        row = reader.kept(record)
        try:
            example = reader.read(row, self._answer)
        except NotALabel as stray:
            column = reader.columns["label"]
            if stray.number is not None and column not in self._checked:
                self._checked.add(column)
                labels.check_verdicts(self.name, column, self._kept_rows(), reader.read)
            raise
        if example.label is None and not self._answer:
            for column in row.keys() & (_KTO_COLUMNS - reader.used - self._checked):
                if labels.marks_as_bad(row[column], example):
                    self._checked.add(column)
                    values = (each.get(column) for each in self._kept_rows())
                    labels.check_not_kto(self.name, column, values)
        return example

    def _kept_rows(self) -> Iterator[dict[str, Any]]:
        """A second pass over the whole file: the records that pass `data.where`."""
        for _, cells in self._records():
            with suppress(Unusable):
                if isinstance(cells, dict):
                    yield self._reader.kept(cells)


def files_of(source: Source, scratch: Path) -> Iterator[FileRows]:
    """The source's files. Each can be read only until the next is asked for."""
    for index, pinned in enumerate(fetch(source.pins, scratch)):
        yield FileRows(source, pinned, index)


def group_of(text: str) -> int:
    return stable_hash(" ".join(text.split()))


def _as_row(example: Example, file_index: int, number: int, line: int) -> Row:
    try:
        body = example.as_json()
    except ValueError:
        raise Unusable("the row holds a broken character, or bytes that are not text") from None
    label = NO_LABEL if example.label is None else example.label
    return Row(file_index, number, line, example.identity(), group_of(example.group), label, body)
