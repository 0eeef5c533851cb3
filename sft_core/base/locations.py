"""Paths: telling one from a Hub id, a URL or built-in data, moving one, and writing to one."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from uuid import uuid4

from platformdirs import user_data_path

from sft_core.base.errors import BadInput

DEMO_PREFIX = "demo:"

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_ENDING = re.compile(
    r"\.(jsonl?|ndjson|[ct]sv|txt|parquet|arrow|xlsx?|gz|bz2|xz|zst|zip|jinja2?|j2)$", re.I
)


def is_url(location: str) -> bool:
    return "://" in location


def is_hub_id(location: str) -> bool:
    """Whether a location that went through `made_absolute` is on the Hub, and not a local path."""
    return bool(_HUB_ID.fullmatch(location))


def is_local(location: str) -> bool:
    return not (is_url(location) or is_hub_id(location))


def check_name(path: str) -> None:
    """Refuse a path that is not valid UTF-8, because records and reports could not store it."""
    if (shown := os.fsencode(path).decode(errors="backslashreplace")) != path:
        raise BadInput(f"The name of {shown} is not UTF-8. Rename it.")


def made_absolute(location: str, folder: Path) -> str:
    """Make a local path absolute, starting from `folder`. Leave anything else as it is."""
    if is_url(location) or location.startswith(DEMO_PREFIX):
        return location
    path = os.path.normpath(folder / Path(location).expanduser())
    check_name(path)
    on_hub = is_hub_id(location) and not _FILE_ENDING.search(location)
    return location if on_hub and not Path(path).exists() else path


def write_atomically(path: Path, text: str, mode: int = 0o666) -> None:
    """A reader sees the old file or the whole new one, even after a power cut."""
    draft = path.with_name(f".{uuid4().hex}")
    try:
        draft.touch(mode)
        with draft.open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def home_folder() -> Path:
    return Path(os.environ.get("SFT_HOME") or user_data_path("sft")).expanduser().resolve()


def moved(value: Any, old: Path, new: Path) -> Any:
    """The same JSON value, with each path inside the folder `old` changed to be inside `new`."""

    def move(text: str) -> str:
        is_inside = text.startswith("/") and Path(text).is_relative_to(old)
        return str(new / Path(text).relative_to(old)) if is_inside else text

    return map_strings(value, move)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """The same JSON value, with `change` applied to each string in it except the keys."""
    if isinstance(value, dict):
        return {key: map_strings(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_strings(each, change) for each in value)
    return change(value) if isinstance(value, str) else value
