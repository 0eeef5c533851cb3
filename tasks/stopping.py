"""Stops a run when Prefect, Ctrl-C or SIGTERM says so, and keeps its record and its state in step.

Prefect by itself stops only a run that a runner or a worker started, and only one that it sees
in the state Cancelling. A paused run goes straight to Cancelled, and its task would run on. And
Prefect reports any stop that it did not make as a crash.

A run that was killed cannot say so. It is known to be dead when nobody holds its file lock, which
needs no heartbeat, and works after a reboot.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from types import FrameType
from uuid import UUID

from prefect import get_client
from prefect.client.schemas import FlowRun
from prefect.context import TaskRunContext
from prefect.exceptions import ObjectNotFound, Pause
from prefect.states import Cancelled, Crashed, State
from prefect.utilities.engine import emit_task_run_state_change_event

from sft_core.operations.notify import send_message
from sft_core.store import Home
from sft_core.store.runs import all_runs, read_run, run_lock
from tasks.ui import ignoring_server_errors

CANCELLED = "The run was cancelled."
PAUSED = "The run was paused, which ends its processes. Its checkpoints are kept."
AFTER_THE_TIMEOUT = (
    "When the pause's timeout passes, the server of `sft serve` resumes the run. Any other server "
    "marks it Failed, and Retry then continues it."
)

_POLL_SECONDS = 2
_GRACE_SECONDS = 30
_RUNNER_HEAD_START = timedelta(seconds=10)


class Stopped(Pause):
    """Raised to stop a run. It is a `Pause`, or Prefect's engines would log "Crash detected!"."""

    def __init__(self, run_id: str, state: State | None = None) -> None:
        super().__init__(f"Run {run_id} was stopped.", state=state)
        self.run_id = run_id


class StoppedByKeyboard(Stopped, KeyboardInterrupt):
    """A stop by Ctrl-C. The flow's caller can catch it as the usual `KeyboardInterrupt`."""


@contextmanager
def stoppable(flow_run: FlowRun) -> Iterator[None]:
    """Raise `Stopped` in the block on SIGTERM or Ctrl-C, or if the run is cancelled or paused."""
    finished, terminating = threading.Event(), False
    asked: State | None = None

    def stop(number: int, _frame: FrameType | None) -> None:
        nonlocal terminating
        if number == signal.SIGTERM and terminating:  # The runner sends one too.
            return
        terminating = True
        stack.callback(_cancel_task())
        kind = StoppedByKeyboard if number == signal.SIGINT else Stopped
        raise kind(str(flow_run.id), asked)

    def watch() -> None:
        nonlocal asked
        while not finished.wait(_POLL_SECONDS):
            asked = requested_stop(flow_run)
            if asked and not is_left_to_runner(flow_run, asked) and not finished.is_set():
                _terminate(flow_run, finished)

    with ExitStack() as stack:
        stack.callback(finished.set)
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, stop))
        threading.Thread(target=copy_context().run, args=[watch], daemon=True).start()
        yield


def _terminate(flow_run: FlowRun, finished: threading.Event) -> None:
    os.kill(os.getpid(), signal.SIGTERM)
    if not finished.wait(_GRACE_SECONDS):
        # The run is stuck in native code, where Python handles no signal. Its children are
        # `guarded`, and die with it. A runner takes any status but 0 for a crash, to be resumed.
        os._exit(0 if flow_run.deployment_id else 1)


def _cancel_task() -> Callable[[], object]:
    """Mark the current task Cancelled, as a `Pause` would leave it Running forever. Returns a
    function that tells the server later, since a signal handler cannot safely do that."""
    context = TaskRunContext.get()
    if not context or not (before := context.task_run.state) or before.is_final():
        return lambda: None
    task_run = context.task_run
    after: State = Cancelled(message="The run was stopped.")
    after.state_details.flow_run_id = task_run.flow_run_id
    after.state_details.task_run_id = task_run.id
    task_run.state, task_run.end_time = after, after.timestamp  # type: ignore[assignment]
    task_run.total_run_time += after.timestamp - before.timestamp
    return lambda: emit_task_run_state_change_event(task_run, before, after)


def requested_stop(flow_run: FlowRun) -> State | None:
    """The run's state in Prefect if it has been cancelled or paused there, and otherwise None."""
    with ignoring_server_errors:
        if state := state_of(flow_run.id):
            return state if _is_cancellation(state) or is_pause(state) else None
        # The flow run was deleted. That cancels a deployment's run, but not `sft run`, which can
        # be stopped from its terminal and should survive the loss of Prefect's database.
        return Cancelled(message=CANCELLED) if flow_run.deployment_id else None
    return None


def is_left_to_runner(flow_run: FlowRun, state: State) -> bool:
    """Whether to let the runner or worker handle a recent Cancel, to avoid cancelling twice."""
    is_fresh = abs(datetime.now(UTC) - state.timestamp) < _RUNNER_HEAD_START
    return bool(flow_run.deployment_id) and state.is_cancelling() and is_fresh


def close_dead_runs(home: Home) -> None:
    """Mark each run whose process died as ended, in its record and in Prefect, and notify."""
    for dead in (record.id for record in all_runs(home) if record.died_unnoticed):
        # One process closes it at a time, and the run's lock keeps a retry from writing meanwhile.
        with home.lock("burial"), home.lock_if_free(run_lock(dead), shared=True) as is_dead:
            if not is_dead or not (record := read_run(home, dead)).died_unnoticed:
                continue
            state = None
            with ignoring_server_errors:
                state = state_of(dead)
            if state and (_is_cancellation(state) or state.is_paused()):
                error = PAUSED if state.is_paused() else CANCELLED
                record = record.but(interrupted="cancelled", error=error, resumable_by=None)
            record.but(ended=datetime.now(UTC)).store(home)
            if state and (state.is_running() or state.is_cancelling()):
                end = Cancelled if state.is_cancelling() else Crashed
                with ignoring_server_errors:
                    set_state(dead, end(message=record.error))
        send_message(home, record)


def state_of(run_id: str | UUID) -> State | None:
    """The run's state in Prefect, or None if this server does not know the run."""
    with suppress(ObjectNotFound), get_client(sync_client=True) as client:
        return client.read_flow_run(UUID(str(run_id))).state
    return None


def set_state(run_id: str | UUID, state: State) -> None:
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(run_id, state, force=True)


def is_pause(state: State) -> bool:
    """Whether a live run was paused: it is Paused, or has since been resumed (Scheduled) or timed
    out (Failed). A flow waiting in `pause_flow_run` does not count, as it needs its process."""
    is_suspended = state.is_paused() and state.state_details.pause_reschedule
    return bool(is_suspended) or state.is_scheduled() or state.is_failed()


def _is_cancellation(state: State) -> bool:
    return state.is_cancelling() or state.is_cancelled()
