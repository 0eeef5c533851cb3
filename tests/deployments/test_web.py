"""The routes behind the banner on a run's page."""

from datetime import UTC, datetime
from uuid import uuid4

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from deployments.web.runs import run_routes
from sft_core.store.home import Home
from sft_core.store.runs import Decision, RunRecord, StepRecord

PASSED = Decision(
    promoted=True, verdict="promoted", reason="Promoted: it is better.", metric="accuracy", groups=9
)
SAME = PASSED.but(verdict="unchanged", reason="It is the champion.")
WORSE = PASSED.but(promoted=False, verdict="worse", reason="Worse: it lost.")
PUBLISHED = (StepRecord(name="publish", status="ran"),)


@pytest.fixture
def ask(tmp_path):
    home, app = Home(tmp_path), FastAPI()
    app.include_router(run_routes(home))

    def ask(route="", state="completed", **fields):
        started = datetime.now(UTC)
        record = RunRecord(id=str(uuid4()), recipe="r", started=started, state=state, **fields)
        record.store(home)
        return TestClient(app).get(f"/sft/runs/{record.id}{route}")

    return ask


@pytest.mark.parametrize(
    ("fields", "headline", "reason"),
    [
        ({"gate": PASSED, "steps": PUBLISHED}, "Promoted", "It is better."),
        ({"gate": PASSED}, "Would be promoted", "It is better."),
        ({"gate": SAME, "steps": PUBLISHED}, "Unchanged", "It is the champion."),
        ({"gate": WORSE, "state": "not-promoted"}, "Not promoted", "Worse: it lost."),
        ({"gate": PASSED, "state": "failed", "interrupted": "cancelled"}, "Cancelled", None),
    ],
)
def test_each_outcome_has_its_own_banner(ask, fields, headline, reason):
    banner = ask(**fields).json()

    assert (banner["headline"], banner["reason"]) == (headline, reason)


def test_a_report_that_was_deleted_is_not_offered_and_its_link_says_so(ask, tmp_path):
    gone = tmp_path / "report.html"

    assert not ask(report=gone).json()["has_report"]
    assert "deleted" in ask("/report", report=gone).json()["detail"]
