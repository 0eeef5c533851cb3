"""`FileRows`: the one reader of a file, for training data, named sets, problems and predictions.

A parser (parsers/) gives the file's records. A `RowReader` makes each an `Example`, by the row
format (formats/) that fits the columns. That becomes a `Row`, or a `SetAside` that says why not.
"""

import glob
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from pathlib import PurePosixPath
from typing import Any, TypeVar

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
from sft_core.data.row_reader import (
    COMPUTED_LABEL,
    RowReader,
    Unanswered,
    fitting,
    has_prompt_variables,
    named_columns,
)
from sft_core.data.row_stats import place
from sft_core.data.source import Source
from sft_core.data.tables import NO_LABEL, SPLITS, Row, SetAside
from sft_core.data.values import ClassIndex

_Item = TypeVar("_Item")
_HeaderTest = Callable[[Sequence[str]], bool]

SAMPLE_ROWS = 200
"""A file's format is recognized from this many of its first rows."""
_KTO_COLUMNS = {"label", "kto_tag", "correct", "is_correct"}


class FileRows:
    """The rows of one file. They count from 1, and neither blank lines nor a header count."""

    def __init__(
        self,
        source: Source,
        pinned: PinnedFile,
        index: int,
        member: int = 0,
        shapes: Sequence[Unanswered] = (Unanswered(),),
    ) -> None:
        """`index` is the file's place among the files, and `member` its source's in the mix. Rows
        that a model is to answer are read in the first of `shapes` that fits their columns."""
        self.source, self.index, self._member, self._shapes = source, index, member, shapes
        self.name, self._path, self.side = pinned
        self.on_record: Callable[[int, dict[str, Any]], None] | None = None
        """A callback that gets each row's number and its record."""
        self.sample = ""
        """The first record, shortened for a message."""
        self.columns: dict[str, None] = {}
        """Those of the rows that have been read so far."""
        self._named = named_columns(source)
        self._dotted = DottedColumns(
            (*source.columns.values(), *source.where, *source.group_by, *source.kept_columns)
        )
        self._checked: set[str] = set()

    def __iter__(self) -> Iterator[Row | SetAside]:
        """The rows as examples, in the format that the columns of the first ones show."""
        records = self.records()
        if sample := list(islice(records, SAMPLE_ROWS)):
            self._recognize(sample)
            yield from self._each(chain(sample, records), self._row)

    def read_as(
        self, is_header: _HeaderTest, read: Callable[[int, int, dict[str, Any]], _Item]
    ) -> Iterator[_Item | SetAside]:
        """The rows in a format that the caller knows, such as problems. `read` gets each one's
        number, line and record, and raises `Unusable` to set it aside."""
        return self._each(self._parse(is_header, lambda _: False), read)

    def records(self) -> Iterator[Record]:
        """A pass over the file's records, each with its dotted columns."""
        return self._parse_as(self._shape)

    @property
    def unused_columns(self) -> list[str]:
        """The columns that no row read so far has made use of."""
        used = self._reader.used | self._dotted.roots if self.columns else set()
        used |= {plain_name(self.source.generator)} if self.source.generator else set()
        return [name for name in self.columns if plain_name(name) not in used]

    def _each(
        self, records: Iterable[Record], read: Callable[[int, int, dict[str, Any]], _Item]
    ) -> Iterator[_Item | SetAside]:
        for number, (line, cells) in enumerate(records, start=1):
            try:
                if isinstance(cells, Unusable):
                    raise cells
                self.columns.update(dict.fromkeys(cells))
                if self.on_record:
                    self.on_record(number, cells)
                yield read(number, line, cells)
            except Unusable as reason:
                where = (self.index, number, line)
                yield SetAside(*where, str(reason), member=self._member, cause=type(reason))

    def _parse(self, is_header: _HeaderTest, may_be_header: _HeaderTest) -> Iterator[Record]:
        def with_dotted(test: _HeaderTest) -> _HeaderTest:
            return lambda columns: test([*columns, *self._dotted.possible_in(columns)])

        records = read_records(
            self._path,
            self.name,
            self.source.format,
            self.source.encoding,
            is_header=with_dotted(is_header),
            may_be_header=with_dotted(may_be_header),
            records=self.source.records,
            sheet=self.source.sheet,
        )
        for line, cells in records:
            yield Record(line, self._dotted.added_to(cells) if isinstance(cells, dict) else cells)

    def _parse_as(self, shape: Unanswered) -> Iterator[Record]:
        def fits(found: Sequence[str]) -> list[formats.RowFormat]:
            columns = [*shape.completed(self.source, found), COMPUTED_LABEL]
            return [each for each, _ in fitting(self.source, columns)]

        is_sure = self._named or self.source.steps
        return self._parse(
            is_header=lambda found: any(is_sure or not each.rank for each in fits(found)),
            may_be_header=lambda found: bool(fits(found)),
        )

    @cached_property
    def _shape(self) -> Unanswered:
        """If none fits it is the first, in which reading then says what is missing."""
        preferred, *others = self._shapes
        return next(filter(self._has_shape, self._shapes), preferred) if others else preferred

    def _has_shape(self, shape: Unanswered) -> bool:
        found: list[str] = []
        # The shape decides which line is the header, and under a wrong one a table may not parse.
        with suppress(BadInput):
            found = _columns_of(islice(self._parse_as(shape), SAMPLE_ROWS))
        return (
            bool(found)
            and shape.fits(self.source, found)
            and has_prompt_variables(self.source, shape.completed(self.source, found))
        )

    def _recognize(self, sample: list[Record]) -> None:
        """Set up the reader for the format of these records, or say why there can be none."""
        try:
            try:
                self._reader = self._reader_for(sample)
            except UnknownColumn:  # In JSON, a key may first appear far down the file.
                self._reader = self._reader_for(sample, self.records())
            if self._reader.label:
                self._reader.label.learn_from(
                    cells for _, cells in self.records() if isinstance(cells, dict)
                )
                self._check_label(sample)
        except BadExpression as error:
            raise BadInput(f"{error} The first row of {self.name} is {self.sample}") from None
        self._reader.learn_first_errors(it for _, it in self.records() if isinstance(it, dict))
        if not (self._shape.answer or self.source.for_earlier_model):
            self._reader.check_prompt_lacks_label()

    def _reader_for(self, sample: list[Record], more: Iterable[Record] = ()) -> RowReader:
        found = _columns_of(chain(sample, more))
        if not found:
            raise BadInput(
                f"{self.name} has no readable row. Row 1: {sample[0].cells or 'it is empty'}. If "
                "the file is not what its name says, such as one JSON array, set data.format."
            )
        columns = self._shape.completed(self.source, found)
        first = next(cells for _, cells in sample if isinstance(cells, dict) and cells)
        self.sample = outline(first)
        try:
            return RowReader(self.source, self.name, columns)
        except BadInput as error:
            if fitting(self.source, [*columns, COMPUTED_LABEL]):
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
                message = _sidecar_advice(self.source.pins, self.name) or message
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

    def _row(self, number: int, line: int, record: dict[str, Any]) -> Row:
        example = self._example(record)
        body = body_of(example)
        row = Row(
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
        return row.with_keys_of(example) if self.source.steps else row

    def _example(self, record: dict[str, Any]) -> Example:
        reader = self._reader
        row = reader.kept(record)
        try:
            example = reader.read(row, self._shape.answer)
        except NotALabel as stray:
            column = reader.columns["label"]
            if isinstance(row.get(column), ClassIndex):
                has_choices = bool(row.get(reader.columns.get("choices", "")))
                labels.check_class_names(self.name, column, row[column], has_choices)
            if stray.number is not None and column not in self._checked:
                self._checked.add(column)
                labels.check_verdicts(self.name, column, self._kept_rows(), reader.read)
            raise
        if example.label is None and not self._shape.answer:
            for column in row.keys() & (_KTO_COLUMNS - reader.used - self._checked):
                if labels.marks_as_bad(row[column], example):
                    self._checked.add(column)
                    values = (each.get(column) for each in self._kept_rows())
                    labels.check_not_kto(self.name, column, values)
        return example

    def _kept_rows(self) -> Iterator[dict[str, Any]]:
        """A second pass over the whole file: the records that pass `data.where`."""
        for _, cells in self.records():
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
    """The example as a `Row` stores it."""
    if any(isinstance(field, list | dict) for field in example.fields.values()):
        example = example.but(fields=with_spellings(example.fields))
    try:
        return example.as_json()
    except ValueError:
        raise Unusable("the row holds a broken character, or bytes that are not text") from None


def group_of(text: str) -> int:
    """The hash of an example's group, as a `Row` stores it."""
    return stable_hash(" ".join(text.split()))


def _columns_of(records: Iterable[Record]) -> list[str]:
    return list({key: None for _, cells in records if isinstance(cells, dict) for key in cells})


def _sidecar_advice(pins: Sequence[Pin], name: str) -> str | None:
    """How to leave out a file that lies among the data and has no rows. None if it is alone."""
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
