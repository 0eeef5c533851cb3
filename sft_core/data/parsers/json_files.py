"""JSON Lines and JSON. Parsed by `json` itself, since `datasets` retypes text as it reads.

A broken line of JSON Lines costs only its own row. After a fault in JSON that spans lines, nothing
shows where the next row begins, so the file is refused.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any, TextIO

from sft_core.base.errors import BadInput, Unusable, excerpt
from sft_core.data import jmes
from sft_core.data.parsers.records import (
    FENCE,
    MAX_ROW_TEXT,
    TOO_DEEP,
    TOO_LARGE,
    UNFINISHED,
    OpenFile,
    Record,
    Unfinished,
    parse_json,
    within_limits,
)
from sft_core.data.values import JSON
from sft_core.host.sandbox import FOR_A_ROW, Failed, OverLimit, SandboxLimits, sandboxed

_BLOCK = 1 << 20
_SPACE = re.compile(r"[\s\ufeff]*")
# An error this close to the buffer's end may only mean that a value is cut off, as in `-Infinit`.
_LONGEST_WORD = 12

MAX_DOCUMENT_CHARACTERS = 200_000_000

_LINES_TO_FIND_A_ROW = 100


class _TooLarge(BadInput):
    """One JSON value is longer than `MAX_ROW_TEXT`."""


class _EmptyList(Unusable):
    """The expression gives `[]`. For one line of many, that is no fault."""


def read_json(file: OpenFile) -> Iterator[Record]:
    return _read(file, is_named_lines=False)


def read_json_lines(file: OpenFile) -> Iterator[Record]:
    return _read(file, is_named_lines=True)


def _read(file: OpenFile, is_named_lines: bool) -> Iterator[Record]:
    with file.text() as text:
        by_line = _has_a_value_on_each_line(text, file, is_named_lines)
        text.seek(0)
        if file.records:
            yield from (_found_in_lines if by_line else _found_in_file)(text, file, file.records)
        else:
            yield from _lines(text) if by_line else _documents(text, file)


def _has_a_value_on_each_line(text: TextIO, file: OpenFile, is_named_lines: bool) -> bool:
    """The name says so, unless the first line shows otherwise. `Dataset.to_json` writes JSON Lines
    under the ending .json, and people write objects with an indent under .jsonl."""
    _, line = next(_line_texts(text), (0, ""))
    first = line.strip() if isinstance(line, str) else ""
    if is_named_lines:
        return first not in ("{", "[")
    # A line that is an array holds several rows, unless `data.records` is to find them in it.
    if (file.records or first.startswith("{")) and JsonStream(text, file.name).peek():
        with suppress(ValueError, RecursionError):
            JSON.raw_decode(first)
            return True
    return False


def _lines(text: TextIO) -> Iterator[Record]:
    for number, line in _line_texts(text):
        try:
            cells = line if isinstance(line, Unusable) else within_limits(_parsed(line))
        except Unusable as reason:
            cells = reason
        yield Record(number, cells)


def _line_texts(text: TextIO) -> Iterator[tuple[int, str | Unusable]]:
    for number in count(1):
        try:
            line = text.readline(MAX_ROW_TEXT)
        except UnicodeDecodeError as error:
            if error.reason != "unexpected end of data":  # The codec says it in no other way.
                raise
            yield number, Unfinished(UNFINISHED)
            return
        if not line:
            return
        if len(line) == MAX_ROW_TEXT:
            yield number, Unusable(TOO_LARGE)
            while line and not line.endswith("\n"):
                line = text.readline(MAX_ROW_TEXT)
        elif not (line.isspace() or line.startswith("// ") or FENCE.fullmatch(line)):
            yield number, line.removeprefix("\ufeff")  # `cat` leaves the BOM of each file.


def _parsed(line: str) -> Any:
    try:
        return parse_json(line)
    except ValueError as error:
        if not line.endswith("\n"):
            raise Unfinished(UNFINISHED) from None
        problem = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise Unusable(f"the line is not JSON: {problem}") from None


def _documents(text: TextIO, file: OpenFile) -> Iterator[Record]:
    stream = JsonStream(text, file.name)
    if stream.peek() == "{":
        try:
            document = stream.value()
        except _TooLarge:
            yield from _records(_wrapped(stream, file))
            return
        yield from _records([document] if stream.peek() else _rows_of(document, file))
    while following := stream.peek():
        yield from _records(stream.items() if following == "[" else [stream.value()])


def _records(rows: Any) -> Iterator[Record]:
    return (Record(0, within_limits(row)) for row in rows)


def _rows_of(document: dict[str, Any], file: OpenFile) -> list[Any]:
    """The rows of a table as pandas saves it, or of a wrapper such as `{"data": [...]}`."""
    values = list(document.values())
    if values and all(isinstance(value, dict) and value for value in values):
        if all(key.isdecimal() for value in values for key in value):
            index = dict.fromkeys(key for value in values for key in value)
            return [{name: column.get(key) for name, column in document.items()} for key in index]
        if file.is_header(list(values[0])):
            return values
    if file.is_header(list(document)):
        return [document]
    names, table = document.get("columns"), document.get("data")
    if (
        isinstance(names, list)
        and isinstance(table, list)
        and all(isinstance(row, list) and len(row) == len(names) for row in table)
    ):
        return [dict(zip(map(str, names), row, strict=True)) for row in table]
    lists = [each for each in values if each and isinstance(each, list)]
    tables = [each for each in lists if isinstance(each[0], dict)]
    return tables[0] if len(tables) == 1 else [document]


def _wrapped(stream: "JsonStream", file: OpenFile) -> Iterator[Any]:
    """The one list of objects in a wrapper that is too large to hold in memory."""
    lists = 0
    for _ in stream.keys():  # noqa: SIM118
        if stream.peek() != "[":
            stream.value()
            continue
        items = stream.items()
        if isinstance(first := next(items, None), dict) and (lists := lists + 1) == 1:
            yield first
            yield from items
        elif lists > 1:
            break
        for _ in items:
            pass
    if lists != 1:
        raise BadInput(
            f"{file.name} is one object of more than {MAX_ROW_TEXT:,} characters, and not a list "
            "of rows. Save it as JSON Lines; in pandas, with orient='records' and lines=True."
        )


def _found_in_lines(text: TextIO, file: OpenFile, expression: str) -> Iterator[Record]:
    faults: list[Record] = []
    first_fault, has_rows = None, False
    for number, line in _line_texts(text):
        try:
            if isinstance(line, Unusable):
                raise line
            _parsed(line)  # So that a broken line is told from an expression that fails.
            rows = _find_records(expression, line)
        except Unusable as reason:
            first_fault = first_fault or f"{file.name}, line {number}: {reason}"
            faults += [] if isinstance(reason, _EmptyList) else [Record(number, reason)]
            if not has_rows and len(faults) > _LINES_TO_FIND_A_ROW:
                break
        else:
            yield from faults
            yield from (Record(number, within_limits(row)) for row in rows)
            faults, has_rows = [], True
    if first_fault and not has_rows:
        raise BadInput(first_fault)
    yield from faults


def _found_in_file(text: TextIO, file: OpenFile, expression: str) -> Iterator[Record]:
    document = text.read(MAX_DOCUMENT_CHARACTERS + 1)
    if len(document) > MAX_DOCUMENT_CHARACTERS:
        raise BadInput(
            f"data.records needs all of {file.name} in memory, and it has over "
            f"{MAX_DOCUMENT_CHARACTERS:,} characters. Split it, or save it as JSON Lines."
        )
    try:
        return _records(_find_records(expression, document))
    except Unusable as reason:
        raise BadInput(f"{file.name}: {reason}") from None


def _find_records(expression: str, text: str) -> list[Any]:
    """The rows that `data.records` finds in one JSON document. Raises `Unusable` if none."""
    millions = len(text) // 1_000_000
    limits = SandboxLimits(FOR_A_ROW.seconds + millions, FOR_A_ROW.megabytes + 30 * millions)
    try:
        found, outline = sandboxed(limits, jmes.search, expression, text)
    except OverLimit:
        raise BadInput(f"data.records may take {limits} for this JSON, and needs more.") from None
    except Failed as error:
        reason = f"{excerpt(expression)}: {' '.join(str(error).split())[:200]}"
        raise Unusable(f"data.records fails: {reason}. The JSON begins {excerpt(text)}") from None
    rows = found if isinstance(found, list) else [found]
    if not any(isinstance(row, dict) for row in rows):
        gives = jmes.outline(found, depth=2) if found else "nothing"
        hint = " (add [] to flatten it)" if rows and isinstance(rows[0], list) else ""
        raise (_EmptyList if found == [] else Unusable)(
            f"data.records finds no rows: {excerpt(expression)} gives {gives}{hint} in {outline}"
        )
    return rows


class JsonStream:
    """JSON values, one at a time, from a text of any length."""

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
                # `json` tells an unterminated string only by its message.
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
            raise _TooLarge(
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
