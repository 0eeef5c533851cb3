"""Keeps a run's record and its Prefect state in agreement when it is cancelled, paused or killed.

A run is dead when nobody holds its file lock. That needs no heartbeat, and works after reboots.
"""

from contextlib import suppress
from datetime import UTC, datetime
from uuid import UUID

from prefect import get_client
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed, State

from sft_core.operations.notify import send_message
from sft_core.store import Home
from sft_core.store.runs import all_runs, read_run, run_lock
from tasks.server_errors import ignoring_server_errors

CANCELLED = "The run was cancelled."
PAUSED = "The run was paused, which ends its processes. Its checkpoints are kept."
AFTER_THE_TIMEOUT = (
    "When the pause's timeout passes, the server of `sft serve` resumes the run. Any other server "
    "marks it Failed, and Retry then continues it."
)


def state_of(run_id: str | UUID) -> State | None:
    """The run's state in Prefect, or None if this server does not know the run."""
    with suppress(ObjectNotFound), get_client(sync_client=True) as client:
        return client.read_flow_run(UUID(str(run_id))).state
    return None


def set_state(run_id: str | UUID, state: State) -> None:
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(run_id, state, force=True)


def is_cancellation(state: State) -> bool:
    return state.is_cancelling() or state.is_cancelled()


def is_pause(state: State) -> bool:
    """Whether a live run was paused: it is Paused, or has since been resumed (Scheduled) or timed
    out (Failed). A flow waiting in `pause_flow_run` does not count, as it needs its process."""
    is_suspended = state.is_paused() and state.state_details.pause_reschedule
    return bool(is_suspended) or state.is_scheduled() or state.is_failed()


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
            if state and (is_cancellation(state) or state.is_paused()):
                error = PAUSED if state.is_paused() else CANCELLED
                record = record.but(interrupted="cancelled", error=error, resumable_by=None)
            record.but(ended=datetime.now(UTC)).store(home)
            if state and (state.is_running() or state.is_cancelling()):
                end = Cancelled if state.is_cancelling() else Crashed
                with ignoring_server_errors:
                    set_state(dead, end(message=record.error))
        send_message(home, record)
