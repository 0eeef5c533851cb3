"""CSV and TSV. Every cell stays the text that it is: `NA`, `None` and `007` included."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, TextIO

from sft_core.base.errors import BadInput, Unusable
from sft_core.data.parsers.records import (
    FENCE,
    HEADER_WITHIN_LINES,
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    Header,
    OpenFile,
    Record,
    is_empty,
    likeliest_header,
)

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_CHARACTERS = 1 << 20
# A row takes more characters in the file than in memory, since CSV doubles each quote.
_MAX_ROW_TEXT = 3 * MAX_ROW_CHARACTERS
# No decoded text holds half a surrogate pair, so one can mark where a cell's own spaces begin.
_OWN_SPACES = "\udfff"


class _Lines:
    """Iterates over a file's lines, and raises if those of one row exceed the size limit."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text, self._name, self._count = text, name, 0
        self.row_length = 0

    def __iter__(self) -> Iterator[str]:
        while line := self._text.readline(_MAX_ROW_TEXT + 1):
            self._count += 1
            self.row_length += len(line)
            if self.row_length > _MAX_ROW_TEXT:
                raise BadInput(f"{self._name}, line {self._count}: {TOO_LARGE}.")
            yield line

    def top(self) -> list[str]:
        """The first lines of the file, in which the header is looked for."""
        lines = []
        for line in self:
            lines.append(line)
            if len(lines) == HEADER_WITHIN_LINES or self.row_length > _HEADER_WITHIN_CHARACTERS:
                break
        return lines


class _CsvDialect(NamedTuple):
    separator: str
    is_spaced: bool = False
    """A space follows each separator, as people type. Any further ones belong to the cell."""
    is_aligned: bool = False
    """The cells are padded, so that the columns line up or the separators stand apart."""

    def reader(self, lines: Iterable[str]) -> Any:
        if self.is_spaced and not self.is_aligned:
            further = re.compile(f'(^|(?<={re.escape(self.separator)} ))(?= +[^ "])')
            lines = (further.sub(_OWN_SPACES, line) for line in lines)
        skip = self.is_spaced
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=skip, strict=True)

    def cells(self, cells: list[str]) -> list[str]:
        if self.is_aligned:
            return [cell.strip(" ") for cell in cells]
        return [cell.replace(_OWN_SPACES, "") for cell in cells] if self.is_spaced else cells


def read_delimited(file: OpenFile) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with file.text() as text:
        lines = _Lines(text, file.name)
        top = lines.top()
        header = _find_header(top, file)
        dialect = _dialect_of(header, top)
        header = header._replace(names=dialect.cells(header.names))
        rows = dialect.reader(chain(top[header.line :], lines))
        while True:
            line, lines.row_length = header.line + rows.line_num + 1, 0
            try:
                cells = dialect.cells(next(rows))
            except StopIteration:
                return
            except csv.Error as error:
                # Where the next row begins may no longer be known. `csv` has one type of error.
                if header.line + rows.line_num > line or "limit" in str(error):
                    raise BadInput(
                        f"{file.name}, line {line}: a quote is never closed, or a cell is larger "
                        f"than {MAX_ROW_CHARACTERS:,} characters ({error})."
                    ) from None
                yield Record(line, Unusable(f"the row's quotes do not pair up: {error}"))
                continue
            if not (is_empty(cells) or (len(cells) == 1 and FENCE.fullmatch(cells[0]))):
                yield Record(line, header.record(cells))


def _find_header(top: list[str], file: OpenFile) -> Header:
    candidates = []
    for separator in _SEPARATORS:
        rows = csv.reader(top, delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):
            candidates += [
                Header(row, rows.line_num, separator) for row in rows if not is_empty(row)
            ]
    candidates.sort(key=lambda candidate: (candidate.line, -len(candidate.names)))
    return likeliest_header(candidates, file)


def _dialect_of(header: Header, top: list[str]) -> _CsvDialect:
    """Spaces are padding only if the header has them after every separator, and most rows do too.
    Otherwise they are text, as in the completion ` Yes`."""
    separator = header.within
    unquoted = re.sub(r'"[^"]*("|\Z)', '"', "".join(top[header.line - 1 :]))
    first, *rows = [line for line in unquoted.split("\n") if separator in line] or [""]
    unspaced = re.compile(f'[{separator}][^ "{separator}]')  # A quote needs no space before it.
    votes = [-1 if unspaced.search(line) else f"{separator} " in line for line in (first, *rows)]
    if votes[0] < 1 or sum(votes) < 1:
        return _CsvDialect(separator)
    return _CsvDialect(separator, True, f" {separator}" in first or f"{separator}  " in first)
