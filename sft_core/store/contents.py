"""A listing of a folder, by which it can later be shown to be whole."""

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
    """List a finished folder, and see its files to the disk so that a power cut loses none."""
    contents = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.fsync(file.fileno())
        entry = Entry(size=path.stat().st_size, digest=file_digest(path), stamp=stamp(path))
        contents[path.relative_to(folder).as_posix()] = entry
    return contents


def is_intact(folder: Path, contents: Contents) -> bool:
    """Only a file that was touched is read again, so checking 15 GB of weights is instant."""
    try:
        return all(
            stamp(folder / name) == entry.stamp or file_digest(folder / name) == entry.digest
            for name, entry in contents.items()
        )
    except OSError:
        return False
