"""Content digests. XXH3 hashes as fast as a disk reads; it detects accidents, not attackers."""

import hashlib
import json
from functools import cache
from importlib.metadata import version
from pathlib import Path

import xxhash


def digest_of(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def stamp(path: Path) -> str:
    """Changes whenever the file is written: unlike mtime, ctime cannot be set back."""
    stat = path.stat()
    return f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


@cache
def source_version(sources: tuple[str, ...], libraries: tuple[str, ...]) -> str:
    """The version of a cheap step: the core's files that match these globs, and its libraries."""
    core = Path(__file__).parent.parent
    matches = [sorted(core.glob(pattern)) for pattern in sources]
    if not all(matches):
        raise FileNotFoundError(f"One of {sources} matches no file, so changes would go unnoticed")
    code = [file_digest(path) for paths in matches for path in paths]
    return digest_of([code, [version(library) for library in libraries]])
