"""Run records: what `sft run --json`, `sft show` and `sft runs` print."""

import json
import logging
from contextlib import suppress
from datetime import UTC, datetime
from enum import StrEnum
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, computed_field, field_validator

from sft_core.base.digests import digest_of, stamp
from sft_core.base.errors import BadInput
from sft_core.base.frozen import Document, Frozen
from sft_core.base.private_urls import concealed, keep_originals, with_sources_concealed
from sft_core.base.redaction import redacted
from sft_core.config.steps import steps_of
from sft_core.store.home import Home
from sft_core.store.outputs import Figures, KeyParts

log = logging.getLogger(__name__)

REPORT = "report.html"
PROMOTED_REPORT = "report-once-promoted.html"
"""The same page, headed "Promoted". It takes the other's place when that has come true."""
VALIDATION = "validation.json"

Status = Literal["ran", "cached", "skipped", "failed"]
Metrics = dict[str, float]
Against = Literal["base model", "champion", "anchor", "other model", "original"]
Verdict = Literal[
    "promoted", "unchanged", "forced", "worse", "inconclusive", "out-of-limits", "rolled-back"
]


class SourceSummary(Frozen):
    name: str
    """`data`, where the recipe has `data.path`."""
    version: str | None = None
    """A digest of its files' contents or commits."""
    weight: float = 1
    rows: int
    """Those that pass `where`, whether or not they can be used."""
    labels: dict[str, int]
    """The rows that could be read, by label, or under `none`."""
    set_aside: int = 0
    """Rows that could not be used, or were too long."""
    train: int = 0
    holdout: int = 0
    seen: int = 0
    """Its rows in one epoch, with each repeat. The tokens are those of one epoch too."""
    tokens: int = 0
    trained_tokens: int = 0


class Overlap(Frozen):
    """How many questions of a named set, or of the reasoning problems, the data has too."""

    name: str
    questions: int
    in_data: int
    in_training: int
    training_rows: int


class DataSummary(Frozen):
    """The figures on a run's data, from which a later run can say what has changed."""

    sources: tuple[SourceSummary, ...]
    mean_tokens: float
    """The mean length of a row."""
    overlap: tuple[Overlap, ...] = ()
    changes: tuple[str, ...] = ()
    """How this differs from the data of the champion, in sentences. Empty if there is none."""


class StepRecord(Frozen):
    name: str
    status: Status
    seconds: float = 0
    output: Path | None = None
    figures: Figures = {}


class Comparison(Frozen):
    against: Against
    gain: float
    bound: float
    """The one-sided lower bound of the gain, which is 95% sure for one try."""
    upper: float
    needed: float
    """The value that `bound` must exceed for the candidate to pass."""


class Limit(Frozen):
    kind: Literal["min", "max"]
    metric: str
    limit: float
    value: float | None
    holds: bool


class Moment(StrEnum):
    """How far a model that passed the gate has come, in the words that then open its reason."""

    PASSED = "Passed the gate"
    PENDING = "Would be promoted"
    PUBLISHING = "Promoted once it is published"
    PROMOTED = "Promoted"


class Decision(Frozen):
    """The result of the gate, the test of whether a run's model should replace the champion."""

    promoted: bool
    verdict: Verdict | None = None
    reason: str
    """From the gate, it is the verdict in words, a colon, and the `finding`."""
    metric: str
    groups: int
    gain: float | None = None
    bound: float | None = None
    """`gain` and `bound` repeat the first comparison: with the champion, or else the base model."""
    comparisons: tuple[Comparison, ...] = ()
    limits: tuple[Limit, ...] = ()
    tries: int = Field(default=1, exclude_if=lambda tries: tries == 1)
    """How many models its run might have put forward. They share the risk."""

    @classmethod
    def of(cls, verdict: Verdict, finding: str, **fields: Any) -> Self:
        reason = f"{verdict.replace('-', ' ').capitalize()}: {finding}"
        return cls(promoted=verdict == "promoted", verdict=verdict, reason=reason, **fields)

    @property
    def finding(self) -> str:
        """What the gate found, as it was given to `of`. Records store only the whole reason."""
        return self.reason.split(": ", 1)[-1]

    @property
    def explanation(self) -> str:
        """The reason, for a place under a headline that says whether the model is promoted."""
        text = self.finding if self.verdict == "promoted" else self.reason
        return text[:1].upper() + text[1:]

    def worded_for(self, moment: Moment) -> Self:
        """The same decision at that moment. Only the reason of a model that passed changes."""
        return self.but(reason=f"{moment}: {self.finding}") if self.verdict == "promoted" else self


class RefusedIncrement(Frozen):
    """A run's first try, after which it trained in full."""

    gate: Decision
    figures: Figures
    """Those of its train step."""
    seconds: float
    """Of its training and its validation."""


class Slice(Frozen):
    column: str | None
    value: str
    label: str | None
    """The column that is scored against, where it is not the rows' own label."""
    rows: int
    metrics: Metrics
    reference: Metrics


