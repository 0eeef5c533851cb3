"""`sft gc`: delete what no champion, recent run or unfinished run needs."""

import logging
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Literal
from uuid import uuid4

from sft_core.base.digests import digest_of
from sft_core.base.errors import Failure
from sft_core.base.frozen import Frozen
from sft_core.config.layers import changed_keys
from sft_core.config.settings import KeepSettings
from sft_core.store.champions import (
    Champions,
    champion_folder,
    champion_lock,
    model_lock,
    read_champions,
    tracks_with_champions,
)
from sft_core.store.home import GC_LOCK, Home
from sft_core.store.outputs import Do, Work
from sft_core.store.runs import RunKeys, RunRecord, all_runs
from sft_core.store.sweeps import trials_to_keep

log = logging.getLogger(__name__)

# An output that no run has used was made by `sft preview` or `sft eval`, which may soon run again.
_UNCLAIMED_SECONDS = 24 * 3600

Kind = Literal["output", "checkpoints", "samples", "champion", "report"]
_PLACES: dict[Kind, str] = {
    "output": "outputs/*/*",
    "checkpoints": "work/*",
    "samples": "samples/*",
}
# SFT_HOME may be a folder that the user has too, with an outputs/ or a work/ of their own. So what
# no run lists is deleted only if it has a name that sft gives: a key, an id, or a worker's folder.
_OWN_NAME = re.compile(
    r"[0-9a-f]{32}|(reproduce-)?[0-9a-f-]{36}|device-.+-\d+|(rehearsal|sft-scratch)-\w{8}"
)


class Garbage(Frozen):
    kind: Kind
    path: Path
    bytes: int


def collect_garbage(home: Home, dry_run: bool = False, wait: bool = True) -> list[Garbage]:
    if not wait:
        with home.lock_if_free(GC_LOCK) as free:
            if not free:
                return []
    trash, found = home.root / "trash", []
    with home.lock(GC_LOCK, "another command to finish with the store"):
        for kind, path, lock in _unneeded(home):
            with home.lock_if_free(lock) as free:
                if free and not home.is_used(path):
                    size = sum(each.lstat().st_size for each in (path, *path.rglob("*")))
                    found.append(Garbage(kind=kind, path=path, bytes=size))
                    if not dry_run:
                        _discard(path, trash)
    if not dry_run:
        for path in filter(_is_own, trash.glob("*")):
            _delete(path)
        with suppress(OSError):
            trash.rmdir()
    return found


@contextmanager
def without_gc() -> Iterator[tuple[Home, Do]]:
    """For a command that is no run: no record lists what it uses, so `sft gc` is held off."""
    home = Home.default()
    with home.lock(GC_LOCK, shared=True):
        yield home, partial(Work.do, home=home)


def _unneeded(home: Home) -> Iterator[tuple[Kind, Path, str]]:
    """Yield each deletable path, with its kind and the lock that a process using it would hold."""
    records, by_track = all_runs(home), defaultdict(list)
    for record in records:
        by_track[record.track].append(record)
    used = {record.id: frozenset(RunKeys.of(home, record.id).used) for record in records}

    active = (run for run in records if run.state == "running" or run.resumable_by)
    named = _named_by_recipes(home, records)
    in_use = frozenset(key for run in active for key in used[run.id]) | named

    kept = set(trials_to_keep(home))
    banks: set[str] = set()
    for track, runs in by_track.items():
        newest = next((run.settings for run in runs if run.settings), {})
        keep = KeepSettings.model_validate(newest.get("keep", {}), extra="ignore")
        kept |= set(_recent(runs, used, keep))
        banks.update(key for run in _last_to_sample(runs) for key in used[run])
        try:
            champions = read_champions(home, track)
        except Failure as failure:
            log.warning("%s Nothing of %s is deleted.", failure, track)
            kept |= {run.id for run in runs}
            continue
        # The champion's run keeps its outputs, so that a run on unchanged data has nothing to do.
        kept |= {champions.current.run} if champions.current else set()
        yield from _old_champions(home, track, champions, keep, in_use)

    claimed = frozenset().union(*used.values())
    needed_keys = named.union(*(keys for run, keys in used.items() if run in kept))
    for kind, pattern in _PLACES.items():
        needed = needed_keys | banks if kind == "samples" else needed_keys
        for path in sorted(home.root.glob(pattern)):
            # Samples that no run lists may be those of a run whose record was deleted.
            is_known = path.name in claimed or (kind != "samples" and _is_left_over(path))
            if is_known and path.name not in needed:
                yield kind, path, path.name
    for report in sorted(home.runs.glob("*/*.html")):
        if (run := report.parent.name) not in kept and (run in used or _is_own(report.parent)):
            yield "report", report, "reports"


