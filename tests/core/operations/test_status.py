from datetime import UTC, datetime, timedelta

import pytest

from sft_core.operations.schedules import expect
from sft_core.operations.status import statuses
from sft_core.recipe import Request, resolve
from sft_core.store.home import Home
from sft_core.store.runs import RunRecord, life_of

NIGHT = (datetime.now(UTC) + timedelta(days=1)).replace(hour=2, minute=0, second=0, microsecond=0)


@pytest.fixture
def served(tmp_path):
    expect(home := Home(tmp_path), [resolve(Request(recipe="cot-verify"))], pool=None)
    return home


def night(**fields):
    return RunRecord(id="a", recipe="cot-verify", line="cot-verify", started=NIGHT).but(**fields)


@pytest.mark.parametrize(
    ("state", "minutes_later", "overdue", "healthy"),
    [
        ("completed", 60, False, True),
        ("not-promoted", 60, False, True),
        ("failed", 60, False, False),
        ("completed", 24 * 60 + 5, False, True),
        ("completed", 24 * 60 + 15, True, False),
    ],
)
def test_a_failed_or_a_missed_night_is_unhealthy(served, state, minutes_later, overdue, healthy):
    night(state=state).store(served)
    [status] = statuses(served, NIGHT + timedelta(minutes=minutes_later))

    assert (status.overdue, status.healthy) == (overdue, healthy)
    assert status.next_run == NIGHT + timedelta(days=2 if minutes_later == 24 * 60 + 5 else 1)


def test_a_schedule_that_never_started_a_run_becomes_overdue(served):
    assert not statuses(served, NIGHT + timedelta(hours=1))[0].healthy


def test_a_run_is_running_only_while_its_process_lives(served):
    night().store(served)
    with served.lock(life_of("a")):
        assert statuses(served, NIGHT)[0].last_run.outcome == "running"

    [status] = statuses(served, NIGHT)
    assert (status.last_run.outcome, status.healthy) == ("crashed", False)


def test_a_line_says_what_it_trains(served):
    recipe = resolve(Request(recipe="cot-verify")).recipe
    night(settings=recipe.model_dump(mode="json")).store(served)

    assert statuses(served, NIGHT)[0].sources == (recipe.model.name, *recipe.data.path)