class Published(Frozen):
    repo_id: str | None = None
    commit: str | None = None
    tag: str | None = None
    to: str | None = Field(default=None, exclude_if=lambda to: to is None)
    """The folder or URL of `publish.to`."""

    @property
    def where(self) -> str:
        return " and ".join(filter(None, (self.repo_id, self.to)))


class RunRecord(Document):
    """The state and results of one run of the pipeline, stored as `runs/ID/record.json`."""

    id: str
    recipe: str
    state: Literal["running", "completed", "not-promoted", "failed"] = "running"
    error: str | None = None
    exit_status: int | None = None
    interrupted: Literal["crashed", "cancelled"] | None = None
    step: str | None = None
    """The step that is running now."""
    waiting: str | None = None
    blocked: bool = Field(default=False, exclude_if=lambda blocked: not blocked)
    """Whether what it is waiting for will not come until someone acts."""
    skipped_for: str | None = None
    """If this scheduled run gave way to an earlier one that was still going, that one's id."""
    started: datetime
    ended: datetime | None = None
    line: str | None = None
    """The run's track: the series of runs that compete for one champion."""
    objective: str | None = None
    """The kind of model that it trains, once its rows have been read."""
    url: str | None = None
    steps: tuple[StepRecord, ...] = ()
    data: DataSummary | None = Field(default=None, exclude_if=lambda data: data is None)
    model: Path | None = None
    metrics: Metrics | None = None
    reference: Metrics | None = None
    slices: tuple[Slice, ...] = ()
    gate: Decision | None = None
    refused_increment: RefusedIncrement | None = Field(default=None, exclude_if=lambda it: not it)
    findings: tuple[str, ...] = Field(default=(), exclude_if=lambda findings: not findings)
    """In words, whether a verifier beats the blind baseline, and how it fares on junk."""
    report: Path | None = None
    published: Published | None = None
    settings: dict[str, Any] | None = None
    request: dict[str, Any] = {}
    """The flow's parameters."""
    folder: Path | None = None
    """The folder that relative paths in `request` start from."""
    resumes: str | None = None
    """The id of the run that this one resumes, with the same pinned data and base model."""
    resumable_by: str | None = None
    """The deployment under which `sft serve` would resume it."""
    slurm_job: str | None = Field(default=None, exclude_if=lambda job: job is None)

    @field_validator("request", "settings", "error", "steps", mode="before")
    @classmethod
    def _without_secrets(cls, value: Any, field: ValidationInfo) -> Any:
        """Conceal the secrets in URLs on loading too, because the first release stored them."""
        hide = with_sources_concealed if field.field_name == "settings" else concealed
        return value and hide(value)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def champion_moved(self) -> bool:
        """Whether this run's model became the champion. `gate.promoted` only says it passed."""
        published = any(step.name == "publish" and step.status == "ran" for step in self.steps)
        return published and self.gate is not None and self.gate.verdict != "unchanged"

    @property
    def track(self) -> str:
        """`line`, or the recipe's name for a run that failed before it had a track."""
        return self.line or self.recipe

    @property
    def decision(self) -> Decision | None:
        """`gate`, worded for whether the model has become the champion."""
        if self.gate and not self.champion_moved:
            return self.gate.worded_for(Moment.PENDING)
        return self.gate

    @property
    def outcome(self) -> str:
        """A finer version of `state` to show to people, such as "crashed" or "promoted"."""
        if self.state != "completed":
            return self.interrupted or ("waiting" if self.waiting else self.state)
        if self.champion_moved:
            return "promoted"
        if self.gate:
            return "unchanged" if self.gate.verdict == "unchanged" else "would-be-promoted"
        return "skipped" if self.skipped_for else "completed"

    @property
    def training(self) -> Figures:
        """The train step's figures, if it has ended."""
        return next((step.figures for step in self.steps if step.name == "train"), {})

    @property
    def failed_step(self) -> str | None:
        return next((step.name for step in self.steps if step.status == "failed"), None)

    @property
    def is_partial(self) -> bool:
        """Whether `until` stops it before it could promote a model."""
        return self.request.get("until") not in (None, "publish")

    @property
    def generating(self) -> list[Any]:
        """Each source's `sample`, and then `data.critiques`. One that is not set is None."""
        data = (self.settings or {}).get("data") or {}
        sources = (data, *data.get("sources", {}).values())
        return [*(each.get("sample") for each in sources), data.get("critiques")]

    @property
    def samples(self) -> bool:
        return any(self.generating)

    @property
    def is_trial(self) -> bool:
        """Whether it is a sweep's trial, which is scored on tuning groups and faces no gate."""
        return bool(((self.settings or {}).get("data") or {}).get("tuning"))

    @property
    def died_unnoticed(self) -> bool:
        return self.interrupted is not None and self.ended is None

    def falling_back(self) -> Self:
        """The record as it was before the train step, but for a summary of what came since."""
        assert self.gate
        first = [step.name for step in self.steps].index("train")
        seconds = round(sum(step.seconds for step in self.steps[first:]), 2)
        refused = RefusedIncrement(gate=self.gate, figures=self.training, seconds=seconds)
        results = ("model", "metrics", "reference", "slices", "gate", "findings", "report")
        cleared = {name: RunRecord.model_fields[name].default for name in results}
        return self.but(steps=self.steps[:first], refused_increment=refused, **cleared)

    def ending(self, state: str, exit_status: int, **fields: Any) -> Self:
        steps, named = list(self.steps), {step.name for step in self.steps}
        for name in steps_of(self.samples):
            if name == self.step or name not in named:
                status: Status = "failed" if name == self.step else "skipped"
                steps.append(StepRecord(name=name, status=status))
        over = self.but(ended=datetime.now(UTC), step=None, steps=tuple(steps))
        over = over.but(waiting=None, blocked=False)
        if error := fields.get("error"):
            fields["error"] = redacted(error)
        return over.but(state=state, exit_status=exit_status, gate=over.decision, **fields)

    def relocated(self, home: Home) -> Self:
        """The same record with its paths mapped into `home`, in case the home has moved."""
        steps = (one.but(output=one.output and home.relocated(one.output)) for one in self.steps)
        model, report = (path and home.relocated(path) for path in (self.model, self.report))
        return self.but(steps=tuple(steps), model=model, report=report)

    def store(self, home: Home) -> None:
        keep_originals(home.root, self.request)  # A resumed run starts from it.
        self.save(home.runs / self.id / "record.json")