def _old_champions(
    home: Home, track: str, champions: Champions, keep: KeepSettings, in_use: frozenset[str]
) -> Iterator[tuple[Kind, Path, str]]:
    """Yield old champions' folders under the track's lock, unless its list has changed since."""
    with home.lock_if_free(champion_lock(track)) as free, suppress(Failure):
        if free and read_champions(home, track) == champions:
            deletable = champions.deletable(keep.champions) - in_use
            for folder in sorted(home.champions(track).glob("*/")):
                if folder.name in deletable:
                    yield "champion", folder, model_lock(folder.name)


def _recent(
    runs: Sequence[RunRecord], used: dict[str, frozenset[str]], keep: KeepSettings
) -> Iterator[str]:
    """Yield the ids of the runs to keep. Those that reached training are counted separately, so
    that a week of failures on a broken file does not push out the last model. A run that repeats
    another, in whole or in part, does not count towards `keep.runs`."""
    oldest = datetime.now(UTC) - timedelta(days=keep.days) if keep.days else None
    counted: dict[bool, list[set[str]]] = {False: [], True: []}
    for run in runs:
        reached_training = any(s.name == "train" and s.status != "skipped" for s in run.steps)
        peers = counted[reached_training or run.interrupted is not None]
        if run.state == "running" or run.resumable_by:
            yield run.id
        elif oldest and run.started < oldest:
            continue
        elif repeated := [peer for peer in peers if used[run.id] <= peer or peer <= used[run.id]]:
            repeated[0] |= used[run.id]
            yield run.id
        elif keep.runs is None or len(peers) < keep.runs:
            peers.append(set(used[run.id]))
            yield run.id


def _last_to_sample(runs: Sequence[RunRecord]) -> Iterator[str]:
    """The runs whose samples stay whatever `keep` says: for each `sample` that the track has had,
    the last to sample and grade, and any that have tried since. Only a replaced generator's samples
    go, and a replaced grader's grades."""
    done: set[str] = set()
    for run in (run for run in runs if run.samples):
        if (asked := digest_of(run.generating)) not in done:
            yield run.id
        if any(step.name == "grade" and step.status in ("ran", "cached") for step in run.steps):
            done.add(asked)


def _named_by_recipes(home: Home, records: Sequence[RunRecord]) -> set[str]:
    """The folders on every path in a track's last settings, or in those of a model that it keeps.
    One run's model may be another recipe's base, and its rows another's data."""
    settings = list({run.line: run.settings for run in reversed(records) if run.settings}.values())
    for track in tracks_with_champions(home):
        with suppress(Failure):
            history = read_champions(home, track).history
            kept = (each for each in history if champion_folder(home, track, each.id).exists())
            settings += [each.stored_recipe.root for each in kept]
    values = (value for each in settings for _, _, value in changed_keys({}, each))
    texts = {str(it) for value in values for it in (value if isinstance(value, list) else [value])}
    return {part for text in texts if text.startswith("/") for part in Path(text).resolve().parts}


def _is_own(path: Path) -> bool:
    return bool(_OWN_NAME.fullmatch(path.name))


def _is_left_over(path: Path) -> bool:
    is_there = _is_own(path) and path.is_dir()
    return is_there and time.time() - path.stat().st_mtime > _UNCLAIMED_SECONDS


def _discard(path: Path, trash: Path) -> None:
    """Move a path to the trash. That is atomic and instant, so its lock is soon released."""
    try:
        trash.mkdir(exist_ok=True)
        path.rename(trash / uuid4().hex)
    except OSError:  # On a full disk even a rename can fail.
        _delete(path)


def _delete(path: Path) -> None:
    is_folder = path.is_dir() and not path.is_symlink()
    shutil.rmtree(path, ignore_errors=True) if is_folder else path.unlink(missing_ok=True)
