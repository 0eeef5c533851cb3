"""The cache of step outputs. Each is stored under a key, built once, and appears atomically."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NoReturn, Self

from sft_core.base.digests import digest_of, file_digest, installed_versions, stamp
from sft_core.base.errors import Failure
from sft_core.base.frozen import Document, Frozen
from sft_core.store.home import Home

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
FAILED_LOGS = "logs"
LIBRARIES = ("sft", "torch", "transformers", "tokenizers", "trl", "peft", "deepspeed", "pyarrow")
_MOST_EARLIER = 100

Figures = dict[str, Any]
"""What a piece of work reports, as the JSON in its manifest and in the run record."""


class Entry(Frozen):
    size: int
    digest: str
    stamp: str


Contents = dict[str, Entry]
"""A folder's files by their relative paths, to check later that the folder is intact."""


class Stats(Frozen, extra="ignore"):
    """The base of a work's figures as a type. A field that was not set stays out of the JSON."""

    @classmethod
    def of(cls, output: "Output") -> Self:
        return cls.model_validate(output.figures)

    def as_figures(self) -> Figures:
        return self.model_dump(mode="json", exclude_unset=True)


class Part(Frozen):
    """A file or folder that a step takes as input. Only its digest goes into the cache key."""

    path: Path
    digest: str


UNBUILT = Part(path=Path(), digest="")


class KeyParts(Frozen):
    step: str
    version: str
    settings: dict[str, Any]
    inputs: dict[str, str]

    @property
    def digest(self) -> str:
        return digest_of(self.model_dump())


class Manifest(Document):
    key: KeyParts
    libraries: dict[str, str]
    files: Contents
    figures: Figures


class Output(Frozen):
    """The result of a `Work`: a folder in the cache, and a manifest of its files and figures."""

    folder: Path
    manifest: Manifest
    cached: bool

    @property
    def figures(self) -> Figures:
        return self.manifest.figures

    def part(self, name: str, only: str = "*") -> Part:
        """A file or folder in the output. Its digest covers the files that match the glob."""
        return UNBUILT if self is NOTHING else part_of(self.folder, self.manifest.files, name, only)

    @classmethod
    def at(cls, folder: Path) -> Self | None:
        """The output stored in `folder`, or None if it is missing or damaged."""
        if not (manifest := Manifest.at(folder / MANIFEST)):
            return None
        intact = is_intact(folder, manifest.files)
        return cls(folder=folder, manifest=manifest, cached=True) if intact else None


_NO_KEY = KeyParts(step="", version="", settings={}, inputs={})
_EMPTY_MANIFEST = Manifest(key=_NO_KEY, libraries={}, files={}, figures={})
NOTHING = Output(folder=Path(), manifest=_EMPTY_MANIFEST, cached=False)
"""Stands for the output of work that has not been done. Each part of it is `UNBUILT`."""


