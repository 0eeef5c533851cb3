"""CSV and TSV. Every cell stays the text that it is: `NA`, `None` and `007` included."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, TextIO

from sft_core.base.errors import BadInput, Unusable
from sft_core.data.readers.records import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    OpenFile,
    Record,
    within_limits,
)

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_HEADER_WITHIN_CHARACTERS = 1 << 20
# A row takes more characters in the file than in memory, since CSV doubles each quote.
_MAX_ROW_TEXT = 3 * MAX_ROW_CHARACTERS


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
            if len(lines) == _HEADER_WITHIN_LINES or self.row_length > _HEADER_WITHIN_CHARACTERS:
                break
        return lines


def read_delimited(file: OpenFile) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with file.text() as text:
        lines = _Lines(text, file.name)
        top = lines.top()
        separator, header, header_line = _find_header(top, file)
        rows = csv.reader(chain(top[header_line:], lines), delimiter=separator, strict=True)
        while True:
            line, lines.row_length = header_line + rows.line_num + 1, 0
            try:
                cells = next(rows)
            except StopIteration:
                return
            except csv.Error as error:
                if header_line + rows.line_num > line or "limit" in str(error):
                    # Where the next row begins is no longer known.
                    raise BadInput(
                        f"{file.name}, line {line}: a quote is never closed, or a cell is larger "
                        f"than {MAX_ROW_CHARACTERS:,} characters ({error})."
                    ) from None
                yield Record(line, Unusable(f"the row's quotes do not pair up: {error}"))
                continue
            if any(cell.strip() for cell in cells):
                yield Record(line, _named(cells, header))


def _find_header(top: list[str], file: OpenFile) -> tuple[str, list[str], int]:
    """The separator, the names and the line of the first row that names usable columns.

    Failing that, of the likeliest header, so that the error can list what was found.
    """
    candidates = []
    for separator in _SEPARATORS:
        rows = csv.reader(top, delimiter=separator)
        with suppress(csv.Error):
            filled = (row for row in rows if any(cell.strip() for cell in row))
            candidates += [(separator, row, rows.line_num) for row in filled]
    candidates.sort(key=lambda candidate: (candidate[2], -len(candidate[1])))
    usable = (candidate for candidate in candidates if file.is_header(candidate[1]))
    first = (each for each in candidates[:1] if file.may_be_header(each[1]))
    wide = (candidate for candidate in candidates if sum(map(bool, candidate[1])) > 1)
    separator, header, line = next(chain(usable, first, wide, candidates), (",", [], 0))
    if twice := {name for name in header if name.strip() and header.count(name) > 1}:
        raise BadInput(f"{file.name}, line {line}: two columns are called {min(twice)!r}.")
    return separator, header, line


def _named(cells: list[str], header: list[str]) -> dict[str, Any] | Unusable:
    if cells == header:
        return Unusable("the row repeats the header")
    named = [index for index, name in enumerate(header) if name.strip()]
    width = named[-1] + 1
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        return Unusable(f"the row does not fit the header: {len(cells)} cells for {width} columns")
    return within_limits({header[index]: cells[index] for index in named})
