"""python -m deployments.web HOME PORT: `prefect server start`, with our routes added.

One script in Prefect's page puts a banner with the gate's decision on each run, and a page of our
own shows the run's report.
"""

import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID

import uvicorn
from fastapi import APIRouter, Depends, HTTPException
from prefect.server.api.server import create_app
from prefect.server.database import provide_database_interface
from prefect.server.database.configurations import AioSqliteConfiguration
from prefect.server.database.dependencies import set_database_config
from prefect.server.schemas.states import State
from prefect.settings import get_current_settings
from starlette.datastructures import Headers
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from sft_core.base.frozen import Frozen
from sft_core.operations.run_status import model_status, notes_on, side_run_note
from sft_core.store import Home
from sft_core.store.runs import Decision, RunRecord, read_run
from sft_core.store.sweeps import SweepOutcome, outcome_file, page_of, sweep_of
from tasks.stopping import CANCELLED

_STATIC = Path(__file__).with_name("static")
_FILES = {f"/sft/{file.name.removesuffix('.html')}": file for file in _STATIC.iterdir()}
_SCRIPT = '<script type="module" src="/sft/banner.js"></script>'
_NO_CACHE = {"Cache-Control": "no-cache"}

StateOf = Callable[[UUID], Awaitable[State | None]]


class Banner(Frozen):
    """What stands at the top of a run's page in the UI."""

    outcome: str
    """It decides the colour. Only `promoted`, and a sweep's `best`, are green."""
    headline: str
    reason: str | None = None
    """None hides the banner, where it would add nothing to Prefect's own state."""
    details: str = ""
    """What follows the first line of an error, such as sample rows. It may be scrolled."""
    note: str = ""
    """That the run is a side run, and what has become of its model."""
    has_report: bool = False


def main(home: Home, port: int) -> None:
    if isinstance(database := provide_database_interface().database_config, AioSqliteConfiguration):
        set_database_config(_ImmediateTransactions(database.connection_url))
    prefect, settings = create_app(final=True), get_current_settings().server
    # Inside Prefect's API, and so behind its password.
    prefect.api_app.include_router(run_routes(home))  # type: ignore[attr-defined]
    uvicorn.run(
        _with_pages(prefect, Path(settings.ui.static_directory or "", "v2/index.html")),
        host="127.0.0.1",
        port=port,
        log_level=settings.logging_level.lower(),
        timeout_keep_alive=settings.api.keepalive_timeout,
    )


class _ImmediateTransactions(AioSqliteConfiguration):
    """SQLite, where each transaction takes the write lock as it begins, and so waits its turn.

    Prefect's own read first and take it later. SQLite cannot wait then, as what was read may be
    out of date, so it fails at once if anyone else has written. That is a 503, which the UI shows
    as "Unknown error". Prefect's plain reads use no transaction, and still wait for nothing.
    """

    def begin_transaction(self, session: Any, with_for_update: bool = False) -> Any:
        return super().begin_transaction(session, with_for_update=True)


def _with_pages(prefect: ASGIApp, index: Path) -> ASGIApp:
    """Add our pages to Prefect's app. `index` is the HTML that it serves for all of /v2.

    Like Prefect's own files, ours need no password and hold no data. They ask the API for it, with
    the password that the UI's login left in the browser.
    """

    def own_response(scope: Scope) -> Response | None:
        if file := _FILES.get(scope["path"]):
            return FileResponse(file, headers=_NO_CACHE)
        is_page = Headers(scope=scope).get("accept", "").startswith("text/html")
        if is_page and f"{scope['path']}/".startswith("/v2/") and index.exists():
            page = index.read_text(encoding="utf-8").replace("</head>", f"{_SCRIPT}</head>")
            return HTMLResponse(page, headers=_NO_CACHE)
        return None

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        response = own_response(scope) if scope.get("method") == "GET" else None
        await (response or prefect)(scope, receive, send)

    return app


async def _state_in_database(run_id: UUID) -> State | None:
    database = provide_database_interface()
    async with database.session_context() as session:
        run = await session.get(database.FlowRun, run_id)
        return run.state.as_state() if run and run.state else None


def run_routes(home: Home, state_of: StateOf = _state_in_database) -> APIRouter:
    """The API routes that give the banner and the report of a run or a sweep, from the store."""
    router = APIRouter(prefix="/sft/runs")

    @router.get("/{run_id}")
    def banner(run_id: UUID, state: Annotated[State | None, Depends(state_of)]) -> Banner:
        found, report = _banner_and_report(home, str(run_id), state)
        return found.but(has_report=bool(report and report.exists()))

    @router.get("/{run_id}/report")
    def report(run_id: UUID) -> FileResponse:
        if not (file := _banner_and_report(home, str(run_id), None)[1]):
            raise HTTPException(404, "This run has no report, as it has not validated a model.")
        if not file.exists():
            raise HTTPException(404, "This run's report has been deleted, as old ones are.")
        return FileResponse(file, headers={"Cache-Control": "no-store"})

    return router


