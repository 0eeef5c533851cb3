"""When a run last made progress. Its process leaves the signs, and `sft status` reads them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sft_core.host.activity import Activity
from sft_core.store.home import Home
from sft_core.store.runs import RunKeys, RunRecord

_SECONDS_BETWEEN_LOOKS = 30
_LEAST_PATIENCE = timedelta(minutes=30)
# A worker that stalls is killed and started again, which deserves its chance before any alarm.
_TIME_TO_RECOVER = timedelta(minutes=10)


@contextmanager
def showing_progress(home: Home, run_id: str) -> Iterator[None]:
    """Touch the run's sign now, and for as long as this process moves bytes or computes."""
    activity, over = Activity(), threading.Event()

    def touch() -> None:
        with suppress(OSError):
            _sign(home, run_id).touch()

    def watch() -> None:
        while not over.wait(_SECONDS_BETWEEN_LOOKS):
            if activity.has_moved():
                touch()

    touch()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def stalled_since(home: Home, run: RunRecord, now: datetime) -> datetime | None:
    """None for a run that moves, has ended, or waits its turn for a device or a lock."""
    if run.state != "running" or run.waiting:
        return None
    minutes = (run.settings or {}).get("train", {}).get("stall_minutes") or 0
    patience = max(timedelta(minutes=minutes), _LEAST_PATIENCE) + _TIME_TO_RECOVER
    last = _last_progress(home, run)
    return last if now - last > patience else None


def _last_progress(home: Home, run: RunRecord) -> datetime:
    # A worker's processor time says nothing, since a rank spins while it waits for a dead peer.
    # Its beats, logs and checkpoints do, and they lie in its work folder.
    signs, last = [home.runs / run.id / "record.json", _sign(home, run.id)], run.started
    for key in RunKeys.of(home, run.id).used:
        with suppress(OSError):
            signs += [home.work(key), *home.work(key).rglob("*")]
    for sign in signs:
        with suppress(OSError):
            last = max(last, datetime.fromtimestamp(sign.lstat().st_mtime, UTC))
    return last


def _sign(home: Home, run_id: str) -> Path:
    return home.runs / run_id / "progress"
