"""JSON values, one at a time, from a text of any length."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from sft_core.base.errors import BadInput
from sft_core.data.readers.records import MAX_ROW_TEXT, TOO_DEEP
from sft_core.data.values import JSON

_BLOCK = 1 << 20
_SPACE = re.compile(r"[\s\ufeff]*")
# An error this close to the buffer's end may only mean that a value is cut off, as in `-Infinit`.
_LONGEST_WORD = 12


class TooLarge(BadInput):
    """One JSON value is longer than `MAX_ROW_TEXT`."""


class JsonStream:
    def __init__(self, text: TextIO, name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._at = "", 0
        self._lines = self._columns = 0
        """How far into the file the buffer begins."""

    @property
    def line(self) -> int:
        return self._lines + self._buffer.count("\n", 0, self._at) + 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = JSON.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.pos + _LONGEST_WORD > len(self._buffer) or "Unterm" in error.msg
                place = error.pos - self._at
                if not (is_cut and self._read_more()):
                    raise self._malformed(error.msg, self._at + place) from None
            except (RecursionError, ValueError) as error:
                cause = TOO_DEEP if isinstance(error, RecursionError) else error
                raise BadInput(f"{self._name} cannot be read: {cause}.") from None
            else:
                length = end - self._at
                is_cut = isinstance(value, int | float) and end + _LONGEST_WORD > len(self._buffer)
                if not (is_cut and self._read_more()):
                    self._at += length
                    return value

    def items(self) -> Iterator[Any]:
        """The values of the array that comes next."""
        for _ in self._entries("]"):
            yield self.value()

    def keys(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller takes each one's value."""
        for _ in self._entries("}"):
            key = self.value()
            self._take(":")
            yield key

    def _entries(self, closing: str) -> Iterator[None]:
        self._take("[{")
        if self.peek() == closing:
            self._take(closing)
            return
        yield
        while self._take("," + closing) == ",":
            yield

    def _take(self, expected: str) -> str:
        if not (found := self.peek()) or found not in expected:
            raise self._malformed(f"Expecting {' or '.join(expected)}", self._at)
        self._at += 1
        return found

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held >= MAX_ROW_TEXT:
            raise TooLarge(
                f"{self._name}, line {self.line}: a row takes more than {MAX_ROW_TEXT:,} "
                "characters to write."
            )
        more = self._text.read(min(max(_BLOCK, 3 * held), MAX_ROW_TEXT - held))
        self._lines, self._columns = self._place(self._at)
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _place(self, at: int) -> tuple[int, int]:
        lines, last = self._buffer.count("\n", 0, at), self._buffer.rfind("\n", 0, at)
        return self._lines + lines, at - last - 1 if lines else self._columns + at

    def _malformed(self, problem: str, at: int) -> BadInput:
        line, column = self._place(at)
        where = f"{self._name}, line {line + 1}, column {column + 1}"
        return BadInput(f"{where}, is not JSON: {problem}.")
