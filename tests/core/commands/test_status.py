import os
import threading
from datetime import UTC, datetime, timedelta

import pytest

from deployments.terminal import print_statuses
from sft_core.commands.status import statuses
from sft_core.config.recipe import Request, resolve
from sft_core.operations import progress
from sft_core.operations.schedules import InPrefect, note_change, save_schedules
from sft_core.store.home import Home
from sft_core.store.runs import RunKeys, RunRecord, run_lock
from tests.support.commands import wait_for

NIGHT = (datetime.now(UTC) + timedelta(days=1)).replace(hour=2, minute=0, second=0, microsecond=0)


@pytest.fixture
def served(tmp_path):
    save_schedules(home := Home(tmp_path), [resolve(Request(recipe="cot-verify"))], pool=None)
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
    with served.lock(run_lock("a")):
        assert statuses(served, NIGHT)[0].last_run.outcome == "running"

    [status] = statuses(served, NIGHT)
    assert (status.last_run.outcome, status.healthy) == ("crashed", False)


@pytest.fixture
def going(tmp_path):
    """A run that is alive. `minutes_later` gives its status, if nothing is written until then."""
    home, now = Home(tmp_path), datetime.now(UTC)

    def minutes_later(minutes, **fields):
        night(started=now, step="download", **fields).store(home)
        return statuses(home, now + timedelta(minutes=minutes))[0]

    with home.lock(run_lock("a")):
        yield home, minutes_later


def test_a_run_that_makes_no_progress_is_unhealthy_though_later_nights_were_skipped(going, capsys):
    home, minutes_later = going
    night(id="b", state="completed", skipped_for="a").store(home)
    print_statuses([late := minutes_later(41)])

    assert minutes_later(39).healthy
    assert (late.healthy, late.stalled.run, late.stalled.step) == (False, "a", "download")
    assert "run a, at download, has made no progress since" in capsys.readouterr().out


def test_a_wait_for_a_device_and_a_slow_step_that_the_recipe_allows_are_healthy(going):
    _, minutes_later = going
    recipe = resolve(Request(recipe="chat", overrides={"train": {"stall_minutes": 120}})).recipe
    patient = {"settings": recipe.model_dump(mode="json")}

    assert minutes_later(24 * 60, waiting="1 free GPU").healthy
    assert minutes_later(129, **patient).healthy and not minutes_later(131, **patient).healthy


def test_a_wait_for_a_server_is_a_stall_that_names_it(going, capsys):
    _, minutes_later = going
    wait = {"waiting": "1 free GPU, held by `sft serve-model`", "blocked": True}
    print_statuses([late := minutes_later(41, **wait)])

    assert minutes_later(39, **wait).healthy and not late.healthy
    assert "held by `sft serve-model`" in capsys.readouterr().out


def test_a_night_lost_to_a_wait_is_a_failure_until_the_run_that_waited_has_ended(going):
    home, minutes_later = going
    night(id="b", state="failed", skipped_for="a", error="It is lost.").store(home)
    lost = minutes_later(1, waiting="1 free GPU")

    assert (lost.healthy, lost.last_run.error) == (False, "It is lost.")
    assert minutes_later(1, state="completed").healthy


def test_a_run_that_stops_early_hides_neither_a_failed_nor_a_missed_night(served):
    later = NIGHT + timedelta(hours=1)
    night(id="b", state="completed", started=later, request={"until": "tokenize"}).store(served)
    assert statuses(served, later)[0].overdue

    night(state="failed").store(served)
    [status] = statuses(served, later)
    assert (status.healthy, status.last_run.id) == (False, "a")


def test_a_paused_schedule_is_never_overdue_and_stays_paused_when_served_again(served, capsys):
    note_change(served, "cot-verify", InPrefect(paused=True))
    save_schedules(served, [resolve(Request(recipe="cot-verify"))], pool=None)
    print_statuses(found := statuses(served, NIGHT + timedelta(days=9)))

    assert (found[0].paused, found[0].next_run, found[0].healthy) == (True, None, True)
    assert "next run  Paused" in capsys.readouterr().out


def test_a_workers_beat_is_progress(going):
    home, minutes_later = going
    RunKeys(used=("key",)).store(home, "a")
    (heartbeat := home.work("key") / "worker-0/beat").parent.mkdir(parents=True)
    heartbeat.touch()
    os.utime(heartbeat, (heartbeat.stat().st_mtime + 9 * 3600,) * 2)

    assert minutes_later(9 * 60 + 39).healthy and not minutes_later(9 * 60 + 41).healthy


def test_a_step_that_moves_bytes_shows_progress_and_one_that_hangs_does_not(tmp_path, monkeypatch):
    looks, has_moved = [], progress.Activity.has_moved
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LOOKS", 0.05)
    monkeypatch.setattr(
        progress.Activity, "has_moved", lambda self: looks.append(1) or has_moved(self)
    )
    (sign := tmp_path / "runs/a/progress").parent.mkdir(parents=True)
    over = threading.Event()

    def keep_busy():  # As Prefect's threads do, whatever becomes of the step.
        while not over.wait(0.01):
            (tmp_path / "noise").write_bytes(bytes(1 << 14))

    threading.Thread(target=keep_busy, daemon=True).start()
    with progress.showing_progress(Home(tmp_path), "a"):
        sign.unlink()
        wait_for(lambda: len(looks) > 10, every=0.05)
        hung = sign.exists()
        (tmp_path / "download").write_bytes(bytes(1 << 20))
        wait_for(sign.exists, 30, every=0.05)
    over.set()

    assert not hung


def test_a_line_says_what_it_trains(served):
    recipe = resolve(Request(recipe="cot-verify")).recipe
    night(settings=recipe.model_dump(mode="json")).store(served)

    assert statuses(served, NIGHT)[0].sources == (recipe.model.name, *recipe.data.path)
