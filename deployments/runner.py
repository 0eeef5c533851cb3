"""The process under `sft serve` that starts the flow runs, and resumes those that crash.

It is Prefect's `Runner`, with a thread of ours beside it. The runs share its process group.
"""

import asyncio
import logging
import os
import shlex
import sys
import threading
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import UUID

from prefect import get_client
from prefect.client.schemas import FlowRun, StateType
from prefect.client.schemas.filters import FlowRunFilter
from prefect.runner import Runner
from prefect.states import AwaitingRetry, Cancelled, Crashed, Failed, Scheduled

from deployments import prefect_server
from deployments.deploy import deployment_for
from deployments.schedule_sync import note_changes
from deployments.terminal import print_error, show_progress
from sft_core.base.errors import Failure
from sft_core.host.watchdog import every
from sft_core.operations.notify import send_message
from sft_core.operations.schedules import save_schedules
from sft_core.store import Home
from sft_core.store.runs import RunRecord, all_runs, read_run, run_lock
from tasks.run import SERVED
from tasks.stopping import close_dead_runs, set_state, state_of

log = logging.getLogger("sft_core.serve")

_MAX_CRASHES = 5
_POLL_SECONDS = 2
_SCHEDULES_SECONDS = 3
# The runner also reports a crash, and its report must arrive before the run is scheduled again.
_RESUME_DELAY = timedelta(seconds=5)


def main(demo: bool, recipes: list[str]) -> None:
    home, served = Home.default(), prefect_server.deployable(recipes, demo)
    url = os.environ["PREFECT_API_URL"].removesuffix("/api")
    # A run has its working folder on the import path, where a user's own tasks.py would take the
    # place of ours.
    os.chdir(home.root)
    os.environ[SERVED] = "1"
    runner = Runner(name="sft", pause_on_shutdown=False, query_seconds=2, prefetch_seconds=0)
    server = prefect_server.PrefectServer(url, os.environ["PREFECT_API_AUTH_STRING"])
    note_changes(home, server.post)
    save_schedules(home, list(served.values()), pool=None)
    ids = [runner.add_deployment(deployment_for(home, *each)) for each in served.items()]
    resumer = Resumer(home, ids)  # type: ignore[arg-type]
    resumer.close_orphans()
    threading.Thread(target=resumer.poll_forever, daemon=True).start()

    scheduled_first = sorted(served.values(), key=lambda each: not each.recipe.schedule)
    names = [f"sft/{each.recipe.name}" for each in scheduled_first]
    print(
        f"Serving {', '.join(names)}.\n\n"
        f"  The UI is at {url}. Log in with the line in {home.prefect / 'password'}\n"
        "  To start a run from another terminal:\n\n"
        '    eval "$(sft env)"\n'
        f"    prefect deployment run {shlex.quote(names[0])}\n"
    )
    prefect_server.Address(url=url).save(prefect_server.address_file(home))
    # So that `sft status` knows of a change in the UI, even once the server is down.
    with every(_SCHEDULES_SECONDS, lambda: note_changes(home, server.post)):
        asyncio.run(runner.start())


