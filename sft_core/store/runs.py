"""Run records: what `sft run --json`, `sft show` and `sft runs` print."""

import logging
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from sft_core.errors import BadInput
from sft_core.frozen import Frozen
from sft_core.store.documents import Document
from sft_core.store.home import Home
from sft_core.store.outputs import Figures, KeyParts

log = logging.getLogger(__name__)

Status = Literal["ran", "cached", "skipped", "failed"]
Metrics = dict[str, float]


class StepRecord(Frozen):
    name: str
    status: Status
    seconds: float = 0
    output: Path | None = None
    figures: Figures = {}


class Decision(Frozen):
    promoted: bool
    reason: str
    metric: str
    groups: int
    gain: float | None = None
    bound: float | None = None
    """The one-sided 95% lower bound of the gain."""


class Published(Frozen):
    repo_id: str
    commit: str


class RunRecord(Document):
    id: str
    recipe: str
    state: Literal["running", "completed", "not-promoted", "failed"] = "running"
    error: str | None = None
    exit_status: int | None = None
    started: datetime
    ended: datetime | None = None
    line: str | None = None
    steps: tuple[StepRecord, ...] = ()
    model: Path | None = None
    metrics: Metrics | None = None
    reference: Metrics | None = None
    gate: Decision | None = None
    published: Published | None = None
    settings: dict[str, Any] | None = None

    def store(self, home: Home) -> None:
        self.save(home.runs / self.id / "record.json")


class RunKeys(Document):
    """What each piece of a run's work was keyed by, for `sft plan` to compare with."""

    keys: dict[str, KeyParts] = {}


def all_runs(home: Home) -> list[RunRecord]:
    """Newest first."""
    records = []
    for path in home.runs.glob("*/record.json"):
        try:
            records.append(RunRecord.load(path))
        except ValueError:
            log.warning("%s is damaged, and is left out", path)
    return sorted(records, key=lambda record: record.started, reverse=True)


def find_run(home: Home, prefix: str) -> RunRecord:
    """The run whose id starts so."""
    matches = [record for record in all_runs(home) if record.id.startswith(prefix)]
    if len(matches) != 1:
        count = f"{len(matches)} runs have" if matches else "No run has"
        raise BadInput(f"{count} an id that starts with {prefix!r}. `sft runs` lists them.")
    return matches[0]
