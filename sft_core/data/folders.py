"""Lists the data files at a path, glob or URL, and infers each one's split from its name."""

import glob
import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

from fsspec.core import split_protocol
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from sft_core.base.errors import BadInput, file_listing
from sft_core.base.locations import home_folder, is_url
from sft_core.base.private_urls import concealed
from sft_core.data.parsers import format_of
from sft_core.remote import web

log = logging.getLogger(__name__)

SPLIT_WORDS = ("train", "validation", "valid", "val", "dev", "test")
_SPLIT_NAME = re.compile(rf"({'|'.join(SPLIT_WORDS)})(-\d+-of-\d+.*)?", re.IGNORECASE)
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS)}|eval)(?![a-z])")
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")
_SAVED_BY_DATASETS = {"state.json", "dataset_info.json", "dataset_dict.json"}


def files_by_split(location: str, any_ending: bool) -> dict[str, list[str]]:
    system, path = web.file_system(location)
    if (kind := _kind_of(system, path)) == "file":
        return {"train": [location]}
    if kind != "directory" and not glob.has_magic(path):
        raise FileNotFoundError
    files: dict[str, PurePosixPath] = {}
    workbooks: dict[str, PurePosixPath] = {}
    is_local = isinstance(system, LocalFileSystem)
    store = _store_in(path) if is_local else None
    for match in sorted([path] if kind == "directory" else _matches(system, path)):
        for file in sorted(_files(Path(match), store) if is_local else _under(system, match)):
            inside = PurePosixPath(file.removeprefix(match.rstrip("/")).lstrip("/"))
            if _is_data(inside, any_ending) if inside.name else _is_visible(file):
                name = concealed(system.unstrip_protocol(file)) if is_url(location) else file
                is_workbook = inside.name and not any_ending and format_of(inside.name) == "xlsx"
                (workbooks if is_workbook else files)[name] = inside
    # Beside other data, a workbook is usually what that was exported from, or notes on it.
    if files and workbooks:
        log.warning("Not read, since other data is there too: %s", file_listing(list(workbooks)))
    if not (splits := _splits_of(files or workbooks)):
        kinds = "JSON, CSV, Parquet, Arrow or Excel"
        raise BadInput(f"data.path: there is no {kinds} file at {location}.")

    # If there is a `train` split, shards of a split such as `train_extra` belong to it too.
    has_train = "train" in splits.values()
    by_split: dict[str, list[str]] = {}
    for file, split in splits.items():
        is_extra = has_train and _SHARD.fullmatch(Path(file).name) and "train" in split.split("_")
        by_split.setdefault("train" if is_extra else split, []).append(file)
    return by_split


def would_read(location: str, any_ending: bool, file: Path) -> bool:
    """Whether a source at `location` would have `file` among its files, if that were written."""
    last = location.rpartition("::")[2]  # What a chain such as `simplecache::file://…` reads.
    if split_protocol(last)[0] not in LocalFileSystem.protocol and not last.startswith("/"):
        return False
    (system, path), real = web.file_system(last), Path(os.path.realpath(file))
    places = [Path(path)]
    if glob.has_magic(path) and not places[0].exists():
        places = list(map(Path, _matches(system, path)))
        # The pattern may also match the new file, or one of the folders that it is in.
        folders = map(Path, _matches(system, str(Path(path).parent)))
        names = [each / real.name for each in folders if os.path.realpath(each) == str(real.parent)]
        names += [real, *real.parents]
        places += [each for each in names if re.match(glob_translate(path), str(each))]
    for reached in (os.path.realpath(each) for place in places for each in _walk(place)):
        if real.is_relative_to(reached):
            inside = PurePosixPath(real.relative_to(reached))
            if not inside.name or _is_data(inside, any_ending):
                return True
    return False


def _kind_of(system: Any, path: str) -> str | None:
    """`file`, `directory`, or None if missing. fsspec's `isfile` would hide errors as False."""
    if web.is_http(path):
        is_pattern = re.search(r"[*\[]", path.partition("?")[0])
        return "file" if not is_pattern or system.exists(path, strict=True) else None
    with suppress(FileNotFoundError, NotADirectoryError):
        return system.info(path)["type"]
    return None