def _banner_and_report(home: Home, run_id: str, state: State | None) -> tuple[Banner, Path | None]:
    """The report of a sweep's trial is the sweep's page."""
    try:
        record = read_run(home, run_id)
    except FileNotFoundError:
        return _of_sweep(home, run_id, state)
    sweep = sweep_of(home, run_id) if record.is_trial else None
    return _run_banner(home, record, state), page_of(home, sweep.id) if sweep else record.report


def _of_sweep(home: Home, run_id: str, state: State | None) -> tuple[Banner, Path | None]:
    if not (sweep := sweep_of(home, run_id)):
        raise HTTPException(404, f"This server has no record of run {run_id}.")
    if ended := SweepOutcome.at(outcome_file(home, sweep.id, run_id)):
        if ended.outcome == "failed":
            return _failure_banner(ended.headline, ended.reason), None
        banner = Banner(outcome=ended.outcome, headline=ended.headline, reason=ended.reason)
        return banner, page_of(home, sweep.id, run_id)
    if not state or state.is_completed():
        swept = Banner(outcome="completed", headline="Swept", reason="Its page has the trials.")
        return swept, page_of(home, sweep.id)
    reason = "The same `sft sweep` command goes on with it." if state.is_final() else None
    name = state.type.value
    return Banner(outcome=name.lower(), headline=name.capitalize(), reason=reason), None


def _run_banner(home: Home, record: RunRecord, state: State | None) -> Banner:
    """`state` is the run's in Prefect, which is ahead of the record after Pause or Retry."""
    outcome = record.outcome
    plain = Banner(outcome=outcome, headline=outcome.replace("-", " ").capitalize())
    if state and state.is_paused() and state.state_details.pause_reschedule:
        return _paused(state)
    if state and (state.is_scheduled() or state.is_pending()) and record.state == "failed":
        return plain
    if record.interrupted:
        return plain.but(reason=f"{_why_stopped(record, state)} {_way_on(record)}")
    if record.error:
        step = f" at {record.failed_step}" if record.failed_step else ""
        return _failure_banner(f"Failed{step}", record.error).but(note=notes_on(home, record))
    if record.waiting:
        return plain.but(reason=f"For {record.waiting}.")
    if record.skipped_for:
        return plain.but(reason=f"Run {record.skipped_for[:8]} was still going.")
    if record.is_trial and record.state == "completed":
        reason = "It was scored on tuning groups. It faced no gate, and is never promoted."
        return plain.but(headline="A sweep's trial", reason=reason)
    return _decided(home, record, record.decision, plain) if record.decision else plain


def _paused(state: State) -> Banner:
    reason = "Its processes end, and its checkpoints are kept. It resumes when you choose Resume"
    if timeout := state.state_details.pause_timeout:
        otherwise = "and else fails" if state.state_details.pause_key else "or by itself"
        reason += f", {otherwise} at {timeout.astimezone():%Y-%m-%d %H:%M %Z}"
    return Banner(outcome="paused", headline="Paused", reason=f"{reason}.")


def _why_stopped(record: RunRecord, state: State | None) -> str | None:
    """A paused run has no process that could record a Cancel."""
    return CANCELLED if state and state.is_cancelled() else record.error


def _way_on(record: RunRecord) -> str:
    if record.resumable_by:
        return "`sft serve` will resume it."
    return f"`sft resume {record.id[:8]}` goes on from its last checkpoint."


def _decided(home: Home, record: RunRecord, decision: Decision, banner: Banner) -> Banner:
    """The headline says where the model stands today, and the reason what the gate found."""
    # While a run is still going, its headline says nothing of the promotion.
    reason = decision.explanation if record.state == "completed" else decision.reason
    banner = banner.but(reason=reason, note=notes_on(home, record))
    if status := model_status(home, record):
        if status.by_hand and not record.champion_moved:
            said = f"The gate said: {decision.reason}"
            banner = banner.but(outcome="promoted", headline="Promoted by hand", reason=said)
        if status.now == "rolled-back" and decision.verdict != "rolled-back":
            banner = banner.but(outcome="rolled-back", headline="Rolled back")
        if status.now == "replaced" and banner.outcome == "promoted":
            banner = banner.but(outcome="replaced", headline=f"{banner.headline}, since replaced")
    if side_run_note(home, record):
        outcome = "trial" if banner.outcome == "promoted" else banner.outcome
        return banner.but(outcome=outcome, headline=f"Trial: {banner.headline}")
    return banner


def _failure_banner(headline: str, error: str) -> Banner:
    reason, _, details = error.partition("\n")
    return Banner(outcome="failed", headline=headline, reason=reason, details=details)


if __name__ == "__main__":
    main(Home(Path(sys.argv[1])), int(sys.argv[2]))
