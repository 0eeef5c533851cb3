"""The routes behind the banner on a run's page, and the pages of experiments on a phone."""

from datetime import UTC, datetime
from uuid import UUID, uuid4

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from playwright.sync_api import expect
from prefect.server.schemas import states

import sft
from deployments.web.__main__ import run_routes
from sft_core.commands.models import promote, roll_back
from sft_core.config.recipe import Request, resolve
from sft_core.config.settings import KeepSettings
from sft_core.experiments.results import sweep_outcome
from sft_core.experiments.sweep import Sweep
from sft_core.operations.schedules import save_schedules
from sft_core.store.home import Home
from sft_core.store.runs import Decision, RunRecord, StepRecord, read_run
from sft_core.store.sweeps import SweepRecord, outcome_file, page_of
from tests.support.browser import PHONE, browsing
from tests.support.lab import Lab
from tests.support.rows import graded

PASSED = Decision(
    promoted=True, verdict="promoted", reason="Promoted: it is better.", metric="accuracy", groups=9
)
SAME = PASSED.but(verdict="unchanged", reason="It is the champion.")
WORSE = PASSED.but(promoted=False, verdict="worse", reason="Worse: it lost.")
PUBLISHED = (StepRecord(name="publish", status="ran"),)
STOPPED = {"state": "failed", "interrupted": "cancelled", "error": "It was paused."}


def get(home, route, state=None):
    async def state_of(run_id: UUID):
        return state

    (app := FastAPI()).include_router(run_routes(home, state_of))
    return TestClient(app).get(f"/sft/runs/{route}")


@pytest.fixture
def ask(tmp_path):
    def ask(route="", in_prefect=None, **fields):
        record = RunRecord(id=str(uuid4()), recipe="chat", started=datetime.now(UTC))
        record.but(**{"state": "completed"} | fields).store(Home(tmp_path))
        return get(Home(tmp_path), record.id + route, in_prefect)

    return ask


@pytest.mark.parametrize(
    ("fields", "headline", "reason"),
    [
        ({"gate": PASSED, "steps": PUBLISHED}, "Promoted", "It is better."),
        ({"gate": PASSED}, "Would be promoted", "It is better."),
        ({"gate": SAME, "steps": PUBLISHED}, "Unchanged", "It is the champion."),
        ({"gate": WORSE, "state": "not-promoted"}, "Not promoted", "Worse: it lost."),
        ({"gate": PASSED, "steps": PUBLISHED, "line": "chat-trial-1"}, "Trial: Promoted", "It is"),
        ({"state": "failed", "error": "Fix it.\n  row 1"}, "Failed", "Fix it."),
        ({"skipped_for": "0123456789"}, "Skipped", "Run 01234567 was still going."),
        (STOPPED | {"gate": PASSED}, "Cancelled", "It was paused. `sft resume "),
        (STOPPED | {"in_prefect": states.Cancelled()}, "Cancelled", "The run was cancelled."),
        (STOPPED | {"in_prefect": states.Suspended()}, "Paused", "Its processes end"),
    ],
)
def test_each_outcome_has_its_own_banner(ask, fields, headline, reason):
    banner = ask(**fields).json()

    assert banner["headline"] == headline and banner["reason"].startswith(reason)


def test_an_old_failure_is_not_shown_once_retry_has_been_chosen(ask):
    assert ask(state="failed", error="No.", in_prefect=states.Scheduled()).json()["reason"] is None


def test_the_run_of_a_served_demo_is_no_trial(ask, tmp_path):
    save_schedules(Home(tmp_path), [demo := resolve(Request(recipe="chat", demo=True))], None)

    assert ask(gate=PASSED, steps=PUBLISHED, line=demo.track).json()["outcome"] == "promoted"


def test_a_report_that_was_deleted_is_not_offered_and_its_link_says_so(ask, tmp_path):
    gone = tmp_path / "report.html"

    assert not ask(report=gone).json()["has_report"]
    assert "deleted" in ask("/report", report=gone).json()["detail"]


