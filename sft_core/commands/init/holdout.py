"""The share of a first recipe's data to hold out, so that the gate can promote a model."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pandas as pd

from sft_core.base.errors import BadInput
from sft_core.commands.init.roles import Reading
from sft_core.config.settings import GateSettings
from sft_core.data.pinning import fetch, list_files, pin_sources
from sft_core.data.reading import FileRows, group_of
from sft_core.data.source import Source
from sft_core.data.split import is_held_out
from sft_core.data.tables import Row

NEEDED = GateSettings().min_groups
SHARES = tuple(percent / 100 for percent in range(10, 55, 5))
# A few held-out rows may yet turn out to be too long, or to be repeats.
_WANTED = NEEDED + 5
_PLENTY = 2000


class Holdout(NamedTuple):
    share: float
    held_out: int
    """How many groups that gives."""
    groups: int | None
    """How many there are. None if there are plenty, and not all were counted."""
    is_given: bool = False
    """Whether the data has a validation split, so that the share has no bearing."""


def holdout_for(readings: Iterable[Reading]) -> Holdout:
    """The smallest share that is enough. In a mix, the gate judges on the rows with a label."""
    readings = list(readings)
    judged = [each for each in readings if each.kind != "plain"] or readings
    found: dict[str, set[int]] = {"train": set(), "holdout": set(), "by_hash": set()}
    for side, group in (pair for each in judged for pair in _groups(each)):
        found[side].add(group)
        if len(found["by_hash"]) == _PLENTY:
            return Holdout(SHARES[0], round(_PLENTY * SHARES[0]), None)
    groups = pd.Series(list(found["by_hash"] - found["holdout"]), dtype="uint64")
    held = {
        share: len(found["holdout"]) + int(is_held_out(groups, share).sum()) for share in SHARES
    }
    # If none is enough, the run should at least have some groups to report on.
    enough = (it for least in (_WANTED, NEEDED, 2, 0) for it in SHARES if held[it] >= least)
    share = next(enough)
    return Holdout(share, held[share], len(set().union(*found.values())), is_given=groups.empty)


def _groups(reading: Reading) -> Iterator[tuple[str, int]]:
    """Each row's group, after the side that its file is on, or `by_hash` if it may be on either."""
    settings = reading.sample.settings
    lacks_label = reading.possible_labels is not None and reading.kind != "plain"
    settings = settings.but(columns=reading.columns, label="true" if lacks_label else None)
    source, is_read = Source.of(settings, pin_sources(settings)), False
    with TemporaryDirectory() as scratch, suppress(BadInput):  # `sft preview` will say why.
        sides = {file.side for file in list_files(source.pins, Path(scratch))}
        for index, file in enumerate(fetch(source.pins, Path(scratch))):
            for row in FileRows(source, file, index):
                if isinstance(row, Row):
                    is_read = True
                    yield file[2] if "holdout" in sides else "by_hash", row.group
    if not is_read:  # Its columns are not known yet, so each row is taken for a group.
        yield from (("by_hash", group_of(str(row))) for row in reading.sample.rows)
