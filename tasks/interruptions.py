"""Runs that are cancelled or killed: keeping the store's account and Prefect's the same.

A run is dead when nobody holds its lock. That needs no heartbeat, and still tells after a reboot.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from datetime import UTC, datetime
from uuid import UUID

from prefect import get_client
from prefect.client.schemas import FlowRun
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed, State

from sft_core.operations.notify import tell
from sft_core.store.home import Home
from sft_core.store.runs import all_runs, life_of, read_run
from tasks.reporting import unheard

_SECONDS_BETWEEN_LOOKS = 3


def state_of(run_id: str | UUID) -> State | None:
    """None if this server does not know the run."""
    with suppress(ObjectNotFound), get_client(sync_client=True) as client:
        return client.read_flow_run(UUID(str(run_id))).state
    return None


def set_state(run_id: str | UUID, state: State) -> None:
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(run_id, state, force=True)


def is_cancelled(run_id: str | UUID) -> bool:
    with unheard:
        state = state_of(run_id)
        return state is not None and (state.is_cancelling() or state.is_cancelled())
    return False


def show_if_cancelled(flow: object, flow_run: FlowRun, state: State) -> None:
    """Prefect's engine calls it a crash when Ctrl-C or the UI stops a run that has no runner."""
    with unheard, suppress(FileNotFoundError):
        if (record := read_run(Home.default(), str(flow_run.id))).interrupted == "cancelled":
            set_state(flow_run.id, Cancelled(message=record.error))


def bury_the_dead(home: Home) -> None:
    """Each gets its end: in its record, in Prefect, and as a message."""
    for dead in (record.id for record in all_runs(home) if record.died_unnoticed):
        # Sharing its own lock keeps a retry from writing the record at the same moment.
        with home.lock("burial"), home.lock_if_free(life_of(dead), shared=True) as is_dead:
            if not is_dead or not (record := read_run(home, dead)).died_unnoticed:
                continue
            if cancelled := is_cancelled(dead):
                error = "The run was cancelled."
                record = record.but(interrupted="cancelled", error=error, resumable_by=None)
            record.but(ended=datetime.now(UTC)).store(home)
            with unheard:
                if (state := state_of(dead)) and (state.is_running() or state.is_cancelling()):
                    set_state(dead, (Cancelled if cancelled else Crashed)(message=record.error))
        tell(home, record)


@contextmanager
def heeding_cancellation(flow_run: FlowRun) -> Iterator[None]:
    """Prefect stops only the runs that a runner or a worker started. `sft run` must look itself."""
    over = threading.Event()

    def watch() -> None:
        while not over.wait(_SECONDS_BETWEEN_LOOKS):
            if is_cancelled(flow_run.id) and not over.is_set():
                os.kill(os.getpid(), signal.SIGTERM)
                return

    if not flow_run.deployment_id:
        threading.Thread(target=copy_context().run, args=[watch], daemon=True).start()
    try:
        yield
    finally:
        over.set()
