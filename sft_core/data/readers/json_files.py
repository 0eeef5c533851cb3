"""JSON Lines and JSON. Parsed by `json` itself, since `datasets` retypes text as it reads."""

import json
from collections.abc import Iterator
from io import StringIO
from itertools import count
from typing import Any, TextIO

from sft_core.data.readers.records import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    UNFINISHED,
    OpenFile,
    Record,
    parse_json,
    within_limits,
)
from sft_core.errors import BadInput, Unusable

# A character can take six to write, as \u4e2d does.
_MAX_LINE = 6 * MAX_ROW_CHARACTERS


def read_json_lines(file: OpenFile) -> Iterator[Record]:
    with file.text() as text:
        yield from _lines(text)


def read_json(file: OpenFile) -> Iterator[Record]:
    with file.text() as text:
        content = text.read()
    try:
        rows = parse_json(content) if content.strip() else []
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and content.lstrip().startswith("{"):
            # `Dataset.to_json` writes JSON Lines under this ending.
            yield from _lines(StringIO(content))
            return
        raise BadInput(
            f"{file.name}, line {error.lineno}, column {error.colno}, is not JSON: {error.msg}."
        ) from None
    except (Unusable, ValueError) as error:
        raise BadInput(f"{file.name} cannot be read: {error}.") from None
    for row in _rows_of(rows, file):
        yield Record(0, within_limits(row))


def _rows_of(document: Any, file: OpenFile) -> list[Any]:
    """The document itself, or the one list of objects in a wrapper such as `{"data": [...]}`."""
    if isinstance(document, list):
        return document
    if isinstance(document, dict) and not file.is_header(list(document)):
        lists = [
            value
            for value in document.values()
            if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        if len(lists) == 1:
            return lists[0]
    return [document]


def _lines(text: TextIO) -> Iterator[Record]:
    for number in count(1):
        try:
            line = text.readline(_MAX_LINE)
        except UnicodeDecodeError as error:
            if error.reason != "unexpected end of data":
                raise
            yield Record(number, Unusable(UNFINISHED))
            return
        if not line:
            return
        if len(line) == _MAX_LINE:
            while line and not line.endswith("\n"):
                line = text.readline(_MAX_LINE)
            yield Record(number, Unusable(TOO_LARGE))
        elif not line.isspace():
            yield Record(number, _parse_line(line))


def _parse_line(line: str) -> dict[str, Any] | Unusable:
    try:
        # Files that were joined with `cat` have a BOM where each one began.
        return within_limits(parse_json(line.removeprefix("\ufeff")))
    except Unusable as reason:
        return reason
    except ValueError as error:
        if not line.endswith("\n"):
            return Unusable(UNFINISHED)
        problem = error.msg if isinstance(error, json.JSONDecodeError) else error
        return Unusable(f"the line is not JSON: {problem}")
