"""`sft run`, `sft resume` and `sft sweep`: each runs its flow in this process, and waits.

Prefect is imported only once the settings have been checked, so that a mistake is told at once.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from httpx import HTTPError

from sft_core.base.errors import BadInput, Failure
from sft_core.base.locations import moved
from sft_core.base.private_urls import concealed
from sft_core.config.recipe import Request, start_folder, with_settings
from sft_core.config.steps import ALL_STEPS, reaches
from sft_core.experiments.results import SweepResult
from sft_core.experiments.sweep import Sweep, Tries
from sft_core.host import slurm
from sft_core.pipeline import preflight
from sft_core.pipeline.tracks import resolve_in
from sft_core.store import Home
from sft_core.store.runs import RunRecord, all_runs, find_run, read_run

log = logging.getLogger("sft_core.run")


def run_here(
    request: Request, until: str | None, resumes: str | None = None, folder: Path | None = None
) -> RunRecord:
    request = with_settings(request)
    # The flow checks these too, but starting a server first would take ten seconds to say so.
    home = Home.default()
    recipe = resolve_in(home, request, folder).recipe
    if until not in (None, *ALL_STEPS):
        raise BadInput(f"There is no step {until!r}. The steps are {', '.join(ALL_STEPS)}.")
    if reaches(until, "train"):
        preflight.check_machine(recipe)
    if not resumes and (earlier := _before_the_requeue(home, request, until)):
        log.info("Slurm has requeued this job, so run %s is resumed", earlier.id[:8])
        resumes = earlier.id
    log.info("%s: %s on %s", recipe.name, recipe.model.name, ", ".join(recipe.data.locations))

    from flows.pipeline import sft
    from tasks.stopping import Stopped

    with _with_a_server(home):
        try:
            state = sft(**request.model_dump(), until=until, resumes=resumes, return_state=True)
        except Stopped as stop:
            if isinstance(stop, KeyboardInterrupt):
                raise
            return read_run(home, stop.run_id)
    run_id = str(state.state_details.flow_run_id)
    if not (home.runs / run_id / "record.json").exists():
        raise Failure(state.message or "The run left no record.")
    return read_run(home, run_id)


def resume_here(run: str) -> RunRecord:
    earlier = find_run(Home.default(), run)
    if earlier.state == "running":
        raise BadInput(f"Run {earlier.id[:8]} is still going.")
    if not earlier.request:
        raise BadInput(f"Run {earlier.id[:8]} did not record its options. Start it with `sft run`.")
    options = dict(earlier.request)
    until = options.pop("until")
    if earlier.folder and not earlier.folder.exists():  # The project has moved, perhaps to here.
        options = moved(options, earlier.folder, start_folder())
        return run_here(Request(**options), until, earlier.id)
    return run_here(Request(**options), until, earlier.id, earlier.folder)


def sweep_here(request: Request, tries: Tries) -> SweepResult:
    home = Home.default()
    sweep = Sweep(home, with_settings(request), tries)

    from prefect.states import Cancelled

    from flows.sweep import run_sweep
    from tasks.stopping import CANCELLED, Stopped, set_state
    from tasks.ui import ignoring_server_errors

    with _with_a_server(home):
        try:
            return run_sweep(sweep, request.recipe, concealed(dict(tries)))
        except Stopped as stop:
            with ignoring_server_errors:
                set_state(stop.run_id, Cancelled(message=CANCELLED))
            if isinstance(stop, KeyboardInterrupt):
                raise
            raise Failure("The sweep was stopped. The same command goes on with it.") from None


def _before_the_requeue(home: Home, request: Request, until: str | None) -> RunRecord | None:
    """The run that this very command began, in an earlier life of the same Slurm job."""
    asked = request.model_dump(mode="json") | {"until": until}
    runs = all_runs(home) if slurm.is_requeued() else []
    return next((it for it in runs if it.slurm_job == slurm.job_id() and it.request == asked), None)


@contextmanager
def _with_a_server(home: Home) -> Iterator[None]:
    """For a flow that runs in this process, and leaves the standard output to its caller."""
    from deployments.connection import any_server

    for handler in logging.getLogger().handlers:  # Prefect's console would repeat our messages.
        handler.addFilter(_is_task_traceback)
    with redirect_stdout(sys.stderr), any_server(home):
        try:
            yield
        except HTTPError as error:
            raise Failure(
                f"The Prefect server stopped answering ({type(error).__name__}). Finished steps "
                "are kept, and `sft runs` shows how far the run came."
            ) from None


def _is_task_traceback(record: logging.LogRecord) -> bool:
    """Whether Prefect is logging a bug in a step, which its console should still show."""
    return bool(record.exc_info and record.exc_info[0]) and record.name == "prefect.task_runs"
