"""`Fingerprint`: makes sure that a loaded model stays the one that its tag names.

A base model's weights are links to the user's own files. A process that is started again reads them
anew, and one that is running may have them mapped into its memory.
"""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from sft_core.base.digests import file_digest, stamp
from sft_core.base.errors import Failure
from sft_core.model.spec import ModelSpec

_READ_BY_A_MODEL = (".safetensors", ".bin", ".json", ".jinja", ".py")


class _File(NamedTuple):
    path: Path
    inode: int
    digest: str


class Fingerprint:
    def __init__(self, tag: str, spec: ModelSpec) -> None:
        folders = dict.fromkeys(filter(None, (spec.weights, spec.adapter, spec.tokenizer)))
        paths = (path for folder in folders for path in sorted(folder.iterdir()))
        self._tag = tag
        self._files = [
            _File(path, path.stat().st_ino, _digest(path))
            for path in paths
            if path.suffix in _READ_BY_A_MODEL and path.is_file()
        ]

    def check(self, is_running: bool) -> None:
        """A running process keeps a file that was deleted, or replaced by another."""
        for file in self._files:
            try:
                is_replaced = file.path.stat().st_ino != file.inode
                is_same = (is_running and is_replaced) or _digest(file.path) == file.digest
            except OSError:
                is_same = is_running
            if not is_same:
                raise Failure(
                    f"{file.path.resolve()} has changed since {self._tag} was loaded, so its "
                    "scores would change too. Restore the file, or load the model again."
                )


def _digest(path: Path) -> str:
    """Only a file that has been touched is read again."""
    return _digest_at(path.resolve(), stamp(path))


@lru_cache(maxsize=4096)
def _digest_at(path: Path, _stamp: str) -> str:
    return file_digest(path)
