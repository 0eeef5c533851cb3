"""A sweep as a flow. Each of its trials is a subflow: a run of the pipeline, in its own process.

The trials share one fork server, so a sweep imports the model libraries once.
"""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from datetime import UTC, datetime
from threading import Lock
from typing import Any
from uuid import UUID

from prefect import Task, flow, get_client
from prefect.client.schemas import FlowRun
from prefect.context import FlowRunContext
from prefect.events.worker import EventsWorker
from prefect.exceptions import ObjectNotFound
from prefect.flow_engine import run_flow
from prefect.logging.handlers import APILogWorker
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Crashed, Pending, State

from flows.pipeline import sft
from sft_core.base.errors import Failure
from sft_core.base.private_urls import keep_originals
from sft_core.config.recipe import start_folder
from sft_core.experiments.report import sweep_artifact
from sft_core.experiments.results import SweepResult, sweep_outcome
from sft_core.experiments.sweep import Sweep, Trial
from sft_core.host.child import Child, ChildDied
from sft_core.host.fork_server import ForkServer, forking_from
from sft_core.host.watchdog import call_within
from sft_core.pipeline.pins import PINS
from sft_core.pipeline.preloading import fork_server
from sft_core.store.runs import RunRecord, read_run, run_lock
from sft_core.store.sweeps import (
    SweepOutcome,
    SweepRecord,
    outcome_file,
    page_of,
    sweep_file,
    sweep_lock,
)
from tasks import ui
from tasks.stopping import CANCELLED, Stopped, close_dead_runs, set_state, state_of, stoppable
from tasks.ui import ignoring_server_errors, reporting_to_prefect

log = logging.getLogger("sft_core.sweep")

_ATTEMPTS = 3
_FLUSH_SECONDS = 10
_ANSWER_SECONDS = 5


def run_sweep(sweep: Sweep, recipe: str, tries: dict[str, list[Any]]) -> SweepResult:
    """The sweep is made before its flow, so that a bad setting needs no server to be found."""

    @flow(name="sft-sweep", flow_run_name=f"sweep-{sweep.id[:8]}", persist_result=False)
    def sft_sweep(recipe: str, tries: dict[str, list[Any]]) -> SweepResult:
        """Train a model for each combination of settings, and pick the best."""
        context = FlowRunContext.get()
        assert context and context.flow_run
        place = (sweep.home, sweep.id, str(context.flow_run.id))
        with (
            reporting_to_prefect(lambda **_: None),
            stoppable(context.flow_run),
            sweep.home.lock(sweep_lock(sweep.id), "the same sweep to finish elsewhere"),
        ):
            try:
                result = sweep.result(_TrialRunner(sweep, context.flow_run).run())
            except Failure as failure:
                failed = SweepOutcome(outcome="failed", headline="Failed", reason=str(failure))
                failed.save(outcome_file(*place))
                raise
            shutil.copy(result.page, page_of(*place))
            sweep_outcome(result).save(outcome_file(*place))
        ui.show("sweep-report", "The trials, and the best of them", sweep_artifact(result))
        return result

    return sft_sweep(recipe, tries)