def _matches(system: Any, pattern: str) -> list[str]:
    """As in a shell: `*` may stand for a link to a folder, and no wildcard for a hidden folder."""
    if isinstance(system, LocalFileSystem) and "**" not in pattern:
        found = glob.glob(pattern, include_hidden=True)  # noqa: PTH207
    else:  # By default, a page of links that does not load is taken for an empty one.
        found = system.glob(pattern, **({"on_error": "raise"} if web.is_http(pattern) else {}))
    return [each for each in found if each.count("/.") <= pattern.count("/.")]


def _store_in(path: str) -> Path | None:
    """SFT_HOME, if it lies in the folder that a path or pattern starts from. It holds no data."""
    top = Path(*takewhile(lambda part: not glob.has_magic(part), Path(path).parts))
    if (home := home_folder()) == Path(path).resolve():
        raise BadInput(f"data.path: {path} is SFT_HOME, which sft writes to. Move one of them.")
    return top / home.relative_to(top.resolve()) if top.resolve() in home.parents else None


def _under(system: Any, match: str) -> list[str]:
    is_link_to_file = web.is_http(match) and format_of(match)
    return [match] if is_link_to_file else system.find(match)


def _files(path: Path, store: Path | None) -> Iterator[str]:
    for each in _walk(path):
        if store and each.is_relative_to(store):
            continue
        if each.is_file():
            yield str(each)
        elif each.is_symlink() and not each.exists() and (not each.suffix or format_of(each.name)):
            raise BadInput(f"data.path: {each} is a link to {each.readlink()}, which is missing.")


def _walk(path: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """`path`, and all that is visible under it. Unlike fsspec, this follows links to folders."""
    yield path
    if path.is_dir() and (real := path.resolve()) not in ancestors:
        for child in filter(lambda each: _is_visible(each.name), path.iterdir()):
            yield from _walk(child, (*ancestors, real))


def _is_data(path: PurePosixPath, any_ending: bool) -> bool:
    # `datasets` leaves cache-*.arrow beside what it saved, with the same rows in them.
    is_byproduct = path.name in _SAVED_BY_DATASETS or path.match("cache-*.arrow")
    is_prose = path.stem.upper() in ("README", "LICENSE")
    readable = format_of(path.name) is not None or (any_ending and not is_prose)
    return readable and not is_byproduct and all(map(_is_visible, path.parts))


def _is_visible(path: str) -> bool:
    """False for a hidden file, a Spark marker such as `_SUCCESS`, or an Office lock file."""
    return not PurePosixPath(path).name.startswith((".", "_", "~$"))


def _splits_of(files: dict[str, PurePosixPath]) -> dict[str, str]:
    """Each file's split, from its path inside the folder. A word in a longer name, such as
    `unit_test_tasks`, names a split only if another file has `train` in its place."""
    splits = {name: _split_of(path) for name, path in files.items()}
    paths = {name: str(path).lower() for name, path in files.items()}
    training = {path for path in paths.values() if "train" in _SPLIT_WORD.findall(path)}
    for name, path in paths.items() if training else ():
        if splits[name] != "train" or path in training or not (word := _SPLIT_WORD.search(path)):
            continue
        if _SPLIT_WORD.sub("train", path) not in training:
            raise BadInput(
                f"data.path: {name} lies beside training files, and may be for testing. If it is, "
                "move it to a subfolder test/ or validation/. To train on it, move it to train/, "
                "or name the files in a list."
            )
        splits[name] = word[0]
    return splits


def _split_of(path: PurePosixPath) -> str:
    if path.suffix == ".arrow" and path.parent.name:
        return path.parent.name  # A saved DatasetDict has a folder for each split.
    for part in path.parts:
        if match := _SPLIT_NAME.fullmatch(part.partition(".")[0]):
            return match[1].lower()
    # `push_to_hub` writes data/SPLIT-00000-of-00001.parquet. Elsewhere, a shard's name may be any.
    shard = _SHARD.fullmatch(path.name)
    words = set(shard[1].lower().split("_")) if shard else set()
    if shard and (path.parent.name == "data" or words & set(SPLIT_WORDS)):
        return shard[1]
    return "train"
