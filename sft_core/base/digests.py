"""Digests of content, and the versions of code and libraries.

XXH3 hashes as fast as a disk reads; it detects accidents, not attackers.
"""

import hashlib
import json
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import xxhash

_version = cache(version)  # Every output records these, and each means parsing a long file.


def digest_of(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def stamp(path: Path) -> str:
    """A string that changes whenever the file is written. Unlike mtime, ctime cannot be faked."""
    stat = path.stat()
    return f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


@cache
def source_version(sources: tuple[str, ...], libraries: tuple[str, ...]) -> str:
    """A step's version, as a digest of its source files (globs in `sft_core`) and libraries."""
    core = Path(__file__).parent.parent
    matches = [sorted(core.glob(pattern)) for pattern in sources]
    if not all(matches):
        raise FileNotFoundError(f"One of {sources} matches no file, so changes would go unnoticed")
    code = [file_digest(path) for paths in matches for path in paths]
    return digest_of([code, [_version(library) for library in libraries]])


def installed_versions(*libraries: str) -> dict[str, str]:
    """The versions of those that are installed. A host may lack one that its run does not need,
    and sft itself may run from a checkout."""
    found = {}
    for library in libraries:
        with suppress(PackageNotFoundError):
            found[library] = _version(library)
    return found
