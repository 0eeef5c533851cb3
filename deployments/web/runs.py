"""The API routes that give a run's decision and its report, read from the store."""

from typing import Self
from uuid import UUID

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse

from sft_core.base.frozen import Frozen
from sft_core.store import Home
from sft_core.store.runs import RunRecord, read_run


class Banner(Frozen):
    """The banner at the top of a run's page in the Prefect UI."""

    outcome: str
    headline: str
    reason: str | None
    """None hides the banner, where it would add nothing to Prefect's own state."""
    has_report: bool

    @classmethod
    def of(cls, record: RunRecord) -> Self:
        headline = record.outcome.replace("-", " ").capitalize()
        failed = next((step.name for step in record.steps if step.status == "failed"), None)
        reason = None
        if record.outcome == "failed":
            headline, reason = headline + (f" at {failed}" if failed else ""), record.error
        elif record.decision and not record.interrupted:
            reason = record.decision.reason
            if reason.startswith(f"{headline}: "):
                reason = reason.removeprefix(f"{headline}: ")
                reason = reason[0].upper() + reason[1:]
        has_report = bool(record.report and record.report.exists())
        return cls(outcome=record.outcome, headline=headline, reason=reason, has_report=has_report)


def run_routes(home: Home) -> APIRouter:
    router = APIRouter(prefix="/sft/runs")

    def record_of(run_id: UUID) -> RunRecord:
        try:
            return read_run(home, str(run_id))
        except FileNotFoundError:
            raise HTTPException(404, f"This server has no record of run {run_id}.") from None

    @router.get("/{run_id}")
    def banner(run_id: UUID) -> Banner:
        return Banner.of(record_of(run_id))

    @router.get("/{run_id}/report")
    def report(run_id: UUID) -> FileResponse:
        if not (file := record_of(run_id).report):
            raise HTTPException(404, "This run has no report, as it has not validated a model.")
        if not file.exists():
            raise HTTPException(404, "This run's report has been deleted, as old ones are.")
        return FileResponse(file, headers={"Cache-Control": "no-store"})

    return router