class Resumer:
    """Resumes the runs that crashed or whose pause is over, on the same data."""

    def __init__(self, home: Home, deployments: Sequence[UUID]) -> None:
        self._home, self._deployments = home, deployments

    def close_orphans(self) -> None:
        """Mark as ended the runs that died with the previous runner, even those with no record."""
        close_dead_runs(self._home)
        for run in self._runs(StateType.PENDING, StateType.RUNNING, StateType.CANCELLING):
            if not self._home.is_locked(run_lock(str(run.id))):
                end = Cancelled if run.state_type == StateType.CANCELLING else Crashed
                set_state(run.id, end(message="`sft serve` was stopped."))

    def poll_forever(self) -> None:
        last_error = None
        while True:
            try:
                self._poll()
                last_error = None
            except Exception as error:  # A full disk or a server error may be temporary.
                if last_error != (last_error := type(error)):
                    log.warning("Cannot look for crashed runs: %s", error)
            time.sleep(_POLL_SECONDS)

    def _poll(self) -> None:
        close_dead_runs(self._home)
        records = all_runs(self._home)
        for run in self._runs(StateType.CRASHED):
            if run.state and datetime.now(UTC) - run.state.timestamp > _RESUME_DELAY:
                self._resume(run, records)
        for record in records:
            if record.resumable_by and record.ended:
                self._update_resumable(record)
        self._end_expired_pauses()

    def _end_expired_pauses(self) -> None:
        """Resume what was paused in the UI, as its dialog says. A flow that has paused itself, as
        for an approval, has a `pause_key`. It fails, as on any server."""
        paused = FlowRunFilter.model_validate({"state": {"type": {"any_": [StateType.PAUSED]}}})
        with get_client(sync_client=True) as client:
            for run in client.read_flow_runs(flow_run_filter=paused):
                pause = run.state and run.state.state_details
                if not (pause and pause.pause_timeout) or pause.pause_timeout > datetime.now(UTC):
                    continue
                if pause.pause_key or not (pause.pause_reschedule and run.deployment_id):
                    set_state(run.id, Failed(message="The flow was paused and never resumed."))
                elif not self._home.is_locked(run_lock(str(run.id))):  # Its process has ended.
                    set_state(run.id, Scheduled(name="Resuming", message="Its pause is over."))

    def _resume(self, run: FlowRun, records: Sequence[RunRecord]) -> None:
        record = next((each for each in records if each.id == str(run.id)), None)
        if record and record.state == "running":
            return
        with get_client(sync_client=True) as client:
            crashes = sum(state.is_crashed() for state in client.read_flow_run_states(run.id))
        if record and (later := _superseding(record, records)):
            set_state(run.id, Cancelled(message=f"Not resumed, as run {later} has finished since."))
        elif crashes < _MAX_CRASHES:
            log.info("Resuming run %s", run.id)
            set_state(run.id, AwaitingRetry(message="Resumed by `sft serve`."))
        else:
            error = f"The run has crashed {crashes} times, and is not resumed again."
            set_state(run.id, Failed(message=error))
            name = Path(run.parameters["recipe"]).stem
            record = record or RunRecord(id=str(run.id), recipe=name, started=datetime.now(UTC))
            record = record.ending("failed", 1, error=error, interrupted=None, resumable_by=None)
            record.store(self._home)
            send_message(self._home, record)

    def _update_resumable(self, record: RunRecord) -> None:
        """Clear `resumable_by` once this run will not be resumed: it makes scheduled runs skip."""
        deployment, state = UUID(record.resumable_by), state_of(record.id)
        is_served = deployment in self._deployments
        if state is None and (successor := self._deployment_named(record.recipe)):
            # Prefect's database was lost, and a flow run cannot be given its old id.
            log.info("Resuming run %s, which Prefect has forgotten, as a new one", record.id)
            with get_client(sync_client=True) as client:
                parameters = record.request | {"resumes": record.id}
                client.create_flow_run_from_deployment(successor, parameters=parameters)
        elif state and is_served and (state.is_crashed() or not state.is_final()):
            return
        with self._home.lock_if_free(run_lock(record.id), shared=True) as is_dead:
            if is_dead and record == read_run(self._home, record.id):
                record.but(resumable_by=None).store(self._home)

    def _deployment_named(self, name: str) -> UUID | None:
        with get_client(sync_client=True) as client:
            names = {client.read_deployment(each).name: each for each in self._deployments}
        return names.get(name)

    def _runs(self, *types: StateType) -> list[FlowRun]:
        wanted = {"deployment_id": {"any_": self._deployments}, "state": {"type": {"any_": types}}}
        with get_client(sync_client=True) as client:
            return client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(wanted))


def _superseding(record: RunRecord, records: Sequence[RunRecord]) -> str | None:
    """The id of a later finished run with the same settings, which makes resuming pointless."""
    for other in records:
        is_same = other.settings == record.settings and other.line == record.line
        has_finished = other.gate and other.state in ("completed", "not-promoted")
        if is_same and has_finished and other.started > record.started:
            return other.id
    return None


if __name__ == "__main__":
    show_progress()
    try:
        main(sys.argv[1] == "True", sys.argv[2:])
    except Failure as failure:
        print_error(str(failure))
