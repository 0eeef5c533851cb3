"""The error message for a sidecar: a file in a data folder, such as statistics, with no rows."""

import glob
import os
import shlex
from collections.abc import Sequence
from pathlib import PurePosixPath

from sft_core.data.pinning import FilePin, Pin
from sft_core.data.tables import SPLITS


def advice(pins: Sequence[Pin], name: str) -> str | None:
    """Say how to leave out the file `name`, or return None if it is the only file."""
    others = [pin for pin in pins if isinstance(pin, FilePin) and pin.location != name]
    if not others:
        return None
    ways = [f"Rename it to _{PurePosixPath(name).name}, and it is skipped"]
    train, held_out = ([pin.location for pin in others if pin.side == side] for side in SPLITS)
    if (pattern := _glob_for(train, spare=held_out)) and (own := _glob_for(held_out)):
        split = shlex.quote(f"data.splits.validation={own}")
        ways.append(f"Or leave it out: --data {shlex.quote(pattern)} --set {split}")
    elif pattern and not held_out:
        ways.append(f"Or leave it out: --data {shlex.quote(pattern)}")
    return f"{name} is among the data files, but holds no rows. {'. '.join(ways)}"


def _glob_for(files: list[str], spare: Sequence[str] = ()) -> str | None:
    """A glob that matches all of `files`, and nothing else except perhaps some of `spare`."""
    if not files:
        return None
    folder = glob.escape(os.path.commonpath([str(PurePosixPath(file).parent) for file in files]))
    start = glob.escape(os.path.commonprefix(files))
    ending = "".join(PurePosixPath(files[0]).suffixes[-2:])
    only = glob.escape(files[0])
    for pattern in (f"{folder}/*{ending}", f"{folder}/**/*{ending}", only, f"{start}*{ending}"):
        matches = set(glob.glob(pattern, recursive=True))  # noqa: PTH207
        if set(files) <= matches <= {*files, *spare}:
            return pattern
    return None
