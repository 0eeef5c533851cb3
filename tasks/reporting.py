"""Shows in the Prefect UI what the core logs: its lines, and a progress bar where they have one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from httpx import HTTPError
from prefect import get_run_logger
from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)
from prefect.exceptions import PrefectException

# A server that is restarting must not cost a training.
_unheard = suppress(HTTPError, PrefectException)


class _ToPrefect(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._logger = get_run_logger()
        self._bar: Any = None

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        self._logger.log(record.levelno, "%s", message)
        if (progress := getattr(record, "progress", None)) is not None:
            with _unheard:
                if self._bar:
                    update_progress_artifact(self._bar, 100 * progress, description=message)
                else:
                    self._bar = create_progress_artifact(100 * progress, "training", message)


@contextmanager
def reporting_to_prefect() -> Iterator[None]:
    core, handler = logging.getLogger("sft_core"), _ToPrefect()
    core.setLevel(logging.INFO)
    core.propagate = False
    core.addHandler(handler)
    try:
        yield
    finally:
        core.removeHandler(handler)


def show(key: str, description: str, markdown: str) -> None:
    with _unheard:
        create_markdown_artifact(markdown, key, description)
