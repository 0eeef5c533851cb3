"""Long lists that change little from night to night, stored in chunks that the nights share."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sft_core.base.digests import digest_of
from sft_core.base.documents import Document

LONG = 100

_USUAL_CHUNK = 128


class Chunk(Document):
    entries: list[Any]


def store_list(folder: Path, entries: Sequence[Any]) -> tuple[str, ...]:
    """The names of its chunks."""
    names = []
    for chunk in _chunks(entries):
        names.append(name := digest_of(chunk))
        if not (folder / f"{name}.json").exists():
            Chunk(entries=chunk).save(folder / f"{name}.json")
    return tuple(names)


def load_list(folder: Path, names: Sequence[str]) -> list[Any]:
    return [entry for name in names for entry in Chunk.load(folder / f"{name}.json").entries]


def _chunks(entries: Sequence[Any]) -> Iterator[list[Any]]:
    """An entry's own hash says whether a chunk ends with it, so a new one moves no other cut."""
    chunk = []
    for entry in entries:
        chunk.append(entry)
        if int(digest_of(entry), 16) % _USUAL_CHUNK == 0:
            yield chunk
            chunk = []
    if chunk:
        yield chunk
