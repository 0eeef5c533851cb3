"""What the parsers share: their input and output, the limits on a row, and finding a header.

A *record* is one row of a file as its parser gives it: cells under the names of their columns.
"""

import codecs
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import TextIOWrapper
from itertools import chain
from typing import IO, Any, NamedTuple

from sft_core.base.errors import BadInput, Excused, Unusable
from sft_core.data.values import JSON

MAX_ROW_CHARACTERS = 4_000_000
MAX_DEPTH = 64
# A character can take six to write, as \u4e2d does. No reader holds more than this of one row.
MAX_ROW_TEXT = 6 * MAX_ROW_CHARACTERS

TOO_LARGE = f"the row is larger than {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} deep"
UNFINISHED = "the last line is still being written"

FENCE = re.compile(r"\ufeff?```\w*\s*")
"""A line that is left around rows that were copied from a chat or a README."""

HEADER_WITHIN_LINES = 50


@dataclass(frozen=True)
class OpenFile:
    name: str
    stream: IO[bytes]
    """Already decompressed."""
    encoding: str
    is_header: Callable[[Sequence[str]], bool]
    """Whether rows with these columns could be used."""
    may_be_header: Callable[[Sequence[str]], bool]
    """A weaker test that also accepts a name such as `text`, which could be a cell or a key."""
    records: str | None = None
    sheet: str | None = None

    @contextmanager
    def text(self) -> Iterator[TextIOWrapper]:
        is_utf8 = codecs.lookup(self.encoding).name == "utf-8"
        try:
            with TextIOWrapper(self.stream, "utf-8-sig" if is_utf8 else self.encoding) as text:
                yield text
        except UnicodeError as error:
            raise BadInput(
                f"{self.name} is not {self.encoding} text ({error}). Save it as UTF-8, or name "
                "its encoding: --set data.encoding=cp1252, or utf-16."
            ) from None


class Record(NamedTuple):
    line: int
    cells: dict[str, Any] | Unusable


class Unfinished(Excused):
    """A file's last line breaks off. Its writer may be at work, so that is no fault of the data."""


def parse_json(text: str) -> Any:
    try:
        return JSON.decode(text)
    except RecursionError:
        raise Unusable(TOO_DEEP) from None


def within_limits(cells: Any) -> dict[str, Any] | Unusable:
    if not isinstance(cells, dict):
        return Unusable("the row is not an object with named fields")
    level, size = list(cells.values()), 0
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for value in level:
            size += len(value) if isinstance(value, str) else 1
            if isinstance(value, dict | list):
                below.extend(value.values() if isinstance(value, dict) else value)
        if size > MAX_ROW_CHARACTERS:
            return Unusable(TOO_LARGE)
        if not below:
            return cells
        level = below
    return Unusable(TOO_DEEP)


class Header(NamedTuple):
    """The header of a table that a person made, who may have put a title above it."""

    names: list[str]
    line: int
    within: str
    """The separator under which that line has these names, or the sheet that it is on."""

    def record(self, cells: Sequence[Any]) -> dict[str, Any] | Unusable:
        if [str(cell).strip() for cell in cells] == [name.strip() for name in self.names]:
            return Unusable("the row repeats the header")
        named = [index for index, name in enumerate(self.names) if name.strip()]
        width = named[-1] + 1
        if len(cells) < width or not is_empty(cells[width:]):
            return Unusable(
                f"the row does not fit the header: {len(cells)} cells for {width} columns"
            )
        return within_limits({self.names[index]: cells[index] for index in named})


def is_empty(cells: Sequence[Any]) -> bool:
    return not any(str(cell).strip() for cell in cells)


def likeliest_header(candidates: Sequence[Header], file: OpenFile) -> Header:
    """The first row that names usable columns.

    Failing that, the first that looks like a header, so that the error can list what was found.
    """
    usable = (each for each in candidates if file.is_header(each.names))
    first = (each for each in candidates[:1] if file.may_be_header(each.names))
    wide = (each for each in candidates if sum(map(bool, each.names)) > 1)
    header = next(chain(usable, first, wide, candidates), Header([], 0, ","))
    if twice := {name for name in header.names if name.strip() and header.names.count(name) > 1}:
        raise BadInput(f"{file.name}, line {header.line}: two columns are called {min(twice)!r}.")
    return header
