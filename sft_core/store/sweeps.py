"""Which runs are the trials of each sweep, so that `sft gc` keeps or drops them together."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sft_core.base.frozen import Document
from sft_core.config.settings import KeepSettings
from sft_core.store.home import Home


class SweepRecord(Document):
    id: str
    """A digest of its trials' settings, so that the same sweep has the same id again."""
    track: str
    started: datetime
    flow_run: str
    """The id of the trials' parent in Prefect."""
    runs: tuple[str, ...] = ()
    keep: KeepSettings

    def store(self, home: Home) -> None:
        self.save(sweep_file(home, self.id))


def sweep_file(home: Home, sweep_id: str) -> Path:
    return home.sweeps / sweep_id / "sweep.json"


def sweep_lock(sweep_id: str) -> str:
    return f"sweep-{sweep_id}"


def trials_to_keep(home: Home) -> Iterator[str]:
    """The runs of each track's last `keep.runs` sweeps, and of any that is still going."""
    sweeps = filter(None, map(SweepRecord.at, home.sweeps.glob("*/sweep.json")))
    newer: Counter[str] = Counter()
    for sweep in sorted(sweeps, key=lambda each: each.started, reverse=True):
        keep, age = sweep.keep, datetime.now(UTC) - sweep.started
        is_recent = keep.runs is None or newer[sweep.track] < keep.runs
        is_fresh = keep.days is None or age < timedelta(days=keep.days)
        if (is_recent and is_fresh) or home.is_locked(sweep_lock(sweep.id)):
            yield from sweep.runs
        newer[sweep.track] += 1
