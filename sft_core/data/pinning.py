"""Pinning data: recording each file's exact version and its split, and fetching just that later."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Literal, NamedTuple

import xxhash
from huggingface_hub import HfApi, hf_hub_download

from sft_core.base.digests import file_digest
from sft_core.base.errors import BadInput
from sft_core.base.frozen import Frozen
from sft_core.base.locations import DEMO_PREFIX, check_name, is_hub_id, is_url
from sft_core.config.settings import DataSettings
from sft_core.config.settings.data import Splits
from sft_core.data import demo, folders
from sft_core.remote import hub, web

Side = Literal["train", "holdout"]


class FileChanged(BadInput):
    """A file no longer starts with the bytes that were pinned."""


class FilePin(Frozen):
    location: str
    size: int
    digest: str
    side: Side


class HubPin(Frozen):
    location: str
    commit: str
    config: str | None
    splits: Splits


Pin = FilePin | HubPin
PinnedFile = tuple[str, Path, Side]
"""A file's name, a local path that has its pinned bytes, and its side of the split."""


class DataFile(NamedTuple):
    name: str
    side: Side
    digest: str
    local_copy: Callable[[], AbstractContextManager[Path]]

    def at(self, path: Path) -> PinnedFile:
        return self.name, path, self.side


def pin_sources(settings: DataSettings) -> tuple[Pin, ...]:
    paths = {key: value for key, value in settings.splits if value and _is_path(value)}
    names = settings.splits.but(**dict.fromkeys(paths))
    pins: list[Pin] = []
    for location in () if "train" in paths else settings.path:
        if is_hub_id(location):
            commit = hub_commit(location, settings.revision)
            pin = HubPin(location=location, commit=commit, config=settings.config, splits=names)
            pins.append(pin)
        else:
            by_split = _files_by_split(location, settings.format is not None)
            pins += [_pin(file, side) for file, side in _choose_splits(location, by_split, names)]
    for key, location in paths.items():
        by_split = _files_by_split(location, settings.format is not None)
        files = [file for files in by_split.values() for file in files]
        pins = [pin for pin in pins if pin.location not in files]
        pins += [_pin(file, "train" if key == "train" else "holdout") for file in files]
    return tuple(pins)


def list_files(pins: Sequence[Pin], scratch: Path) -> Iterator[DataFile]:
    """A Hub dataset's shards are known by their content too, so they outlast a new commit."""
    for pin in pins:
        if isinstance(pin, FilePin):
            yield DataFile(pin.location, pin.side, pin.digest, partial(_pinned_copy, pin, scratch))
            continue
        by_split = hub_files_by_split(pin.location, pin.commit, pin.config)
        for file, side in _choose_splits(pin.location, by_split, pin.splits):
            path = _download(pin.location, pin.commit, file)
            name = f"{pin.location}/{file}"
            yield DataFile(name, side, file_digest(path), partial(_in_place, path))


def fetch(pins: Sequence[Pin], scratch: Path) -> Iterator[PinnedFile]:
    """Yield a local copy of each pinned file. It is valid until the next file is asked for."""
    for file in list_files(pins, scratch):
        with file.local_copy() as path:
            yield file.at(path)


def revision_of(pin: Pin) -> str:
    return pin.commit if isinstance(pin, HubPin) else pin.digest


def _choose_splits(
    location: str, by_split: dict[str, list[str]], names: Splits
) -> list[tuple[str, Side]]:
    has = f"{location} has the splits {', '.join(by_split)}."
    for key, name in names:
        if name and name not in by_split:
            raise BadInput(f"data.splits.{key} is {name!r}, but {has}")
    likely = [name for name in by_split if "train" in name.split("_")] or list(by_split)
    train = names.train or (likely[0] if len(likely) == 1 else "train")
    if train not in by_split:
        raise BadInput(f"{has} Say which to train on: --set data.splits.train={likely[0]}")
    if train == names.validation:
        raise BadInput(f"data.splits: {train!r} cannot be both trained on and held out.")
    usual = [name for name in ("validation", "valid", "val", "dev") if name != train]
    held_out = names.validation or next((name for name in usual if name in by_split), "")
    sides: dict[str, Side] = {train: "train", held_out: "holdout"}
    return [(file, side) for split, side in sides.items() for file in by_split.get(split, [])]


def _is_path(split: str) -> bool:
    return is_url(split) or split.startswith("/")


def _files_by_split(location: str, any_ending: bool) -> dict[str, list[str]]:
    if location.startswith(DEMO_PREFIX):
        return {"train": [f"{location}.jsonl"]}
    return web.with_remote_errors(location, folders.files_by_split, location, any_ending)


def _pin(location: str, side: Side) -> FilePin:
    check_name(location)
    digest, size = xxhash.xxh3_128(), 0
    for block in _blocks(location):
        digest.update(block)
        size += len(block)
    return FilePin(location=location, size=size, digest=digest.hexdigest(), side=side)


@contextmanager
def _in_place(path: Path) -> Iterator[Path]:
    yield path


@contextmanager
def _pinned_copy(pin: FilePin, scratch: Path) -> Iterator[Path]:
    """A temporary copy of the bytes that were pinned, without any that were appended since."""
    with NamedTemporaryFile(dir=scratch) as copy:
        digest = xxhash.xxh3_128()
        with closing(_blocks(pin.location)) as blocks:
            while (missing := pin.size - copy.tell()) and (block := next(blocks, b"")[:missing]):
                digest.update(block)
                copy.write(block)
        if digest.hexdigest() != pin.digest:
            raise FileChanged(f"{pin.location} was changed while this run was using it. Run again.")
        copy.flush()
        yield Path(copy.name)


def _blocks(location: str) -> Generator[bytes]:
    if location.startswith(DEMO_PREFIX):
        yield demo.as_json_lines(location.removesuffix(".jsonl"))
    else:
        yield from web.blocks(location)


def hub_commit(repo_id: str, revision: str | None) -> str:
    with hub.reading("data.path", repo_id):
        return str(HfApi().dataset_info(repo_id, revision=revision or "main").sha)


def hub_files_by_split(repo_id: str, commit: str, config: str | None) -> dict[str, list[str]]:
    """`datasets` says which files make a split, and our own parsers read them."""
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # It would ask the viewer for sizes we never use.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report the dataset's name.
    try:
        # After any error `datasets` falls back to any cached version, so it gets an empty cache.
        with TemporaryDirectory() as empty, hub.reading("data.path", repo_id):
            builder = datasets.load_dataset_builder(
                repo_id, config, revision=commit, cache_dir=empty
            )
    except ValueError as error:
        raise BadInput(f"data.config of {repo_id}: {error}") from None
    except (FileNotFoundError, RuntimeError) as error:
        raise BadInput(f"data.path: {repo_id} holds no data files: {error}") from None
    splits = builder.config.data_files.items()
    return {str(name): [url.partition(f"@{commit}/")[2] for url in urls] for name, urls in splits}


def _download(repo_id: str, commit: str, file: str) -> Path:
    with hub.reading("data.path", repo_id):
        return Path(hf_hub_download(repo_id, file, repo_type="dataset", revision=commit))
