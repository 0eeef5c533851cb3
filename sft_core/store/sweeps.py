"""Which runs are the trials of each sweep, so that `sft gc` keeps or drops them together."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from sft_core.base.frozen import Document
from sft_core.config.settings import KeepSettings
from sft_core.store.home import Home
from sft_core.store.runs import REPORT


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


class SweepOutcome(Document):
    """What one flow run of a sweep found. Run again on new data, the sweep may find otherwise."""

    outcome: Literal["best", "tie", "alone", "no-gain", "failed"]
    headline: str
    reason: str


def outcome_file(home: Home, sweep_id: str, flow_run: str) -> Path:
    return home.sweeps / sweep_id / f"{flow_run}.json"


def page_of(home: Home, sweep_id: str, flow_run: str | None = None) -> Path:
    """The sweep's page as that flow run left it, or else its latest."""
    return home.sweeps / sweep_id / (f"{flow_run}.html" if flow_run else REPORT)


def all_sweeps(home: Home) -> list[SweepRecord]:
    """Newest first."""
    sweeps = filter(None, map(SweepRecord.at, home.sweeps.glob("*/sweep.json")))
    return sorted(sweeps, key=lambda each: each.started, reverse=True)


def sweep_of(home: Home, run_id: str) -> SweepRecord | None:
    """The newest sweep of which this is a trial or a flow run."""
    for sweep in all_sweeps(home):
        if run_id in (sweep.flow_run, *sweep.runs) or outcome_file(home, sweep.id, run_id).exists():
            return sweep
    return None


def sweep_file(home: Home, sweep_id: str) -> Path:
    return home.sweeps / sweep_id / "sweep.json"


def sweep_lock(sweep_id: str) -> str:
    return f"sweep-{sweep_id}"


def trials_to_keep(home: Home) -> Iterator[str]:
    """The runs of each track's last `keep.runs` sweeps, and of any that is still going."""
    newer: Counter[str] = Counter()
    for sweep in all_sweeps(home):
        keep, age = sweep.keep, datetime.now(UTC) - sweep.started
        is_recent = keep.runs is None or newer[sweep.track] < keep.runs
        is_fresh = keep.days is None or age < timedelta(days=keep.days)
        if (is_recent and is_fresh) or home.is_locked(sweep_lock(sweep.id)):
            yield from sweep.runs
        newer[sweep.track] += 1
