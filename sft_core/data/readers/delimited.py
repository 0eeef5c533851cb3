"""CSV and TSV. Every cell stays the text that it is: `NA`, `None` and `007` included."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import TextIO

from sft_core.base.errors import BadInput, Unusable
from sft_core.data.readers.headers import HEADER_WITHIN_LINES, Header, is_empty, likeliest_header
from sft_core.data.readers.records import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    OpenFile,
    Record,
)

_SEPARATORS = ",;\t|"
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
            if len(lines) == HEADER_WITHIN_LINES or self.row_length > _HEADER_WITHIN_CHARACTERS:
                break
        return lines


def read_delimited(file: OpenFile) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with file.text() as text:
        lines = _Lines(text, file.name)
        top = lines.top()
        header = _find_header(top, file)
        rows = csv.reader(chain(top[header.line :], lines), delimiter=header.within, strict=True)
        while True:
            line, lines.row_length = header.line + rows.line_num + 1, 0
            try:
                cells = next(rows)
            except StopIteration:
                return
            except csv.Error as error:
                if header.line + rows.line_num > line or "limit" in str(error):
                    # Where the next row begins is no longer known.
                    raise BadInput(
                        f"{file.name}, line {line}: a quote is never closed, or a cell is larger "
                        f"than {MAX_ROW_CHARACTERS:,} characters ({error})."
                    ) from None
                yield Record(line, Unusable(f"the row's quotes do not pair up: {error}"))
                continue
            if not is_empty(cells):
                yield Record(line, header.record(cells))


def _find_header(top: list[str], file: OpenFile) -> Header:
    candidates = []
    for separator in _SEPARATORS:
        rows = csv.reader(top, delimiter=separator)
        with suppress(csv.Error):
            candidates += [
                Header(row, rows.line_num, separator) for row in rows if not is_empty(row)
            ]
    candidates.sort(key=lambda candidate: (candidate.line, -len(candidate.names)))
    return likeliest_header(candidates, file)