@dataclass(frozen=True)
class Work:
    """A cacheable call of `function(settings, output_folder, **inputs, **how)`. Run it with `do`.

    The cache key is a hash of `step` (the kind of work, such as `score`), `version`, `settings` and
    the inputs' digests. `how` has the arguments that do not change the result, and is not in it.
    The function may keep checkpoints in the output folder's parent, which survives a failure.
    """

    step: str
    version: str
    function: Callable[..., Stats | Figures]
    settings: Frozen
    inputs: Mapping[str, Part] = field(default_factory=dict)
    how: Mapping[str, Any] = field(default_factory=dict)
    before_waiting: Callable[[], object] | None = None
    """Called before waiting for another run that is doing the same work, to free what it needs."""
    builds_on: Callable[[KeyParts, KeyParts], bool] | None = None
    """Given an earlier output's key and this work's, whether parts of that output can be reused.
    The function then gets the folders of those outputs as `earlier`, newest first."""
    bank: str | None = None
    """The key of a bank of samples that the function fills. `sft gc` keeps it with the output."""
    is_inference: bool = False
    """Whether it has a model score or write something, as against preparing rows or files."""
    when_missing: str | None = None
    """Why `sft plan` says it will run. By default, the plan says how its key has changed."""

    @classmethod
    def stored(cls, key: KeyParts) -> Self:
        """The work that has this key, for finding its output. Its inputs are not at hand."""
        inputs = {name: UNBUILT.but(digest=digest) for name, digest in key.inputs.items()}
        return cls(key.step, key.version, _gone, _StoredSettings(**key.settings), inputs)

    @property
    def key_parts(self) -> KeyParts:
        return KeyParts(
            step=self.step,
            version=self.version,
            # A setting that is added later leaves old outputs valid for as long as it is unset.
            settings=self.settings.model_dump(mode="json", exclude_none=True),
            inputs={name: part.digest for name, part in self.inputs.items()},
        )

    @property
    def key(self) -> str:
        return self.key_parts.digest

    def find(self, home: Home) -> Output | None:
        return Output.at(home.output(self.step, self.key))

    def do(self, home: Home, reusing: Home | None = None) -> Output:
        """The stored output, built first if it is missing or damaged. `reusing` has the outputs
        that it builds on, if `home` is only a scratch folder."""
        if found := self.find(home):
            return found
        with home.lock_if_free(self.key) as is_ours:
            if is_ours:
                return self.find(home) or self._build(home, reusing or home)
        if self.before_waiting:
            self.before_waiting()
        with home.lock(self.key, f"another run to finish the same {self.step} step"):
            return self.find(home) or self._build(home, reusing or home)

    def _build(self, home: Home, reusing: Home) -> Output:
        folder, scratch = home.output(self.step, self.key), home.work(self.key) / "output"
        if folder.exists():
            log.warning("The stored output of %s is damaged, and is built again", self.step)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        libraries = installed_versions(*LIBRARIES)
        try:
            paths = {name: part.path for name, part in self.inputs.items()}
            with ExitStack() as held:
                more = {"earlier": list(self._earlier(reusing, held))} if self.builds_on else {}
                stats = self.function(self.settings, scratch, **paths, **self.how, **more)
            figures = stats.as_figures() if isinstance(stats, Stats) else stats
            key, files = self.key_parts, list_contents(scratch)
            manifest = Manifest(key=key, libraries=libraries, files=files, figures=figures)
            manifest.save(scratch / MANIFEST)
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            if not any(scratch.parent.iterdir()):
                scratch.parent.rmdir()
            raise
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch.rename(folder)
        _clear_work_folder(scratch.parent)
        return Output(folder=folder, manifest=Manifest.load(folder / MANIFEST), cached=False)

    def _earlier(self, home: Home, held: ExitStack) -> Iterator[Path]:
        """The intact outputs to build on. Their locks keep `sft gc` from deleting them."""
        assert self.builds_on
        now, builds_on = self.key_parts, self.builds_on
        usable = [
            folder
            for folder, key in reversed(stored_keys(home, self.step))
            if key.version == now.version and builds_on(key, now)
        ]
        for folder in usable[:_MOST_EARLIER]:
            is_held = held.enter_context(home.lock_if_free(folder.name, shared=True))
            if is_held and Output.at(folder):
                yield folder


class _StoredSettings(Frozen, extra="allow"):
    pass


def _gone(*_: object, **__: object) -> NoReturn:
    raise Failure("An output was deleted while the run was using it. Retry.")


Do = Callable[[Work], Output]
"""A function that gets a `Work`'s output. A run builds and records it; a plan only looks it up."""


def same_but_for_rows(earlier: KeyParts, now: KeyParts) -> bool:
    """For `Work.builds_on`, where each row's result depends on no other row."""
    return earlier.but(inputs=earlier.inputs | {"rows": now.inputs["rows"]}) == now


def stored_keys(home: Home, step: str) -> list[tuple[Path, KeyParts]]:
    """The folder and the key of each output of that step, oldest first. No file is checked."""
    found = []
    for file in home.output(step, "").glob(f"*/{MANIFEST}"):
        with suppress(Failure, OSError):  # It is from a newer sft, or was just deleted.
            if manifest := Manifest.at(file):
                found.append((file.stat().st_mtime_ns, file.parent, manifest.key))
    return [(folder, key) for _, folder, key in sorted(found)]


def part_of(folder: Path, contents: Contents, name: str, only: str = "*") -> Part:
    """One file or subfolder, whose digest ignores whatever else the folder holds."""
    digests = {
        str(Path(file).relative_to(name)): entry.digest
        for file, entry in contents.items()
        if Path(file).is_relative_to(name) and fnmatch(file, only)
    }
    return Part(path=folder / name, digest=digest_of(digests))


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


def _clear_work_folder(work: Path) -> None:
    """Delete all but the logs of failed attempts, which error messages have pointed to."""
    if not (work / FAILED_LOGS).exists():
        shutil.rmtree(work, ignore_errors=True)
        return
    for path in set(work.iterdir()) - {work / FAILED_LOGS}:
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
