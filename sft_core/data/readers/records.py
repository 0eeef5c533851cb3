"""The input and output types of every file reader, and the limits on a row's size and depth."""

import codecs
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import TextIOWrapper
from typing import IO, Any, NamedTuple

from sft_core.base.errors import BadInput, Unusable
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
