"""The API routes that give the banner and the report of a run or a sweep, read from the store."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated
from uuid import UUID

from fastapi import APIRouter, Depends, HTTPException
from fastapi.responses import FileResponse
from prefect.server.database import provide_database_interface
from prefect.server.schemas.states import State

from deployments.web.banners import Banner, failure_banner, run_banner
from sft_core.store import Home
from sft_core.store.runs import read_run
from sft_core.store.sweeps import SweepOutcome, outcome_file, page_of, sweep_of

StateOf = Callable[[UUID], Awaitable[State | None]]


async def state_in_database(run_id: UUID) -> State | None:
    database = provide_database_interface()
    async with database.session_context() as session:
        run = await session.get(database.FlowRun, run_id)
        return run.state.as_state() if run and run.state else None


def run_routes(home: Home, state_of: StateOf = state_in_database) -> APIRouter:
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
    sweep = sweep_of(home, run_id) if record.is_tuning else None
    return run_banner(home, record, state), page_of(home, sweep.id) if sweep else record.report


def _of_sweep(home: Home, run_id: str, state: State | None) -> tuple[Banner, Path | None]:
    if not (sweep := sweep_of(home, run_id)):
        raise HTTPException(404, f"This server has no record of run {run_id}.")
    if ended := SweepOutcome.at(outcome_file(home, sweep.id, run_id)):
        if ended.outcome == "failed":
            return failure_banner(ended.headline, ended.reason), None
        banner = Banner(outcome=ended.outcome, headline=ended.headline, reason=ended.reason)
        return banner, page_of(home, sweep.id, run_id)
    if not state or state.is_completed():
        swept = Banner(outcome="completed", headline="Swept", reason="Its page has the trials.")
        return swept, page_of(home, sweep.id)
    reason = "The same `sft sweep` command goes on with it." if state.is_final() else None
    name = state.type.value
    return Banner(outcome=name.lower(), headline=name.capitalize(), reason=reason), None
