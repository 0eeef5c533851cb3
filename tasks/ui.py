"""What a run shows in the Prefect UI: its log, progress bars, artifacts, and outcome as a tag."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import get_args
from uuid import UUID

from httpx import HTTPError
from prefect import get_client, get_run_logger
from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)
from prefect.client.schemas.filters import ArtifactFilter
from prefect.exceptions import MissingContextError, PrefectException
from prefect.runtime import flow_run, task_run
from prefect.states import Running, State

from sft_core.pipeline.step import Artifact
from sft_core.reports import markdown
from sft_core.reports.sections import Link, Paragraph, Section

DECISIONS = ("promoted", "unchanged", "would-be-promoted", "not-promoted")
"""The outcomes shown as tags. They are not state names, which users' automations depend on."""
SIDE_RUN = "trial"
"""The tag of a side run, beside its decision. Without a decision, that tag is the user's own."""
_BARS: dict[str, Artifact] = {"sample": "sampling", "grade": "grading", "validate": "validating"}
_WITH_A_PAGE: tuple[Artifact, ...] = ("validation-report", "sweep-report")

ignoring_server_errors = suppress(HTTPError, PrefectException)
"""An outage of the Prefect server must not fail a training run."""


@contextmanager
def reporting_to_prefect(update_record: Callable[..., None]) -> Iterator[None]:
    """Forward `sft_core`'s log to the UI, as messages, a progress bar and a Waiting state."""
    core, handler = logging.getLogger("sft_core"), _ToPrefect(update_record)
    core.setLevel(logging.INFO)
    core.propagate = False
    core.addHandler(handler)
    try:
        yield
    finally:
        core.removeHandler(handler)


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


def show(key: Artifact, description: str, report: Sequence[Section]) -> None:
    if key in _WITH_A_PAGE and (link := _report_link()):
        report = [Paragraph(Link("Open the full report", link)), *report]
    with ignoring_server_errors:
        _delete([key])
        create_markdown_artifact(markdown.render(report), key, description)


def show_progress(share: float, description: str) -> None:
    with ignoring_server_errors:
        key = _BARS.get(task_run.task_name, "training")
        if bars := _ids([key]):
            update_progress_artifact(bars[0], 100 * share, description)
        else:
            create_progress_artifact(100 * share, key, description)


def tag(*tags: str) -> None:
    """Replace our tags on the run. Retry and "Copy to new run" carry the old ones over."""
    with ignoring_server_errors, get_client(sync_client=True) as client:
        before = client.read_flow_run(flow_run.id).tags
        ours = {*DECISIONS, SIDE_RUN} if set(before) & set(DECISIONS) else set(tags)
        others = [each for each in before if each not in ours]
        client.update_flow_run(flow_run.id, tags=[*tags, *others])


def clear() -> None:
    """Delete the artifacts of an earlier attempt at this run."""
    with ignoring_server_errors:
        _delete(get_args(Artifact))


def _report_link() -> str | None:
    """The link to the run's HTML report, or None if the server lacks sft's routes. The link has
    no host or port, so that it works through an SSH tunnel."""
    with ignoring_server_errors, get_client(sync_client=True) as client:
        client.request("GET", f"/sft/runs/{flow_run.id}")  # type: ignore[arg-type]
        return f"/sft/report?run={flow_run.id}"
    return None


def _ids(keys: Sequence[Artifact]) -> list[UUID]:
    wanted = {"flow_run_id": {"any_": [flow_run.id]}, "key": {"any_": keys}}
    with get_client(sync_client=True) as client:
        found = client.read_artifacts(artifact_filter=ArtifactFilter.model_validate(wanted))
    return [each.id for each in found]


def _delete(keys: Sequence[Artifact]) -> None:
    with get_client(sync_client=True) as client:
        for each in _ids(keys):
            client.delete_artifact(each)
