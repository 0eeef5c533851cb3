"""Reading problems: a question, and the answer to grade against. `validation.reasoning` has some,
and so has a source with `sample`."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sft_core.base.errors import Unusable, listing
from sft_core.data.filters import FILTERED, Filter
from sft_core.data.formats.cells import Cells, plain_name
from sft_core.data.ledger import Ledger
from sft_core.data.nesting import DottedColumns
from sft_core.data.pinning import Side, fetch
from sft_core.data.readers import read_records
from sft_core.data.source import Source, under
from sft_core.data.tables import SetAside
from sft_core.store import Figures

_DEFAULT_COLUMNS = {"question": ("question", "problem"), "answer": ("answer",)}


class ReadProblem(NamedTuple):
    place: SetAside
    """Where it is in the files, should it have to be set aside."""
    side: Side
    question: str
    answer: str
    cells: dict[str, Any]
    """All its columns, by their plain names."""


class ProblemReader:
    """Yields the usable problems of a source. The others go to `ledger`, which the caller opens."""

    def __init__(self, source: Source, output: Path) -> None:
        self._source, self._output = source, output
        names = (*source.columns.values(), *source.where, *source.group_by, *source.kept_columns)
        self._dotted = DottedColumns(names)
        self._filter = Filter({plain_name(name): each for name, each in source.where.items()})
        self.names: list[str] = []
        self._files: list[Figures] = []
        self.ledger = Ledger(output, self.names)

    @property
    def figures(self) -> Figures:
        return self.ledger.figures | {"files": self._files}

    def __iter__(self) -> Iterator[ReadProblem]:
        source = self._source
        for index, (name, path, side) in enumerate(fetch(source.pins, self._output)):
            self.names.append(name)
            self._files.append({"name": name, "rows": 0, "section": source.section})
            records = read_records(
                path,
                name,
                source.format,
                source.encoding,
                self._is_header,
                records=source.records,
                sheet=source.sheet,
            )
            for number, (line, record) in enumerate(records, start=1):
                place = SetAside(index, number, line, "")
                try:
                    yield ReadProblem(place, side, *self._problem(record))
                except Unusable as reason:
                    if str(reason) == FILTERED:
                        self.ledger.count("filtered", place)
                        continue
                    self.ledger.reject(place, str(reason))
                self._files[-1]["rows"] += 1

    def _problem(self, record: dict[str, Any] | Unusable) -> tuple[str, str, dict[str, Any]]:
        if isinstance(record, Unusable):
            raise record
        record = self._dotted.added_to(record)
        self._filter.check(row := {plain_name(name): value for name, value in record.items()})
        columns = self._columns(record)
        for role in _DEFAULT_COLUMNS:
            if role not in columns:
                key = under(self._source.section, f"data.columns.{role}")
                has = f"the columns are {listing(record)}"
                raise Unusable(f"there is no {role}: {has}, and {key} can name one")
        cells = Cells(row, columns)
        # GSM8K gives its working, then ####, then the answer.
        question, answer = cells.text("question"), cells.text("answer").rpartition("####")[2]
        if not answer.strip():
            raise Unusable("the answer is empty")
        try:
            (question + answer).encode()
        except UnicodeError:
            raise Unusable("the row holds a broken character, or bytes that are not text") from None
        return question, answer.strip(), row

    def _is_header(self, found: Collection[str]) -> bool:
        return len(self._columns([*found, *self._dotted.possible_in(found)])) == 2

    def _columns(self, found: Collection[str]) -> dict[str, str]:
        present, named = set(map(plain_name, found)), self._source.columns
        wanted = {
            role: (plain_name(named[role]),) if role in named else usual
            for role, usual in _DEFAULT_COLUMNS.items()
        }
        return {role: n for role, names in wanted.items() for n in names[::-1] if n in present}
