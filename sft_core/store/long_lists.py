"""Long lists that change little between runs, stored in chunks that those runs share."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from sft_core.base.digests import digest_of
from sft_core.base.frozen import Document

LONG = 100
"""A list with more entries than this is stored in chunks."""
_USUAL_CHUNK = 128


class Chunk(Document):
    entries: list[Any]


def store_list(folder: Path, entries: Sequence[Any]) -> tuple[str, ...]:
    """Store the chunks that `folder` lacks, and return the names of all the list's chunks."""
    # An entry's own hash decides whether a chunk ends with it, so a new entry changes one chunk.
    hashes = (int(digest_of(entry), 16) for entry in entries)
    ends = [end for end, number in enumerate(hashes, start=1) if number % _USUAL_CHUNK == 0]
    names = []
    for start, end in pairwise(sorted({0, *ends, len(entries)})):
        chunk = list(entries[start:end])
        names.append(name := digest_of(chunk))
        if not (folder / f"{name}.json").exists():
            Chunk(entries=chunk).save(folder / f"{name}.json")
    return tuple(names)


def load_list(folder: Path, names: Sequence[str]) -> list[Any]:
    return [entry for name in names for entry in Chunk.load(folder / f"{name}.json").entries]
