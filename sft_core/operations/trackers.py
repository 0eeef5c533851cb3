"""The experiment trackers, each behind one small interface. This runs in a child process.

A tracker has one run for each training, found by that training's key. `deliver` sends what that run
lacks, so it may be repeated at any time: after a resume, or once a tracker is up again.
"""

import json
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from sft_core.base.errors import Failure
from sft_core.base.frozen import Frozen
from sft_core.remote.policy import Fault
from sft_core.store import Home
from sft_core.store.models import HISTORY, LIVE_HISTORY
from sft_core.store.runs import Metrics

Status = Literal["RUNNING", "FINISHED", "FAILED"]

_KEY_TAG = "sft.training"


class TrackedRun(Frozen):
    home: Home
    key: str
    """The cache key of the training."""
    name: str
    project: str
    """Unless the tracker's own variable names one."""
    settings: dict[str, str]
    folder: Path
    """Where a relative path in a tracker's variables starts."""


class RunOutcome(Frozen):
    """What is known once sft's run has ended."""

    metrics: Metrics = {}
    notes: dict[str, str] = {}


class CurvePoint(NamedTuple):
    name: str
    step: int
    value: float


class Tracker(ABC):
    """Creating one opens its run, and makes that if there is none."""

    def __init__(self) -> None:
        self.last_steps: dict[str, int] = {}
        """Of each curve, the last step that the run has."""

    @abstractmethod
    def add(self, points: list[CurvePoint]) -> None: ...

    @abstractmethod
    def finish(self, outcome: RunOutcome, step: int, status: Status) -> None: ...


class MLflow(Tracker):
    def __init__(self, run: TrackedRun, status: Status) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        super().__init__()
        if not (uri := os.environ.get("MLFLOW_TRACKING_URI")):
            (folder := run.home.root / "mlflow").mkdir(exist_ok=True)
            uri = f"sqlite:///{quote(str(folder))}/mlflow.db"
        self._client = client = MlflowClient(uri)
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._experiment(run.project)
        found = client.search_runs([experiment], f"tags.`{_KEY_TAG}` = '{run.key}'", max_results=1)
        own = (
            found[0]
            if found
            else client.create_run(experiment, None, {_KEY_TAG: run.key}, run.name)
        )
        self._id, self._run = own.info.run_id, own
        if status == "RUNNING":
            client.update_run(self._id, status)
        # A parameter cannot be changed. Those that shape the weights are in the key, and do not.
        settings = {_mlflow_name(name): value for name, value in run.settings.items()}
        new = settings.keys() - own.data.params.keys()
        client.log_batch(self._id, params=[Param(name, settings[name]) for name in new])
        for name in own.data.metrics:
            if name.startswith(("train/", "eval/")):
                history = client.get_metric_history(self._id, name)
                self.last_steps[name] = max(each.step for each in history)

    def add(self, points: list[CurvePoint]) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        metrics = [Metric(_mlflow_name(it.name), it.value, now, it.step) for it in points]
        self._client.log_batch(self._id, metrics)

    def finish(self, outcome: RunOutcome, step: int, status: Status) -> None:
        from mlflow.entities import RunTag

        known, figures = self._run.data.metrics, outcome.metrics.items()
        self.add([CurvePoint(n, step, it) for n, it in figures if known.get(_mlflow_name(n)) != it])
        tags = [RunTag(name.replace("/", "."), text) for name, text in outcome.notes.items()]
        self._client.log_batch(self._id, tags=tags)
        if self._client.get_run(self._id).info.status != status:
            self._client.set_terminated(self._id, status)

    def _experiment(self, default: str) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or default
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)


