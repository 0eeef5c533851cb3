"""`Tracking`: what a run tells the trackers of `train.report_to`.

Each tracker has a process of its own, which reads the training's log. So one that is down, slow or
broken holds up neither the training nor another tracker, and fails no run.
"""

import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from sft_core.base.errors import Failure
from sft_core.config.layers import changed_keys
from sft_core.config.recipe import as_yaml
from sft_core.config.settings import Recipe
from sft_core.host.child import Child, ChildDied
from sft_core.operations import trackers
from sft_core.operations.trackers import RunOutcome, TrackedRun
from sft_core.store import Home
from sft_core.store.champions import read_champions
from sft_core.store.runs import RunRecord

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_UPDATES, _SECONDS_AFTER_A_FAULT = 3, 60
_SECONDS_TO_FINISH = 60
"""The longest that a run waits for its trackers, once it has ended."""
# MLflow's own retries take four minutes, and every update here is tried again anyway.
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
}


class Tracking:
    def __init__(self, home: Home) -> None:
        self._home, self._feeds = home, dict[str, _Feed]()

    def follow(self, recipe: Recipe, key: str, folder: Path, is_cached: bool) -> None:
        """From now on, report the training with this key."""
        settings = changed_keys({}, recipe.model_dump(mode="json"))
        run = TrackedRun(
            home=self._home,
            key=key,
            name=str(recipe.train.extra.get("run_name") or f"{recipe.name}-{key[:8]}"),
            project=recipe.name,
            settings={name: as_yaml(value) for name, _, value in settings},
            folder=folder,
        )
        for name in recipe.train.report_to:
            if name not in self._feeds:  # The step may be on its second attempt.
                self._feeds[name] = _Feed(name, run, is_live=not is_cached)

    def finish(self, record: RunRecord) -> None:
        """Add the record's metrics and decision, and end the trackers' runs."""
        feeds, self._feeds = self._feeds.values(), {}
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        if not feeds:
            return
        outcome = self._outcome(record)
        for feed in feeds:
            feed.end_with(outcome)
        for feed in feeds:
            feed.wait(deadline)

    def _outcome(self, record: RunRecord) -> RunOutcome:
        decision, ours, theirs, run = record.decision, record.metrics, record.reference, record.id
        if decision and decision.verdict == "unchanged":  # Its figures are those of its promotion.
            with suppress(Failure):
                if champion := read_champions(self._home, record.track).current:
                    decision, theirs, run = champion.decision, champion.reference, champion.run
        sections = {"validation": ours, "reference": theirs}
        notes = {"sft/run": run}
        if decision:
            sections["gate"] = decision.model_dump(include={"promoted", "gain", "bound", "groups"})
            notes |= {"gate/verdict": str(decision.verdict), "gate/reason": decision.reason}
        metrics = {
            f"{section}/{name}": float(value)
            for section, figures in sections.items()
            for name, value in (figures or {}).items()
            if value is not None
        }
        return RunOutcome(metrics=metrics, notes=notes)


class _Feed:
    """One tracker's process, and the thread that calls it."""

    def __init__(self, name: str, run: TrackedRun, is_live: bool) -> None:
        self._name, self._run, self._is_live = name, run, is_live
        self._child: Child | None = None
        self._outcome: RunOutcome | None = None
        self._fault: str | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._feed, daemon=True)
        self._thread.start()

    def end_with(self, outcome: RunOutcome) -> None:
        self._outcome = outcome
        self._ended.set()

    def wait(self, deadline: float) -> None:
        self._thread.join(max(0, deadline - time.monotonic()))
        if fault := "it does not answer" if self._thread.is_alive() else self._fault:
            log.warning(
                f"{self._name} lacks figures of this run ({fault}). Once it works, running the "
                "recipe again sends them, and trains nothing again."
            )
        self._outcome = None
        self._stop_child()

    def _feed(self) -> None:
        pause, has_warned = 0, False
        while not self._ended.wait(pause if self._is_live else None):
            self._deliver(None)
            pause = _SECONDS_AFTER_A_FAULT if self._fault else _SECONDS_BETWEEN_UPDATES
            if self._fault and not has_warned and not self._ended.is_set():
                log.warning(
                    "%s cannot be reached, and the run goes on: %s", self._name, self._fault
                )
                has_warned = True
        if self._outcome:  # Unless the run has given up waiting.
            self._deliver(self._outcome)

    def _deliver(self, outcome: RunOutcome | None) -> None:
        environment = {name: os.environ.get(name, value) for name, value in _DEFAULTS.items()}
        try:
            child = self._child = self._child or Child(environment, name=f"sft-{self._name}")
            child.send(f"{trackers.__name__}:deliver", self._name, self._run, outcome)
            child.result()
            self._fault = None
        except (Failure, OSError) as failure:
            self._fault = str(failure)
            if isinstance(failure, ChildDied):
                self._stop_child()

    def _stop_child(self) -> None:
        if child := self._child:
            self._child = None
            child.close()
