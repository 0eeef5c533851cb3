"""The first rows of a source, even if they are nested in a JSON file."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import jmespath

from sft_core.base.errors import BadInput
from sft_core.config.settings import DataSettings
from sft_core.data import formats
from sft_core.data.folders import SPLIT_WORDS
from sft_core.data.nesting import flattened
from sft_core.data.pinning import fetch, pin_sources
from sft_core.data.readers import format_of, read_records
from sft_core.data.source import Source

_ROWS = 10_000
_DEEPEST = 4


class Sample(NamedTuple):
    settings: DataSettings
    """Where the rows are. It has `records` if that is needed to find them."""
    rows: list[dict[str, Any]]


def sample_of(settings: DataSettings) -> Sample:
    rows = _rows(settings)
    if not rows:
        raise BadInput(f"There are no readable rows in {settings.path[0]}.")
    may_wrap_rows = not formats.fitting(rows[0], {}) and (len(rows) == 1 or not _has_texts(rows))
    if may_wrap_rows and format_of(settings.path[0]) == "json":
        found = []
        for row in _rows(settings.but(records="{document: @}"))[:1]:
            start = "[]" if isinstance(row["document"], list) else ""
            found = [each for each in _nested(row["document"], start) if _has_texts(each[1])]
        if found:
            expression, rows = max(
                found, key=lambda each: ("train" in each[0].lower(), len(each[1]))
            )
            settings = settings.but(records=expression)
    return Sample(settings, rows[:_ROWS])


def _rows(settings: DataSettings) -> list[dict[str, Any]]:
    def is_header(columns: Sequence[str]) -> bool:
        return any(not each.rank for each, _ in formats.fitting(columns, {}))

    rows: list[dict[str, Any]] = []
    source = Source.of(settings, pin_sources(settings))
    with TemporaryDirectory() as scratch:
        for name, path, _ in fetch(source.pins, Path(scratch)):
            records = read_records(
                path, name, None, source.encoding, is_header,
                may_be_header=lambda columns: bool(formats.fitting(columns, {})),
                records=source.records, sheet=source.sheet,
            )  # fmt: skip
            rows += [cells for _, cells in islice(records, _ROWS) if isinstance(cells, dict)]
            if len(rows) >= _ROWS:
                break
    return rows


def _nested(
    document: Any, path: str, depth: int = _DEEPEST
) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Each JMESPath expression below `path` that gives a list of objects, with those objects."""
    found = jmespath.search(path, document) if path else document
    objects = [
        each for each in (found if isinstance(found, list) else [found]) if isinstance(each, dict)
    ]
    if not objects:
        return
    if isinstance(found, list):
        yield path, objects
    first, start = objects[0], f"{path}." if path else ""
    inner = {key: value for key, value in first.items() if isinstance(value, dict | list)}
    steps = [_step(key, value) for key, value in islice(inner.items(), 20)]
    if len(inner) == len(first) > 1 and set(map(str.lower, first)).isdisjoint(SPLIT_WORDS):  # Ids.
        steps.insert(0, "*[]")
    for step in steps if depth else ():
        yield from _nested(document, start + step, depth - 1)


def _step(key: str, value: Any) -> str:
    name = key if key.isascii() and key.isidentifier() else json.dumps(key)
    return name + "[]" * isinstance(value, list)


def _has_texts(rows: list[dict[str, Any]]) -> bool:
    """Whether these could be rows: they have a format, or two columns of which one is text."""
    cells = flattened(rows[0]).values()
    is_turn = "role" in rows[0] or "from" in rows[0]
    has_text = len(cells) > 1 and any(isinstance(cell, str) for cell in cells)
    return bool(formats.fitting(rows[0], {})) or (has_text and not is_turn)