class WeightsAndBiases(Tracker):
    _STEP = "train/global_step"

    def __init__(self, run: TrackedRun, _status: Status) -> None:
        import wandb

        super().__init__()
        self._run = wandb.init(
            id=run.key,
            resume="allow",
            name=run.name,
            project=os.environ.get("WANDB_PROJECT") or run.project,
            dir=os.environ.get("WANDB_DIR") or run.home.root,
        )
        self._run.config.update(run.settings, allow_val_change=True)
        self._run.define_metric("*", step_metric=self._STEP)
        if last := self._run.summary.get(self._STEP):
            self.last_steps = dict.fromkeys(self._run.summary.keys(), last)

    def add(self, points: list[CurvePoint]) -> None:
        by_step: dict[int, Metrics] = {}
        for each in points:
            by_step.setdefault(each.step, {})[each.name] = each.value
        for step, figures in by_step.items():
            self._run.log(figures | {self._STEP: step})

    def finish(self, outcome: RunOutcome, step: int, status: Status) -> None:
        self._run.summary.update(outcome.metrics | outcome.notes)
        self._run.finish(int(status == "FAILED"))


class TensorBoard(Tracker):
    def __init__(self, run: TrackedRun, _status: Status) -> None:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        from torch.utils.tensorboard import SummaryWriter

        super().__init__()
        top = os.environ.get("TENSORBOARD_LOGGING_DIR") or run.home.root / "tensorboard"
        self._writer = SummaryWriter(folder := str(Path(top).expanduser() / run.key))
        events = EventAccumulator(folder, purge_orphaned_data=False).Reload()
        self._last = {name: events.Scalars(name)[-1] for name in events.Tags()["scalars"]}
        self.last_steps = {name: each.step for name, each in self._last.items()}
        if not self._last:
            self._writer.add_text("settings", _as_code(json.dumps(run.settings, indent=1)))

    def add(self, points: list[CurvePoint]) -> None:
        for each in points:
            self._writer.add_scalar(each.name, each.value, each.step)
        self._writer.flush()

    def finish(self, outcome: RunOutcome, step: int, status: Status) -> None:
        from numpy import float32

        known = {name: each.value for name, each in self._last.items()}
        figures = outcome.metrics.items()
        if new := [
            CurvePoint(name, step, it) for name, it in figures if known.get(name) != float32(it)
        ]:
            self.add(new)
            for name, text in outcome.notes.items():
                self._writer.add_text(name, _as_code(text), step)
        self._writer.close()


TRACKERS: dict[str, Callable[[TrackedRun, Status], Tracker]] = {
    "mlflow": MLflow,
    "wandb": WeightsAndBiases,
    "tensorboard": TensorBoard,
}

_opened: Tracker | None = None


def deliver(name: str, run: TrackedRun, outcome: RunOutcome | None) -> None:
    """Bring the tracker's run up to date. With an `outcome`, end it."""
    global _opened
    finished = run.home.output("train", run.key) / HISTORY
    status: Status = "FINISHED" if finished.exists() else "FAILED" if outcome else "RUNNING"
    try:
        os.chdir(run.folder)
        tracker = _opened = _opened or TRACKERS[name](run, status)
        points = list(_points(_history(finished, run.home.work(run.key) / LIVE_HISTORY)))
        if new := [it for it in points if it.step > tracker.last_steps.get(it.name, -1)]:
            tracker.add(new)
            tracker.last_steps |= {each.name: each.step for each in new}
        if outcome:
            tracker.finish(outcome, max((each.step for each in points), default=0), status)
    except Exception as error:  # Each library has its own.
        _opened = None
        raise Failure(str(Fault.unanswered(error))) from None


def _history(finished: Path, live: Path) -> list[Mapping[str, Any]]:
    if finished.exists():
        return json.loads(finished.read_bytes())
    entries = []
    with suppress(FileNotFoundError):
        for line in live.read_bytes().splitlines():
            with suppress(ValueError):  # A kill has cut it short.
                entries.append(json.loads(line))
    return entries


def _points(history: list[Mapping[str, Any]]) -> Iterator[CurvePoint]:
    """Under transformers' names. A resumed training logs some steps again, which count once."""
    last: dict[str, int] = {}
    for entry in history:
        for key, value in entry.items():
            name = key.replace("_", "/", 1) if key.startswith("eval_") else f"train/{key}"
            is_new = entry["step"] > last.get(name, -1)
            if key != "step" and is_new and isinstance(value, int | float):
                last[name] = entry["step"]
                yield CurvePoint(name, entry["step"], value)


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)


def _as_code(text: str) -> str:
    """TensorBoard reads a text as Markdown."""
    return "".join(f"    {line}\n" for line in text.splitlines())
