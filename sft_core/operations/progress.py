"""How far a run has got, for its progress bar, and whether it has stalled, for `sft status`.

A run's process touches a heartbeat file while it works, and others read that file's age.
"""

import logging
import time
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sft_core.host.watchdog import Activity, every
from sft_core.store import Home
from sft_core.store.runs import RunKeys, RunRecord

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 20
_SECONDS_BETWEEN_LOOKS = 30
_SHORTEST_STALL = timedelta(minutes=30)
# A stalled worker is killed and restarted. Allow time for that before reporting a stall.
_TIME_TO_RECOVER = timedelta(minutes=10)


class Meter:
    """Logs how far a long piece of work has got. A run shows that as a progress bar."""

    def __init__(self, what: str, total: int) -> None:
        self._what, self._total, self._reported = what, total, time.monotonic()

    def update(self, done: int) -> None:
        """Call it as often as you like. It logs only now and then."""
        if time.monotonic() - self._reported > _SECONDS_BETWEEN_REPORTS:
            self.report(done)

    def report(self, done: int) -> None:
        self._reported, share = time.monotonic(), done / max(self._total, 1)
        message = f"{self._what}: {done:,} of {self._total:,}"
        log.info("%s", message, extra={"progress": share})


def showing_progress(home: Home, run_id: str) -> AbstractContextManager[None]:
    """Touch the run's heartbeat now, and for as long as this process does I/O or computes."""

    def touch() -> None:
        with suppress(OSError):
            _heartbeat(home, run_id).touch()

    touch()
    activity = Activity()
    return every(_SECONDS_BETWEEN_LOOKS, lambda: touch() if activity.has_moved() else None)


def stalled_since(home: Home, run: RunRecord, now: datetime) -> datetime | None:
    """When a stalled run last made progress. None if it is active, has ended or awaits its turn."""
    if run.state != "running" or (run.waiting and not run.blocked):
        return None
    minutes = (run.settings or {}).get("train", {}).get("stall_minutes") or 0
    allowed = max(timedelta(minutes=minutes), _SHORTEST_STALL) + _TIME_TO_RECOVER
    last = _last_progress(home, run)
    return last if now - last > allowed else None


def held_up(home: Home, run: RunRecord) -> str | None:
    """What keeps a run that is still going from its work, if anything does."""
    if run.waiting:
        return f"is waiting for {run.waiting}"
    if since := stalled_since(home, run, datetime.now(UTC)):
        return f"has made no progress since {since:%Y-%m-%d %H:%M %Z}. Cancel it"
    return None


def _last_progress(home: Home, run: RunRecord) -> datetime:
    # A worker's processor time says nothing, since a rank spins while it waits for a dead peer.
    # So look at its heartbeats, logs and checkpoints, which are in its work folder.
    paths, last = [home.runs / run.id / "record.json", _heartbeat(home, run.id)], run.started
    for key in RunKeys.of(home, run.id).used:
        with suppress(OSError):
            paths += [home.work(key), *home.work(key).rglob("*")]
    for path in paths:
        with suppress(OSError):
            last = max(last, datetime.fromtimestamp(path.lstat().st_mtime, UTC))
    return last


def _heartbeat(home: Home, run_id: str) -> Path:
    return home.runs / run_id / "progress"
