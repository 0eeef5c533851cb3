"""The folder or URL to which `sft export` writes.

It must be new, empty, or hold only an earlier export that nobody has changed. `sft-files.json` says
what that export wrote, so this can be told on any machine.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from sft_core.base.errors import BadInput, file_listing
from sft_core.base.frozen import Document, Frozen
from sft_core.model.folder import ADAPTER_CONFIG, METADATA_FILE
from sft_core.release.export import Files, content_digest, size_of
from sft_core.remote.storage import DRAFT, Listed, Storage
from sft_core.store.exports import GGUF_FILE

RECEIPT = "sft-files.json"

# Without these, no loader takes the other files for a model.
_CONFIGS = ("config.json", ADAPTER_CONFIG, GGUF_FILE, METADATA_FILE)


class _Written(Frozen):
    name: str
    size: int
    digest: str
    version: str | None = None
    """As the storage listed it afterwards, which saves reading it again."""


class _Receipt(Document):
    files: tuple[_Written, ...] = ()


class OutFolder:
    def __init__(self, option: str, location: str) -> None:
        """Raises at once if it may not be written."""
        self._storage = Storage(option, location)
        if path := self._storage.path:  # A link stands for the folder that it leads to.
            self._storage = Storage(option, os.path.realpath(path))
        self._own_files()

    def write(self, files: Files) -> list[str]:
        """Returns where each file now is."""
        there = self._own_files()  # Hours may have passed.
        wanted = {
            name: _Written(name=name, size=size_of(file), digest=content_digest(file))
            for name, file in files.items()
        }
        if there != wanted:
            if (path := self._storage.path) and _may_be_replaced(path):
                self._swap(path, files, wanted)
            else:
                _write_in_place(self._storage, files, wanted, there)
        return [f"{self._storage.location}/{name}" for name in sorted(files)]

    def _swap(self, path: Path, files: Files, wanted: dict[str, _Written]) -> None:
        draft, old = (path.with_name(f".{path.name}{end}") for end in (DRAFT, ".sft-old"))
        try:
            for each in (draft, old):
                shutil.rmtree(each, ignore_errors=True)
            _write_in_place(Storage(self._storage.key, str(draft)), files, wanted, {})
            if path.exists():
                self._own_files()
                shutil.copymode(path, draft)
                path.rename(old)
            draft.rename(path)
            shutil.rmtree(old, ignore_errors=True)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _own_files(self) -> dict[str, _Written]:
        storage = self._storage
        if storage.path and storage.path.exists() and not storage.path.is_dir():
            raise BadInput(f"{storage.key}: {storage.location} is a file. Name a folder.")
        receipt, own = _Receipt(), dict[str, _Written | None]()
        with suppress(ValueError):
            receipt = _Receipt.parse(storage.read(RECEIPT) or b"", RECEIPT)
        for depth in (1, None):  # A home folder would take minutes to list in full.
            for name, listed in storage.listing(depth).items() if all(own.values()) else ():
                if name not in own and not (
                    name.endswith(DRAFT) or (receipt.files and name == RECEIPT)
                ):
                    own[name] = self._as_written(name, listed, receipt)
        if theirs := [name for name, each in own.items() if not each]:
            raise BadInput(
                f"{storage.key}: {storage.location} has files that sft did not write, or that have "
                f"been changed since ({file_listing(theirs)}). They are left as they are. Name a "
                "new or empty folder."
            )
        return {name: each.but(version=None) for name, each in own.items() if each}

    def _as_written(self, name: str, listed: Listed, receipt: _Receipt) -> _Written | None:
        alike = [each for each in receipt.files if (each.name, each.size) == (name, listed.size)]
        if untouched := [each for each in alike if each.version and each.version == listed.version]:
            return untouched[0]
        digest = self._storage.digest(name) if alike else None
        return next((each for each in alike if each.digest == digest), None)


def _may_be_replaced(folder: Path) -> bool:
    """A mount cannot be renamed, and a shell would be left in the old folder. Empty folders and
    links are in no listing of files, and would be lost."""
    unlisted = (
        it.is_symlink() or (it.is_dir() and not any(it.iterdir())) for it in folder.rglob("*")
    )
    return not (folder.is_mount() or Path.cwd().is_relative_to(folder) or any(unlisted))


def _write_in_place(
    storage: Storage, files: Files, wanted: dict[str, _Written], there: dict[str, _Written]
) -> None:
    """The receipt comes first, so that a retry knows what a killed attempt left. The configs go
    first and come last, so that what is there in between does not load."""

    def save(receipt: _Receipt) -> None:
        storage.write(RECEIPT, receipt.model_dump_json(indent=1).encode())

    save(_Receipt(files=(*there.values(), *wanted.values())))
    kept = {name for name in there if there[name] == wanted.get(name) and name not in _CONFIGS}
    storage.delete(sorted(there.keys() - kept, key=lambda name: name not in _CONFIGS))
    for name in sorted(files.keys() - kept, key=lambda name: (name in _CONFIGS, name)):
        storage.write(name, files[name])
    listed = storage.listing()
    save(_Receipt(files=tuple(it.but(version=listed[it.name].version) for it in wanted.values())))
