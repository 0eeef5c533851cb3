"""Reads one file: each record becomes a `Row`, or a `SetAside` that says why it is unusable."""

import glob
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from sft_core.base.errors import BadInput, Unusable, excerpt, file_listing, listing
from sft_core.data import formats, labels
from sft_core.data.example import Example, question_hash, stable_hash
from sft_core.data.formats.cells import DottedColumns, NotALabel, plain_name
from sft_core.data.jmes import outline
from sft_core.data.labels import BadExpression, NoLabel, UnknownColumn
from sft_core.data.parsers import read_records
from sft_core.data.parsers.records import Record
from sft_core.data.pinning import FilePin, Pin, PinnedFile
from sft_core.data.prompt_template import with_spellings
from sft_core.data.row_reader import COMPUTED_LABEL, RowReader, named_columns
from sft_core.data.row_stats import place
from sft_core.data.source import Source
from sft_core.data.tables import NO_LABEL, SPLITS, Row, SetAside
from sft_core.data.values import ClassIndex

# JOINED: The error message for a sidecar: a file in a data folder, such as statistics, with no
# JOINED: rows.


def advice(pins: Sequence[Pin], name: str) -> str | None:
    """Say how to leave out the file `name`, or return None if it is the only file."""
    others = [pin for pin in pins if isinstance(pin, FilePin) and pin.location != name]
    if not others:
        return None
    ways = [f"Rename it to _{PurePosixPath(name).name}, and it is skipped"]
    train, held_out = ([pin.location for pin in others if pin.side == side] for side in SPLITS)
    if (pattern := _glob_for(train, spare=held_out)) and (own := _glob_for(held_out)):
        split = shlex.quote(f"data.splits.validation={own}")
        ways.append(f"Or leave it out: --data {shlex.quote(pattern)} --set {split}")
    elif pattern and not held_out:
        ways.append(f"Or leave it out: --data {shlex.quote(pattern)}")
    return f"{name} is among the data files, but holds no rows. {'. '.join(ways)}"


def _glob_for(files: list[str], spare: Sequence[str] = ()) -> str | None:
    """A glob that matches all of `files`, and nothing else except perhaps some of `spare`."""
    if not files:
        return None
    folder = glob.escape(os.path.commonpath([str(PurePosixPath(file).parent) for file in files]))
    start = glob.escape(os.path.commonprefix(files))
    ending = "".join(PurePosixPath(files[0]).suffixes[-2:])
    only = glob.escape(files[0])
    for pattern in (f"{folder}/*{ending}", f"{folder}/**/*{ending}", only, f"{start}*{ending}"):
        matches = set(glob.glob(pattern, recursive=True))  # noqa: PTH207
        if set(files) <= matches <= {*files, *spare}:
            return pattern
    return None


_SAMPLE_ROWS = 200
_KTO_COLUMNS = {"label", "kto_tag", "correct", "is_correct"}


class Unanswered(NamedTuple):
    """Describes rows that a model is to answer: the roles they lack, and a placeholder answer."""

    roles: tuple[str, ...]
    answer: str

    def columns(self, source: Source) -> list[str]:
        return [named_columns(source).get(role, role) for role in self.roles]