class RunKeys(Document):
    keys: dict[str, KeyParts] = {}
    """The parts of each step's first cache key, from which `sft plan` tells what has changed."""
    used: tuple[str, ...] = ()
    """Every cache key that any attempt of the run has used, so that `sft gc` keeps its output."""

    @classmethod
    def of(cls, home: Home, run_id: str) -> Self:
        return cls.at(home.runs / run_id / "keys.json") or cls()

    def store(self, home: Home, run_id: str) -> None:
        self.save(home.runs / run_id / "keys.json")


def read_run(home: Home, run_id: str) -> RunRecord:
    path = home.runs / run_id / "record.json"
    record = _load(home, path, stamp(path))
    if record.state != "running":
        return record
    with home.lock_if_free(run_lock(run_id), shared=True) as is_dead:
        record = RunRecord.load(path).relocated(home)  # It may have ended well in the meantime.
    if is_dead and record.state == "running":
        error = "The run's process died."
        return record.ending("failed", 1, error=error, interrupted="crashed", ended=None)
    return record


def all_runs(home: Home) -> list[RunRecord]:
    """Every readable run record, newest first."""
    records = []
    for path in home.runs.glob("*/record.json"):
        try:
            records.append(read_run(home, path.parent.name))
        except ValueError:
            _warn_once(f"{path} is damaged, and is left out")
    return sorted(records, key=lambda record: record.started, reverse=True)


def find_run(home: Home, prefix: str) -> RunRecord:
    """The one run whose id starts with `prefix`."""
    matches = [record for record in all_runs(home) if record.id.startswith(prefix)]
    if len(matches) != 1:
        count = f"{len(matches)} runs have" if matches else "No run has"
        raise BadInput(f"{count} an id that starts with {prefix!r}. `sft runs` lists them.")
    return matches[0]


def model_id_of(home: Home, run_id: str) -> str | None:
    """The id of the model that the run has validated, if it has come so far."""
    with suppress(OSError, ValueError):
        return json.loads((home.runs / run_id / VALIDATION).read_bytes())["candidate"]["id"]
    return None


def run_lock(run_id: str) -> str:
    """The name of the lock that a run's process holds. If it is free, the process is gone."""
    return f"run-{run_id}"


def is_bound(metric: str) -> bool:
    """Whether the metric is one end of another's interval."""
    return metric.endswith(("_low", "_high"))


def summarized(key: KeyParts) -> KeyParts:
    """Replace a key's list of files, which may be thousands long, with two digests of it."""
    settings = key.settings
    if isinstance(members := settings.get("members"), list) and key.step in ("download", "reread"):
        settings = {each["section"]: _with_digests(each) for each in members}
        settings["order"] = list(settings)
    return key.but(settings=_with_digests(settings))


def _with_digests(source: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(sources := source.get("sources"), list):
        return source
    names = digest_of([each["location"] for each in sources])
    content = digest_of([each | {"location": ""} for each in sources])
    return source | {"sources": {"names": names, "content": content}}


# `sft serve` looks at every record every few seconds.
@lru_cache(maxsize=10_000)
def _load(home: Home, path: Path, _stamp: str) -> RunRecord:
    return RunRecord.load(path).relocated(home)


_warn_once = cache(log.warning)
