"""One attempt at one flow run: its settings, its record, and the state in which it ends."""

import asyncio
import logging
import os
import shutil
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from prefect import get_client
from prefect.context import FlowRunContext
from prefect.exceptions import FailedRun
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Completed, Failed, State

from sft_core.base.errors import BadInput, Failure, explained
from sft_core.base.locations import moved
from sft_core.base.private_urls import concealed, keep_originals, revealed
from sft_core.config.layers import differences
from sft_core.config.recipe import Request, Resolved, start_folder, with_settings
from sft_core.config.settings import Recipe
from sft_core.config.steps import StepName, reaches
from sft_core.evaluation.validation import Validation
from sft_core.host import slurm
from sft_core.host.devices import holding_devices_as
from sft_core.host.fork_server import forking_from
from sft_core.host.processes import collect_garbage_rarely
from sft_core.operations.notify import send_message
from sft_core.operations.progress import held_up
from sft_core.operations.run_status import model_status, side_run_note
from sft_core.operations.tracking import Tracking
from sft_core.pipeline.pins import PINS
from sft_core.pipeline.preloading import fork_server
from sft_core.pipeline.step import Artifact, Done, Step
from sft_core.pipeline.tracks import resolve_in
from sft_core.reports.sections import Section
from sft_core.store import Home, Output, Work
from sft_core.store.gc import collect_garbage
from sft_core.store.home import GC_LOCK
from sft_core.store.runs import (
    REPORT,
    VALIDATION,
    RunKeys,
    RunRecord,
    all_runs,
    find_run,
    read_run,
    run_lock,
    summarized,
)
from tasks import stopping, ui
from tasks.step_task import run_as_task
from tasks.stopping import Stopped, StoppedByKeyboard, is_left_to_runner, requested_stop, stoppable
from tasks.ui import ignoring_server_errors, reporting_to_prefect

log = logging.getLogger("sft_core.run")

SERVED = "SFT_SERVED"
"""The environment variable that marks a run as started by `sft serve`, which resumes crashes."""


class _EndEarly(Exception):
    """Ends the run without failing it: it has reached `until`, or is skipped."""