@pytest.fixture(scope="module")
def lab(tmp_path_factory, model_folder):
    """Two runs, of which the first was promoted and the second refused."""
    with Lab(tmp_path_factory.mktemp("pages"), model_folder(), graded(200)) as lab:
        lab.first, lab.second = lab.run(promote=True), lab.run(train={"max_steps": 1})
        first = read_run(lab.home, lab.first)
        first.but(gate=PASSED, steps=(*first.steps[:-1], *PUBLISHED)).store(lab.home)
        read_run(lab.home, lab.second).but(gate=WORSE, state="not-promoted").store(lab.home)
        yield lab


@pytest.fixture(scope="module")
def tie(lab):
    """A sweep of two trials that both learn the task."""
    tries = {"train.learning_rate": [5e-3, 6e-3], "lora.modules": ["all-linear"]}
    sweep = Sweep(lab.home, lab.request(), tries)
    runs = {it.number: lab.run(it.request, pins=sweep.pins_of(it)) for it in sweep.trials}
    return sweep.result(runs)


@pytest.fixture(scope="module")
def phone():
    with browsing() as context:
        (page := context.new_page()).set_viewport_size(PHONE)
        yield page


def assert_in_view(cells):
    assert cells.count()
    for cell in cells.all():
        box = cell.bounding_box()
        assert box["x"] >= 0 and box["x"] + box["width"] <= PHONE["width"], cell.inner_text()


def test_the_banner_says_what_has_become_of_the_model(lab):
    def banners():
        return [get(lab.home, run).json() for run in (lab.first, lab.second)]

    first, second = banners()
    assert (first["outcome"], second["headline"], second["note"]) == (
        "promoted",
        "Not promoted",
        "",
    )

    tag = promote(lab.second, None).tag
    first, second = banners()
    assert first["headline"] == "Promoted, since replaced" and tag in first["note"]
    assert (second["headline"], second["reason"]) == (
        "Promoted by hand",
        f"The gate said: {WORSE.reason}",
    )

    tag = roll_back(lab.request()).tag
    first, second = banners()
    assert first["headline"] == "Promoted" and f"is the champion of mine: {tag}" in first["note"]
    assert second["headline"] == "Rolled back" and tag in second["note"]


def test_a_sweep_and_its_trials_have_a_banner_that_leads_to_its_page(lab, tie):
    parent, trials = str(uuid4()), tuple(each.id for each in tie.runs)
    fields = {"track": "mine", "started": datetime.now(UTC), "keep": KeepSettings()}
    SweepRecord(id=tie.id, flow_run=str(uuid4()), runs=trials, **fields).store(lab.home)
    sweep_outcome(tie).save(outcome_file(lab.home, tie.id, parent))
    page_of(lab.home, tie.id, parent).write_text("As it was then")

    assert get(lab.home, parent).json()["headline"] == "Trials 1 and 2 are tied"
    assert get(lab.home, f"{parent}/report").text == "As it was then"
    assert get(lab.home, trials[0]).json()["headline"] == "A sweep's trial"
    assert get(lab.home, f"{trials[0]}/report").text == tie.page.read_text("utf-8")


def test_on_a_phone_a_sweep_shows_each_trials_standing_and_calls_a_tie_a_tie(phone, tie):
    phone.goto(tie.page.as_uri())

    expect(phone.get_by_role("heading", level=1)).to_have_text("Trials 1 and 2 are tied")
    expect(phone.locator("header")).to_have_class("neutral")
    expect(phone.locator("td", has_text="tied")).to_have_count(2)
    assert_in_view(phone.locator("td:visible"))


def test_on_a_phone_a_comparison_shows_each_difference(phone, lab):
    phone.goto(sft.compare(lab.first, lab.second).page.as_uri())

    assert_in_view(phone.locator("section", has_text="Difference (95%").locator("td"))
    assert phone.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
