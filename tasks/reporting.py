"""Forwards `sft_core`'s log to the Prefect UI, as messages, a progress bar and a Waiting state."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from prefect import get_client, get_run_logger
from prefect.exceptions import MissingContextError
from prefect.runtime import flow_run
from prefect.states import Running, State

from tasks.artifacts import show_progress
from tasks.server_errors import ignoring_server_errors


class _ToPrefect(logging.Handler):
    def __init__(self, update_record: Callable[..., None]) -> None:
        super().__init__()
        self._update_record = update_record

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        with suppress(MissingContextError):
            get_run_logger().log(record.levelno, "%s", message)
        if (progress := getattr(record, "progress", None)) is not None:
            show_progress(progress, message)
        if (what := getattr(record, "waiting", None)) is not None:
            self._update_record(waiting=what or None, blocked=getattr(record, "blocked", False))
            with ignoring_server_errors, get_client(sync_client=True) as client:
                if (state := client.read_flow_run(flow_run.id).state) and state.is_running():
                    shown: State = Running(name="Waiting", message=message) if what else Running()
                    client.set_flow_run_state(flow_run.id, shown, force=True)


@contextmanager
def reporting_to_prefect(update_record: Callable[..., None]) -> Iterator[None]:
    core, handler = logging.getLogger("sft_core"), _ToPrefect(update_record)
    core.setLevel(logging.INFO)
    core.propagate = False
    core.addHandler(handler)
    try:
        yield
    finally:
        core.removeHandler(handler)