class _TrialRunner:
    """Starts a sweep's trials, starts again one whose process dies, and stops them all."""

    def __init__(self, sweep: Sweep, parent: FlowRun) -> None:
        self._sweep, self._home, self._parent = sweep, sweep.home, parent
        self._runs: dict[int, str] = {}
        self._earlier_runs: tuple[str, ...] = ()
        """Until this attempt ends, they keep their checkpoints from `sft gc`."""
        self._children: dict[str, Child] = {}
        self._fork_server = fork_server()
        self._lock, self._is_stopped = Lock(), False

    def run(self) -> dict[int, str]:
        """Run those that are missing, and return each trial's run. A failed one raises nothing."""
        self._earlier_runs = self._close_earlier_attempt()
        self._runs = self._sweep.finished()
        self._store()
        missing = [trial for trial in self._sweep.trials if trial.number not in self._runs]
        missing, at_once = self._sweep.placed(missing)
        pace = f", {at_once} at a time" * (at_once > 1)
        log.info("Trials: %d done before, and %d to run%s", len(self._runs), len(missing), pace)
        with self._fork_server, ThreadPoolExecutor(at_once) as pool:
            try:
                for each in [pool.submit(copy_context().run, self._run, it) for it in missing]:
                    each.result()
            except BaseException:
                self._stop()
                raise
        self._earlier_runs = ()
        self._store()
        return self._runs

    def _run(self, trial: Trial) -> None:
        with self._lock:
            if self._is_stopped:
                return
            self._runs[trial.number] = run = str(self._create(trial).id)
            self._store()
        keep_originals(self._home.root, trial.request.model_dump())
        self._sweep.pins_of(trial).store(self._home, self._home.runs / run / PINS)
        called = f"Trial {trial.number} of {len(self._sweep.trials)}"
        log.info("%s is run %s: %s", called, run[:8], trial.name)
        for attempt in range(1, _ATTEMPTS + 1):
            death = self._attempt(trial, run)
            close_dead_runs(self._home)
            if not death or self._is_stopped or attempt == _ATTEMPTS:
                break
            log.warning("%s died, and goes on from its last checkpoint", called)
            set_state(run, Pending())
        if not (self._home.runs / run / "record.json").exists():
            record = RunRecord(id=run, recipe=trial.resolved.recipe.name, started=datetime.now(UTC))
            record = record.but(settings=trial.resolved.recipe.model_dump(mode="json"))
            record.ending("failed", 1, error=death or CANCELLED).store(self._home)
        if (error := read_run(self._home, run).error) and not self._is_stopped:
            log.warning("%s failed: %s", called, error)

    def _attempt(self, trial: Trial, run: str) -> str | None:
        """Returns how its process died, if it did."""
        environment = get_current_settings().to_environment_variables(exclude_unset=True)
        environment |= {"SFT_HOME": str(self._home.root), "SFT_START_FOLDER": str(start_folder())}
        with self._lock:
            if self._is_stopped:
                return None
            requests = self._fork_server.start().fileno()
            child = Child(environment, prefix=f"[{trial.number}] ", pass_fds=[requests])
            self._children[run] = child
        try:
            child.send(f"{__name__}:run_trial", run, requests)
            child.result()
        except ChildDied as death:
            return str(death)
        finally:
            with self._lock:
                self._children.pop(run).close()
        return None

    def _create(self, trial: Trial) -> FlowRun:
        """Under the recipe's deployment if it has one, as only then can the UI retry a run."""
        parameters = trial.request.model_dump()
        with get_client(sync_client=True) as client:
            # Prefect links a subflow to its parent through a task run that stands for it.
            link = client.create_task_run(
                Task(sft.fn, name="trial"), self._parent.id, str(trial.number), state=Pending()
            )
            options = {"name": f"trial {trial.number}: {trial.name}"[:200], "state": Pending()}
            options |= {"parent_task_run_id": link.id, "tags": ["sweep"]}
            options |= {"parameters": parameters | {"until": "validate"}}
            with suppress(ObjectNotFound):
                served = client.read_deployment_by_name(f"{sft.name}/{trial.resolved.recipe.name}")
                return client.create_flow_run_from_deployment(served.id, **options)  # type: ignore[arg-type]
            return client.create_flow_run(sft, **options)  # type: ignore[arg-type]

    def _stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            for run, child in self._children.items():
                # The client would wait minutes for a server that is down, with the GPUs held.
                with ignoring_server_errors, suppress(TimeoutError):
                    cancelled: State = Cancelled(message=CANCELLED)
                    call_within(_ANSWER_SECONDS, copy_context().run, set_state, run, cancelled)
                child.close()

    def _store(self) -> None:
        resolved = self._sweep.trials[0].resolved
        SweepRecord(
            id=self._sweep.id,
            track=resolved.track,
            started=datetime.now(UTC),
            flow_run=str(self._parent.id),
            runs=tuple(dict.fromkeys((*self._earlier_runs, *self._runs.values()))),
            keep=resolved.recipe.keep,
        ).store(self._home)

    def _close_earlier_attempt(self) -> tuple[str, ...]:
        """Prefect does not learn by itself that a sweep was killed. Returns that attempt's runs."""
        close_dead_runs(self._home)
        if earlier := SweepRecord.at(sweep_file(self._home, self._sweep.id)):
            for run in (earlier.flow_run, *earlier.runs):
                state = state_of(run)
                is_ours = not self._home.is_locked(run_lock(run))
                if state and is_ours and (state.is_running() or state.is_pending()):
                    set_state(run, Crashed(message="The sweep's process died."))
        return earlier.runs if earlier else ()


def run_trial(run: str, requests: int) -> None:
    """What a trial's process does. `requests` is the socket of the sweep's fork server."""
    with get_client(sync_client=True) as client:
        flow_run = client.read_flow_run(UUID(run))
    with forking_from(ForkServer.borrowed(requests)), suppress(Stopped):
        run_flow(sft, flow_run, flow_run.parameters, return_type="state")
    # Logs and task states are sent in the background, and this process is about to be killed.
    APILogWorker.drain_all(timeout=_FLUSH_SECONDS)
    EventsWorker.drain_all(timeout=_FLUSH_SECONDS)
