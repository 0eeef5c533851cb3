"""A listing of a folder's files and their digests, to check later that the folder is intact."""

import os
from pathlib import Path

from sft_core.base.digests import file_digest, stamp
from sft_core.base.frozen import Frozen


class Entry(Frozen):
    size: int
    digest: str
    stamp: str


Contents = dict[str, Entry]


def list_contents(folder: Path) -> Contents:
    """List a finished folder, and fsync its files so that a power cut loses none."""
    contents = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.fsync(file.fileno())
        entry = Entry(size=path.stat().st_size, digest=file_digest(path), stamp=stamp(path))
        contents[path.relative_to(folder).as_posix()] = entry
    return contents


def is_intact(folder: Path, contents: Contents) -> bool:
    """Whether the files match. Only touched ones are hashed, so 15 GB of weights take no time."""
    try:
        return all(
            stamp(folder / name) == entry.stamp or file_digest(folder / name) == entry.digest
            for name, entry in contents.items()
        )
    except OSError:
        return False