class FileRows:
    """The rows of one file. They count from 1, and neither blank lines nor a header count."""

    def __init__(
        self,
        source: Source,
        pinned: PinnedFile,
        index: int,
        member: int = 0,
        unanswered: Unanswered | None = None,
    ) -> None:
        self.source, self.index, self._member = source, index, member
        self.name, self._path, self.side = pinned
        self.on_record: Callable[[int, dict[str, Any]], None] | None = None
        """A callback that gets each row's number and its record."""
        self._answer = unanswered.answer if unanswered else None
        self.sample = ""
        """The first record, shortened for a message."""
        self._named = named_columns(source)
        self._dotted = DottedColumns(
            (*source.columns.values(), *source.where, *source.group_by, *source.kept_columns)
        )
        self._lacking = unanswered.columns(source) if unanswered else []
        self.columns: dict[str, None] = {}
        """Those of the rows that have been read so far."""
        self._checked: set[str] = set()

    @property
    def unused_columns(self) -> list[str]:
        """The columns that no row read so far has made use of."""
        used = self._reader.used | self._dotted.roots if self.columns else set()
        return [name for name in self.columns if plain_name(name) not in used]

    def __iter__(self) -> Iterator[Row | SetAside]:
        records = self._records()
        if not (sample := list(islice(records, _SAMPLE_ROWS))):
            return
        try:
            try:
                self._reader = self._reader_for(sample)
            except UnknownColumn:  # In JSON, a key may first appear far down the file.
                self._reader = self._reader_for(sample, self._records())
            if self._reader.label:
                self._reader.label.learn_from(
                    cells for _, cells in self._records() if isinstance(cells, dict)
                )
                self._check_label(sample)
        except BadExpression as error:
            raise BadInput(f"{error} The first row of {self.name} is {self.sample}") from None
        if not (self._answer or self.source.for_earlier_model):
            self._reader.check_prompt_lacks_label()
        for number, (line, cells) in enumerate(chain(sample, records), start=1):
            try:
                if isinstance(cells, Unusable):
                    raise cells
                self.columns.update(dict.fromkeys(cells))
                if self.on_record:
                    self.on_record(number, cells)
                yield self._as_row(self._example(cells), number, line)
            except Unusable as reason:
                yield SetAside(self.index, number, line, str(reason), member=self._member)

    def _records(self) -> Iterator[Record]:
        def fits(columns: Sequence[str]) -> list[formats.RowFormat]:
            more = (*self._lacking, *self._dotted.possible_in(columns), COMPUTED_LABEL)
            return [each for each, _ in formats.fitting([*columns, *more], self._named)]

        records = read_records(
            self._path,
            self.name,
            self.source.format,
            self.source.encoding,
            is_header=lambda columns: any(self._named or not each.rank for each in fits(columns)),
            may_be_header=lambda columns: bool(fits(columns)),
            records=self.source.records,
            sheet=self.source.sheet,
        )
        for line, cells in records:
            yield Record(line, self._dotted.added_to(cells) if isinstance(cells, dict) else cells)

    def _reader_for(self, sample: list[Record], more: Iterable[Record] = ()) -> RowReader:
        records = (cells for _, cells in chain(sample, more) if isinstance(cells, dict))
        found = {key: None for cells in records for key in cells}
        if not found:
            raise BadInput(
                f"{self.name} has no readable row. Row 1: {sample[0].cells or 'it is empty'}. If "
                "the file is not what its name says, such as one JSON array, set data.format."
            )
        columns = list(found | dict.fromkeys(self._lacking))
        first = next(cells for _, cells in sample if isinstance(cells, dict) and cells)
        self.sample = outline(first)
        try:
            return RowReader(self.source, self.name, columns)
        except BadInput as error:
            if formats.fitting([*columns, COMPUTED_LABEL], self._named):
                raise
            values = [each for _, row in sample if isinstance(row, dict) for each in row.values()]
            is_turns = len(found) == 1 and isinstance(values[0], list)
            is_nested = all(isinstance(each, dict | list) for each in values) and not is_turns
            nested = (
                f"{self.name} has the columns {listing(found)}, which all hold lists or objects. "
                "If the rows are inside those, say where with data.records, such as '*[]'. Else "
                "name each role's column with data.columns, where a dotted path such as item.text "
                "goes into an object. `sft init` writes a recipe with either."
            )
            message = nested if is_nested and not self._named else str(error)
            if self._named and any(isinstance(each, dict | list) for each in values):
                message += f" Its first row is {self.sample}"
            if len(sample) == 1:  # One object, such as a file of statistics next to the data.
                message = advice(self.source.pins, self.name) or message
            raise BadInput(message) from None

    def _check_label(self, sample: list[Record]) -> None:
        """Refuse an expression that fails on several rows at the start, and works on none."""
        faults = []
        for number, (line, cells) in enumerate(sample, start=1):
            if isinstance(cells, Unusable):
                continue
            try:
                self._reader.read(self._reader.kept(cells))
                return
            except (NoLabel, NotALabel) as fault:
                faults.append(f"{place(self.name, number, line)}, {fault}. It is {outline(cells)}")
            except Unusable:
                continue
        if len(faults) > 1:
            raise BadInput(
                f"data.label, {excerpt(self.source.label)}, gives no label. At {faults[0]}"
            )

    def _as_row(self, example: Example, number: int, line: int) -> Row:
        body = body_of(example)
        return Row(
            source=self.index,
            row=number,
            line=line,
            id=example.identity(),
            group=group_of(example.group),
            label=NO_LABEL if example.label is None else example.label,
            body=body,
            question=question_hash(example.question()),
            member=self._member,
        )

    def _example(self, record: dict[str, Any]) -> Example:
        reader = self._reader
        row = reader.kept(record)
        try:
            example = reader.read(row, self._answer)
        except NotALabel as stray:
            column = reader.columns["label"]
            if isinstance(row.get(column), ClassIndex):
                has_choices = bool(row.get(reader.columns.get("choices", "")))
                labels.check_class_names(self.name, column, row[column], has_choices)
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


def no_rows(source: Source, samples: Mapping[str, str]) -> BadInput:
    """The error for a source that is empty. `samples` has each file's first record, if any."""
    passing, first = (
        " that pass data.where" * bool(source.where),
        next(filter(None, samples.values()), ""),
    )
    return BadInput(
        f"data.path: there are no rows{passing} in {file_listing(list(samples))}."
        + (first and f" The first row is {first}")
    )


def body_of(example: Example) -> str:
    if any(isinstance(field, list | dict) for field in example.fields.values()):
        example = example.but(fields=with_spellings(example.fields))
    try:
        return example.as_json()
    except ValueError:
        raise Unusable("the row holds a broken character, or bytes that are not text") from None


def group_of(text: str) -> int:
    return stable_hash(" ".join(text.split()))
