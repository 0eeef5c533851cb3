"""Points this process's Prefect client at a server."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from prefect import get_client
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import get_current_settings, temporary_settings

from deployments import prefect_server
from deployments.prefect_server import PrefectServer
from sft_core.base.errors import BadInput, Failure
from sft_core.host import slurm
from sft_core.host.processes import free_port, scratch_folder
from sft_core.store import Home

log = logging.getLogger("sft_core.server")

_FLUSH_SECONDS = 10


def _connected_to(
    server: PrefectServer, links_to: str | None = None
) -> AbstractContextManager[object]:
    api, ui = f"{server.url}/api", prefect_server.ui_of(links_to or server.url)
    return temporary_settings({"api.url": api, "api.auth_string": server.login, "ui_url": ui})


@contextmanager
def lasting_server(home: Home) -> Iterator[None]:
    """Connect to the user's own Prefect server, or else to that of `sft serve`."""
    if url := get_current_settings().api.url:
        try:
            # Every server has this route and checks the login on it, unlike /admin/version.
            get_client(sync_client=True).read_flows(limit=1)
        except Exception as error:
            raise Failure(
                f"The Prefect server at {url} cannot be used ({str(error).splitlines()[0]}). "
                "Start it, check PREFECT_API_AUTH_STRING or PREFECT_API_KEY, or unset "
                "PREFECT_API_URL."
            ) from None
        yield
    elif home.is_locked(prefect_server.SERVING):
        with _connected_to(prefect_server.await_served(home)):
            yield
    else:
        raise BadInput("There is no Prefect server. Set PREFECT_API_URL to that of your own.")


@contextmanager
def any_server(home: Home) -> Iterator[None]:
    """Like `lasting_server`, but if no server is running, start one just for this block."""
    is_served = not slurm.job_id() and home.is_locked(prefect_server.SERVING)
    if get_current_settings().api.url or is_served:
        with lasting_server(home):
            yield
        return
    log.info("Starting a Prefect server for this run. `sft serve` keeps one up, with a UI.")
    # This server has no UI, so links go to where `sft serve` would show the same database.
    ui = f"http://127.0.0.1:{prefect_server.DEFAULT_PORT}"
    with ExitStack() as stack:
        # Other jobs, and `sft serve`, are on other hosts, which cannot share a SQLite database.
        own = Home(stack.enter_context(scratch_folder())) if slurm.job_id() else home
        started = prefect_server.started_server(own, free_port(), for_one_run=True)
        stack.enter_context(_connected_to(stack.enter_context(started), ui))
        if slurm.job_id():  # Slurm stops the server with the run, which has seconds left to end.
            stack.enter_context(temporary_settings({"client.max_retries": 1}))
        try:
            yield
        finally:
            # Logs and task states are sent in the background. Flush them before the server stops.
            APILogWorker.drain_all(timeout=_FLUSH_SECONDS)
            EventsWorker.drain_all(timeout=_FLUSH_SECONDS)