class Run:
    """The first argument of every step. It does cached work and keeps the run's record."""

    def __init__(
        self,
        request: Request,
        until: str | None = None,
        resumes: str | None = None,
        settings: str = "",
    ) -> None:
        """The arguments mean the same as the parameters of the flow in `flows/pipeline.py`."""
        context = FlowRunContext.get()
        assert context and context.flow_run, "a Run belongs inside a Prefect flow"
        self._flow_run = flow_run = context.flow_run
        self.home, self.request, self.until = Home.default(), request, until
        self.id = str(flow_run.id)
        self.folder = self.home.runs / self.id
        self.latest: dict[str, Output] = {}
        """For each kind of work (`Work.step`), the first output of the last step that did it."""
        self.done: list[Done] = []
        """The work of the current step, in order."""
        self.notes: dict[str, Any] = {}
        """The fields that the current step has set with `note`."""
        self._setup_error: BaseException | None = None
        """An error from setting the run up. The first step raises it."""
        ui_url, served = (
            get_current_settings().ui_url,
            SERVED in os.environ and flow_run.deployment_id,
        )
        if served:  # The process is then ours, and not that of a user's script.
            collect_garbage_rarely()
        self.record = RunRecord(
            id=self.id,
            recipe=Path(request.recipe).stem,
            started=datetime.now(UTC),
            url=ui_url and f"{ui_url}/runs/flow-run/{self.id}",
            folder=start_folder(),
            resumes=resumes,
            slurm_job=slurm.job_id(),
            resumable_by=str(served) if served else None,
        )
        self.move: tuple[Path, Path] | None = None
        """The project's old and new folder, if it has moved since the attempt being resumed."""
        self._settings_text = settings
        self._keys = RunKeys()
        self._falls_back = False
        self._earlier: RunRecord | None = None
        self._fork_server = fork_server()
        self._tracking = Tracking(self.home)

    @cached_property
    def resolved(self) -> Resolved:
        """The recipe with this run's options applied, and the track whose champion it faces."""
        resolved = resolve_in(self.home, self.request, self.record.folder)
        settings = resolved.recipe.model_dump(mode="json")
        self.update(recipe=resolved.recipe.name, line=resolved.track, settings=settings)
        if self._earlier and (then := self._earlier.settings):
            then = moved(then, *self.move) if self.move else then
            if changes := differences(then, settings):
                message = "The recipe has changed since run %s, and the new settings apply:\n  %s"
                log.warning(message, self._earlier.id[:8], "\n  ".join(changes))
        return resolved

    @property
    def recipe(self) -> Recipe:
        return self.resolved.recipe

    def reaches(self, step: StepName) -> bool:
        """Whether the run includes that step, given `until`."""
        return reaches(self.until, step)

    def perform(self, step: Step[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the step as a Prefect task. This is what calling a step in a flow does."""
        if self._setup_error:
            raise self._setup_error
        if self._falls_back and step.name == "train":
            self._set_increment_aside()
        elif self._falls_back and self.until == "validate":  # The flow has no fallback.
            raise _EndEarly
        result = self._perform(step, *args, **kwargs) if step.is_part_of(self) else args[0]
        self._falls_back |= isinstance(result, Validation) and result.falls_back
        if step.name == self.until and not self._falls_back:
            raise _EndEarly
        return result

    def show(self, key: Artifact, description: str, report: Sequence[Section] = ()) -> None:
        """Put an artifact on the run's page. The key `training` sets the progress bar to 100%."""
        if key == "training":
            ui.show_progress(1, description)
        else:
            ui.show(key, description, report)

    def do(self, work: Work) -> Output:
        """Do a piece of the current step's work, or return its cached output."""
        if (key := work.key) not in self._keys.used or work.step not in self.latest:
            first = {} if work.step in self.latest else {work.step: summarized(work.key_parts)}
            self._keys = self._keys.but(keys=self._keys.keys | first)
            self.claim(key)
        if work.bank:
            self.claim(work.bank)
        if work.step == "train" and self.recipe.train.report_to:
            folder = self.record.folder or start_folder()
            self._tracking.follow(self.recipe, key, folder, is_cached=bool(work.find(self.home)))
        output = work.do(self.home)
        if not output.cached and self.reaches("train"):
            self._fork_server.start()  # Its imports overlap with the steps before the training.
        if all(each.work.step != work.step for each in self.done):
            self.latest[work.step] = output
        self.done.append(Done(work, output))
        return output

    def do_ahead(self, work: Work) -> Output:
        """Do a piece of a later step's work now. That step then finds it cached."""
        self.claim(work.key)
        return work.do(self.home)

    def claim(self, key: str) -> None:
        """Protect the output with this cache key, or the champion with this id, from `sft gc`."""
        self._keys = self._keys.but(used=tuple(dict.fromkeys((*self._keys.used, key))))
        with self.home.lock(GC_LOCK, shared=True):
            self._keys.store(self.home, self.id)

    def note(self, **fields: Any) -> None:
        """Set fields of the current step's `StepRecord`, such as `status` or `figures`."""
        self.notes |= fields

    def update(self, **fields: Any) -> None:
        """Set fields of the run's record, and save it."""
        self.record = self.record.but(**fields)
        self.record.store(self.home)

    @contextmanager
    def recorded(self) -> Iterator[None]:
        """Wrap the flow's steps. However the block ends, save the outcome and call the webhook.
        A `Failure` is not raised: it becomes the run's `state`."""
        with self.home.lock(run_lock(self.id)), reporting_to_prefect(self.update):
            if promoted := self._finished_promotion():
                log.info("This run has promoted its model, so there is nothing to retry.")
                self.record, self._setup_error = promoted, _EndEarly()
                with suppress(_EndEarly):
                    yield
                return
            try:
                self._begin()
            except Exception as error:
                self._setup_error = error
            try:
                with (
                    forking_from(self._fork_server) as self._fork_server,
                    stoppable(self._flow_run),
                    holding_devices_as(f"run {self.id[:8]}"),
                ):
                    yield
            except _EndEarly:
                pass
            except Exception as error:
                if isinstance(failure := explained(error), Failure):
                    self._end("failed", failure.exit_status, error=str(failure))
                    return
                self._end("failed", 1, error=f"{type(error).__name__}: {error}")
                raise
            except BaseException as interruption:
                self._interrupted(interruption)
                raise
            refused = self.record.gate and not self.record.gate.promoted
            self._end(*(("not-promoted", 3) if refused else ("completed", 0)))

    @property
    def state(self) -> State:
        """The Prefect state for the flow to return, after the `recorded` block."""
        record = self.record
        if record.state == "failed":
            logging.getLogger("prefect.flow_runs").addFilter(_is_not_our_failure)
            return Failed(message=record.error)
        if record.skipped_for:
            return Completed(name="Skipped", message=f"Run {record.skipped_for} is still going.")
        if not record.gate:
            return Completed(message=self.until and f"Stopped after {self.until}.")
        name = "NotPromoted" if record.state == "not-promoted" else "Completed"
        return Completed(name=name, message=record.gate.reason)

    def _perform(self, step: Step[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.update(step=step.name)
        entry, result = run_as_task(self, step, *args, **kwargs)
        self.update(step=None, steps=(*self.record.steps, *([entry] if step.name != "pin" else [])))
        reached_training = any(each.name == "train" for each in self.record.steps)
        if isinstance(result, BadInput) and not reached_training:
            (self.folder / PINS).unlink(missing_ok=True)  # So that Retry reads the corrected files.
        if entry.status == "failed":
            raise result
        log.info("%s: %s (%.1f s)", step.name, entry.status, entry.seconds)
        return result

    def _set_increment_aside(self) -> None:
        """From here on, the run's record, keys and files are those of its full training."""
        self._tracking.finish(self.record)
        self._falls_back, self.record = False, self.record.falling_back()
        del self.latest["train"]
        for name in (VALIDATION, REPORT):
            (self.folder / name).unlink(missing_ok=True)

    def _finished_promotion(self) -> RunRecord | None:
        """This run's record, if an earlier attempt finished and its model was promoted. Another
        would replace that record, and might put the model back in place of a later champion."""
        with suppress(OSError, ValueError, Failure):
            record = read_run(self.home, self.id)
            if record.state in ("completed", "not-promoted") and (
                record.champion_moved
                or ((status := model_status(self.home, record)) and status.by_hand)
            ):
                return record
        return None

    def _begin(self) -> None:
        is_retry = (self.folder / "record.json").exists()
        if is_retry:
            ui.clear()
        if set(self._flow_run.tags) & set(ui.DECISIONS):
            ui.tag()
        self._conceal_parameters()
        self.request = with_settings(self.request, revealed(self._settings_text))
        options = self.request.model_dump(mode="json") | {"until": self.until}
        self.record = self.record.but(request=options)
        if earlier_id := self.id if is_retry else self.record.resumes:
            self._resume_from(earlier_id, is_retry)
        self.update()
        stopping.close_dead_runs(self.home)
        if self._flow_run.auto_scheduled and not is_retry:
            # Under a lock, since after a reboot all the missed scheduled runs start at once.
            with self.home.lock("admission"):
                track = resolve_in(self.home, self.request, self.record.folder).track
                going = self._active_run_on(track)
                self.update(line=track, skipped_for=going and going.id)
            if self.resolved and going:  # Resolving records the settings.
                if cause := held_up(self.home, going):
                    raise Failure(f"This scheduled run is lost, as run {going.id[:8]} {cause}.")
                raise _EndEarly

    def _conceal_parameters(self) -> None:
        """Prefect shows what was typed into its form, which may be a URL with a secret."""
        typed = self._flow_run.parameters
        ours = {name: typed[name] for name in (*Request.model_fields, "settings") if name in typed}
        if (hidden := concealed(ours)) != ours:
            keep_originals(self.home.root, hidden)
            with ignoring_server_errors, get_client(sync_client=True) as client:
                client.update_flow_run(self._flow_run.id, parameters=typed | hidden)

    def _resume_from(self, earlier_id: str, is_retry: bool) -> None:
        """Inherit an earlier attempt's folder, cache keys and pinned versions."""
        self._earlier = earlier = find_run(self.home, earlier_id)
        if earlier.folder and not earlier.folder.exists():
            self.move = (earlier.folder, start_folder())
            self.request = Request(**moved(self.request.model_dump(), *self.move))
            self.record = self.record.but(request=moved(self.record.request, *self.move))
        else:
            self.record = self.record.but(folder=earlier.folder or self.record.folder)
        self._keys = RunKeys.of(self.home, earlier.id)
        self._keys.store(self.home, self.id)
        if not is_retry:
            with suppress(FileNotFoundError):
                shutil.copy(self.home.runs / earlier.id / PINS, self.folder / PINS)

    def _active_run_on(self, track: str) -> RunRecord | None:
        """Another run that is yet to do what a scheduled one would."""
        for other in all_runs(self.home):
            will_resume = other.resumable_by and self.record.resumable_by
            competes = other.line == track and other.id != self.id and not other.skipped_for
            if competes and not other.is_partial and (other.state == "running" or will_resume):
                return other
        return None

    def _earlier_name(self) -> str:
        """The name of a recipe that cannot be read: what its file held at its last run."""
        file = self.request.recipe
        same = (run for run in all_runs(self.home) if run.request.get("recipe") == file)
        names = (run.recipe for run in same if run.settings and not run.request["overrides"])
        return next(names, self.record.recipe)

    def _interrupted(self, cause: BaseException) -> None:
        """Record a timeout, cancellation, pause or crash. Cancel and Pause raise `Stopped`."""
        if isinstance(cause, asyncio.CancelledError):
            self._end("failed", 1, error="The run timed out.", interrupted="cancelled")
        elif isinstance(cause, KeyboardInterrupt):
            raise StoppedByKeyboard(self.id, self._cancelled()) from None
        elif state := getattr(cause, "state", None) or requested_stop(self._flow_run):
            if stopping.is_pause(state):
                log.info("%s %s", stopping.PAUSED, stopping.AFTER_THE_TIMEOUT)
                self._end("failed", 1, error=stopping.PAUSED, interrupted="cancelled")
            else:
                state = self._cancelled(state)
            raise Stopped(self.id, state) from None
        else:
            if not self.record.resumable_by:  # Otherwise `sft serve` finds it dead, and resumes it.
                self._end("failed", 1, error="The run was told to stop.", interrupted="crashed")
            if isinstance(cause, Stopped):  # No one cancelled, so Prefect handles it as a crash.
                signal.raise_signal(signal.SIGTERM)

    def _cancelled(self, asked: State | None = None) -> State:
        self._end("failed", 1, error=stopping.CANCELLED, interrupted="cancelled")
        cancelled: State = Cancelled(message=self.record.error)
        if not (asked and (asked.is_cancelled() or is_left_to_runner(self._flow_run, asked))):
            with ignoring_server_errors:
                stopping.set_state(self.id, cancelled)
        return cancelled

    def _end(self, state: str, exit_status: int, **fields: Any) -> None:
        if not self.record.settings:
            fields["recipe"] = self._earlier_name()
        self.record = self.record.ending(state, exit_status, resumable_by=None, **fields)
        try:
            self.record.store(self.home)
        except OSError as error:
            log.error("The run's record cannot be written: %s", error)
        send_message(self.home, self.record)
        self._tracking.finish(self.record)
        if self.record.outcome in ui.DECISIONS:
            side_run = [ui.SIDE_RUN] if side_run_note(self.home, self.record) else []
            ui.tag(self.record.outcome, *side_run)
        try:
            if freed := sum(each.bytes for each in collect_garbage(self.home, wait=False)):
                log.info(f"Deleted {freed / 1e6:,.1f} MB that no recent run needs")
        except (OSError, Failure) as error:
            log.warning("Old outputs were not deleted: %s", error)


def _is_not_our_failure(record: logging.LogRecord) -> bool:
    """A log filter: under a runner, Prefect raises our Failed state and logs a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], FailedRun))
