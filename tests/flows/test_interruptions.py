"""Stopping `sft run`, and runs that meet on one host."""

import json
import signal
import subprocess

import pytest

from sft_core.config.layers import merge
from sft_core.config.settings import TrainSettings
from sft_core.host.devices import reserved, this_host
from sft_core.store.home import Home
from tests.support.commands import QUICK, User, heed_ctrl_c, statuses, wait_for
from tests.support.rows import graded, write_jsonl

TIMED = """
from flows.pipeline import sft
sft.with_options(timeout_seconds=20)("quick.yaml", overrides={"train": {"max_steps": 99999}})
"""
DEAF = """
import ctypes
from prefect import flow
from sft import tasks
from tasks import stopping

stopping._GRACE_SECONDS = 1

@tasks.step()
def stuck(run):
    lock = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(lock)

@flow
def deaf():
    run = tasks.Run(tasks.Request(recipe="quick.yaml"))
    with run.recorded():
        stuck(run)

deaf()
"""


@pytest.fixture(scope="module")
def user(tmp_path_factory, model_folder, webhook):
    user = User(tmp_path_factory.mktemp("interrupted"), **webhook.environment)
    write_jsonl(user.folder / "graded.jsonl", graded(150))
    sources = {"model": {"name": str(model_folder())}, "data": {"path": "graded.jsonl"}}
    server = user.serve(user.recipe("quick", **merge(QUICK, sources)))
    user.environment |= user.exports
    user.standing = len(user.processes())
    yield user
    server.terminate()
    server.wait()


def start(user, *options):
    quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return user.start(
        "sft", "run", "quick.yaml", "--json", *options, **quiet, preexec_fn=heed_ctrl_c
    )


def every_device(user):
    return reserved(Home(user.home), [this_host(TrainSettings())])


@pytest.mark.parametrize(
    ("how", "outcome", "state"),
    [
        (signal.SIGINT, "cancelled", "Cancelled"),
        pytest.param(signal.SIGTERM, "crashed", "Crashed", marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, "crashed", "Crashed", marks=pytest.mark.slow),
        pytest.param("the UI", "cancelled", "Cancelled", marks=pytest.mark.slow),
    ],
)
def test_a_run_that_is_stopped_leaves_no_process_and_says_so(user, webhook, how, outcome, state):
    run = start(user, "--set", "train.max_steps=99999")
    wait_for(lambda: user.processes("training.worker"))
    run_id = user.records()[0].id
    user.set_state(run_id, "CANCELLING") if how == "the UI" else run.send_signal(how)

    assert "Traceback" not in run.communicate()[1] and run.returncode != 0
    wait_for(lambda: len(user.processes()) == user.standing, 10)
    assert wait_for(lambda: webhook.outcomes(run_id), 30) == [outcome]
    wait_for(lambda: user.state_of(run_id) == state, 30)
    if outcome == "cancelled":
        assert "Crash" not in user.finished_log(run_id, state) + str(user.states_of(run_id))
    assert f"sft resume {run_id[:8]}" in user.sft("show", run_id).stdout
    assert outcome in user.sft("status", status=1).stdout


@pytest.mark.slow
def test_cancel_ends_a_run_that_is_stuck_in_native_code(user):
    run = user.start("python", "-c", DEAF)
    [record] = wait_for(lambda: [each for each in user.records() if each.step == "stuck"])
    user.set_state(record.id, "CANCELLING")

    assert run.wait(60) == 1
    wait_for(lambda: user.records()[0].outcome == "cancelled", 30)
    wait_for(lambda: user.state_of(record.id) == "Cancelled", 30)


@pytest.mark.slow
def test_a_timeout_leaves_no_process(user):
    user.call("python", "-c", TIMED, status=1)
    record = user.records()[0]

    assert (record.error, record.steps[4].status) == ("The run timed out.", "failed")
    wait_for(lambda: len(user.processes()) == user.standing, 10)


@pytest.mark.slow
def test_two_runs_that_need_the_same_training_wait_in_sight_and_do_it_once(user):
    with every_device(user):
        runs = [start(user, "--until", "train") for _ in range(2)]
        wait_for(lambda: [each.step for each in user.records() if each.waiting] == ["train"] * 2)
        wait_for(lambda: {user.state_of(each.id) for each in user.records()[:2]} == {"Waiting"}, 20)
    records = [json.loads(run.communicate()[0]) for run in runs]

    assert sorted(statuses(record)["train"] for record in records) == ["cached", "ran"]


@pytest.mark.slow
def test_a_night_that_comes_while_the_last_still_runs_is_skipped(user, webhook):
    deployment = user.api.get("/deployments/name/sft/quick").json()["id"]
    run = start(user, "--set", "train.max_steps=99999")
    wait_for(lambda: user.processes("training.worker"))
    going = user.records()[0]
    every_minute = [{"schedule": {"cron": "* * * * *"}, "active": True}]
    schedules = f"/deployments/{deployment}/schedules"
    [made] = user.api.post(schedules, json=every_minute).raise_for_status().json()
    night = wait_for(lambda: [each for each in user.records() if each.skipped_for])[0]
    user.api.delete(f"{schedules}/{made['id']}")
    wait_for(lambda: user.state_of(night.id) == "Skipped", 30)
    run.terminate()
    run.communicate()

    assert night.skipped_for == going.id and webhook.outcomes(night.id) == ["skipped"]
