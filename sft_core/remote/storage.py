"""A folder of a model's files at a path or URL, such as a prefix on S3, through fsspec."""

import os
import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple
from uuid import uuid4

import xxhash
from fsspec.callbacks import Callback
from fsspec.implementations.local import LocalFileSystem
from huggingface_hub import cached_assets_path

from sft_core.base.digests import digest_of
from sft_core.base.errors import Failure, key_known_as
from sft_core.base.frozen import Document
from sft_core.base.locations import is_url
from sft_core.host.watchdog import heartbeat, note_bytes
from sft_core.remote import policy, web

DRAFT = ".sft-draft"
"""The ending of a file that is being written, where a file does not appear whole by itself."""

# What the backends call the mark that changes when a file is written.
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "modify", "created")
_WEIGHTS = (".safetensors", ".bin")


class Listed(NamedTuple):
    size: int
    version: str


class Storage:
    """`key` is the setting or option that names the location, for messages."""

    def __init__(self, key: str, location: str) -> None:
        self.key, self.location = key, location.rstrip("/") or "/"
        self._system, root = self._call(web.file_system, self.location)
        self._root = root.rstrip("/")

    @property
    def path(self) -> Path | None:
        """If it is on this machine."""
        return Path(self._root or "/") if isinstance(self._system, LocalFileSystem) else None

    def inside(self, name: str) -> "Storage":
        return Storage(self.key, f"{self.location}/{name}")

    def listing(self, depth: int | None = None) -> dict[str, Listed]:
        """Its files by their relative names. There are none if it does not exist."""

        def find() -> dict[str, Any]:
            self._system.invalidate_cache()
            with suppress(FileNotFoundError):
                return self._system.find(self._root, maxdepth=depth, detail=True)
            return {}

        return {
            name.removeprefix(f"{self._root}/"): _listed(info)
            for name, info in self._call(find).items()
            if not name.endswith("/")  # Consoles make such an object for an empty folder.
        }

    def read(self, name: str) -> bytes | None:
        def content() -> bytes | None:
            with suppress(FileNotFoundError):
                return self._system.cat_file(self._at(name))
            return None

        return self._call(content)

    def digest(self, name: str) -> str:
        digest = xxhash.xxh3_128()
        with key_known_as(web.KEY, self.key):
            for block in web.blocks(self.inside(name).location):
                digest.update(block)
        return digest.hexdigest()

    def write(self, name: str, file: Path | bytes) -> None:
        """A reader sees the old file or the whole new one. Object stores see to that themselves."""
        system, place = self._system, self._at(name)
        draft = place if system.async_impl else place + DRAFT
        if not system.async_impl:
            self._call(system.makedirs, system._parent(place), True)
        if isinstance(file, bytes):
            self._call(system.pipe_file, draft, file)
        elif self.path:
            self._call(shutil.copyfile, file, draft)
        else:
            self._transfer(system.put_file, str(file), draft)
        if self.path:
            with Path(draft).open("rb") as written:
                os.fsync(written.fileno())
        if draft != place:
            self._call(system.mv, draft, place)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            self._call(self._system.rm_file, self._at(name))

    def download(self, name: str, to: Path) -> None:
        self._transfer(self._system.get_file, self._at(name), str(to))

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _call(self, call: Callable[..., Any], *arguments: Any) -> Any:
        if is_url(self.location):
            with key_known_as(web.KEY, self.key):
                return web.with_remote_errors(self.location, call, *arguments)
        try:
            return call(*arguments)
        except OSError as error:
            raise Failure(f"{self.key}: {self.location} cannot be used: {error}") from None

    def _transfer(self, copy: Callable[..., Any], source: str, target: str) -> None:
        """It may take any time, as long as it moves. One that stalls is abandoned."""
        progress, done = Callback(), Future[Any]()

        def run() -> None:
            try:
                done.set_result(copy(source, target, callback=progress))
            except Exception as error:
                done.set_exception(error)

        Thread(target=run, daemon=True).start()
        count, moved = 0, time.monotonic()
        while not wait([done], timeout=1).done:
            if progress.value > count:
                note_bytes(progress.value - count)
                heartbeat()
                count, moved = progress.value, time.monotonic()
            elif time.monotonic() - moved > policy.long_timeout():
                stalled = TimeoutError(f"nothing has moved for {policy.long_timeout():g} s")
                raise web.as_failure(self.location, stalled)
        self._call(done.result)


class _Snapshot(Document):
    files: dict[str, Listed]


def pin_folder(storage: Storage) -> tuple[str, list[str]]:
    """A revision that changes when a file of the model there is written, and those files' names."""
    found = storage.listing(depth=1)
    templates = storage.inside(folder := "additional_chat_templates").listing(depth=1)
    found |= {f"{folder}/{name}": each for name, each in templates.items()}
    if found:
        _Snapshot(files=found).save(_cache(storage) / f"{digest_of(found)}.json")
    return digest_of(found), list(found)


def fetch_folder(storage: Storage, revision: str, patterns: Iterable[str]) -> Path:
    """A local folder with those of the revision's files that match. Each is downloaded once, into
    Hugging Face's cache, where a host already has room for models."""
    cache = _cache(storage)
    if not (snapshot := _Snapshot.at(cache / f"{revision}.json")):  # The cache was emptied.
        revision, _ = pin_folder(storage)
        snapshot = _Snapshot.at(cache / f"{revision}.json") or _Snapshot(files={})
    for name, listed in snapshot.files.items():
        if name.endswith(".gguf") or not any(fnmatch(name, pattern) for pattern in patterns):
            continue
        blob, link = cache / digest_of([name, listed]), cache / revision / name
        if not blob.exists():
            _download(storage, name, listed, blob)
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(os.path.relpath(blob, link.parent))
    return cache / revision


def _download(storage: Storage, name: str, listed: Listed, blob: Path) -> None:
    draft = blob.with_name(uuid4().hex + DRAFT)
    try:
        storage.download(name, draft)
        if name.endswith(_WEIGHTS) and storage.listing(depth=1).get(name) != listed:
            raise Failure(f"{storage.location}/{name} was changed while it was in use. Run again.")
        draft.replace(blob)
    finally:
        draft.unlink(missing_ok=True)


def _cache(storage: Storage) -> Path:
    return cached_assets_path("sft", "models", digest_of(storage.location))


def _listed(info: dict[str, Any]) -> Listed:
    return Listed(info["size"], str(next((info[key] for key in _VERSIONS if info.get(key)), "")))
