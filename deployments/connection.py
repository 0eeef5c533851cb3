"""Points this process's Prefect client at a server."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from prefect import get_client
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    PREFECT_UI_URL,
    get_current_settings,
    temporary_settings,
)

from deployments import server as servers
from deployments.server import Server
from sft_core.base.errors import BadInput, Failure
from sft_core.host.processes import free_port
from sft_core.store.home import Home

log = logging.getLogger("sft_core.server")

_SETTLE_SECONDS = 10


@contextmanager
def connected_to(server: Server, shown_at: str | None = None) -> Iterator[None]:
    with temporary_settings({
        PREFECT_API_URL: f"{server.url}/api",
        PREFECT_API_AUTH_STRING: server.login,
        PREFECT_UI_URL: servers.ui_of(shown_at or server.url),
    }):  # fmt: skip
        yield


@contextmanager
def lasting_server(home: Home) -> Iterator[None]:
    """The user's own server, or else the one of `sft serve`."""
    if url := get_current_settings().api.url:
        try:
            # Every server has this route and guards it, which is not so of /admin/version.
            get_client(sync_client=True).read_flows(limit=1)
        except Exception as error:
            raise Failure(
                f"The Prefect server at {url} cannot be used ({str(error).splitlines()[0]}). "
                "Start it, check PREFECT_API_AUTH_STRING or PREFECT_API_KEY, or unset "
                "PREFECT_API_URL."
            ) from None
        yield
    elif home.is_locked(servers.SERVING):
        with connected_to(servers.await_served(home)):
            yield
    else:
        raise BadInput("There is no Prefect server. Set PREFECT_API_URL to that of your own.")


@contextmanager
def any_server(home: Home) -> Iterator[None]:
    """A lasting one if there is one; else one for the length of the block."""
    if get_current_settings().api.url or home.is_locked(servers.SERVING):
        with lasting_server(home):
            yield
        return
    log.info("Starting a Prefect server for this run. `sft serve` keeps one up, with a UI.")
    # It has no UI, so links go to where `sft serve` would show the same database.
    ui = f"http://127.0.0.1:{servers.DEFAULT_PORT}"
    with servers.running(home, free_port(), for_one_run=True) as server, connected_to(server, ui):
        try:
            yield
        finally:
            _let_records_arrive()


def _let_records_arrive() -> None:
    """Logs and task states travel in the background, and would be lost with the server."""
    APILogWorker.drain_all(timeout=_SETTLE_SECONDS)
    EventsWorker.drain_all(timeout=_SETTLE_SECONDS)
