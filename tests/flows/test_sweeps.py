"""`sft sweep` under Prefect, with the real launcher."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from sft_core.config.layers import merge
from tests.support.commands import QUICK, User, heed_ctrl_c, wait_for
from tests.support.rows import graded, write_jsonl

pytestmark = pytest.mark.slow

RATES = ("--try", "train.learning_rate=1e-7,1e-6,1e-2,1e-5")


@pytest.fixture(scope="module")
def user(tmp_path_factory, model_folder, hub, webhook):
    folder = tmp_path_factory.mktemp("sweeps")
    user = User(folder, SFT_WEBHOOK_URL=webhook.url, **hub.environment)
    write_jsonl(folder / "graded.jsonl", graded(300))
    own = {
        "model": {"name": str(model_folder("deepseek_r1_distill"))},
        "data": {"path": "graded.jsonl"},
        "publish": {"repo_id": "owner/swept"},
    }
    server = user.serve(user.recipe("quick", **merge(QUICK, own)))
    yield user
    server.terminate()
    server.wait()


def start(user, *options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return user.start(
        "sft", "sweep", "quick.yaml", *options, "--json", **pipes, preexec_fn=heed_ctrl_c
    )


def steps_that_ran(records, name):
    return [run.id for run in records for it in run.steps if (it.name, it.status) == (name, "ran")]


def test_a_sweep_survives_kills_does_nothing_twice_and_leaves_the_champion(user, hub, webhook):
    champion = user.json("run", "quick.yaml")
    champions = (file := user.home / "champions/quick/champions.json").read_bytes()
    commits = len(hub.model("owner/swept").commits)

    killed = start(user, *RATES)
    wait_for(lambda: len(user.records()) == 3 and user.processes("training.worker"))
    killed.kill()
    wait_for(lambda: not user.processes("host.child") and not user.processes("training.worker"))
    done_before = user.records()[1]

    again = start(user, *RATES)
    wait_for(
        lambda: (
            user.records()[0].settings
            and user.records()[0].settings["train"]["learning_rate"] == 1e-2
            and user.records()[0].step == "train"
        )
    )
    interrupted = user.records()[0].id
    for process in user.processes("host.child"):
        os.kill(process.pid, signal.SIGKILL)
    result = json.loads(again.communicate()[0])
    trials = [run for run in user.records() if run.is_trial]

    assert again.returncode == 0
    assert result["runs"][0]["id"] == done_before.id
    assert result["best"] == result["runs"][2]["id"] == interrupted
    assert [each["metrics"]["accuracy"] > 0.9 for each in result["runs"]] == [
        False,
        False,
        True,
        False,
    ]
    for step in ("balance", "template", "tokenize"):
        assert steps_that_ran(trials, step) == [done_before.id]
    scores = [json.loads(it.read_bytes()) for it in user.home.glob("outputs/score/*/manifest.json")]
    # The base model's: on the tuning groups, on the gate's rows, and on the probes of those.
    assert sum("adapter" not in each["key"]["inputs"] for each in scores) == 3
    assert file.read_bytes() == champions and len(hub.model("owner/swept").commits) == commits
    assert not any(webhook.outcomes(run.id) for run in trials)
    assert user.json("status")[0]["last_run"]["id"] == champion["id"]

    count = len(user.records())
    assert user.json("sweep", "quick.yaml", *RATES) == result and len(user.records()) == count
    assert Path(result["page"]).read_text("utf-8").count("<img") == 2
    parents = user.api.post("/flow_runs/filter", json={"flows": {"name": {"any_": ["sft-sweep"]}}})
    assert sorted(it["state"]["name"] for it in parents.json()) == [
        "Completed",
        "Completed",
        "Crashed",
    ]
    for parent in parents.json():
        banner = user.api.get(f"/sft/runs/{parent['id']}")
        if parent["state"]["name"] == "Completed":
            assert banner.json()["headline"] == "Trial 3 is the best"
            assert "Trial 3 is the best" in user.api.get(f"/sft/runs/{parent['id']}/report").text
    assert result["command"] == "sft run quick.yaml --set train.learning_rate=0.01"


def test_trials_run_side_by_side_on_the_free_devices_until_ctrl_c_cancels_them(user):
    sweep = start(user, "--set", "train.devices=0,1", "--try", "train.max_steps=9000,9001,9002")
    count = len(user.records())
    wait_for(lambda: len(user.processes("sft_core.training.node", "guard")) == 2)
    assert len(user.processes("sft_core.host.fork_server", "guard.py")) == 1
    sweep.send_signal(signal.SIGINT)
    sweep.wait(30)
    wait_for(lambda: not user.processes("training.worker"), 30)
    trials = user.records()[: len(user.records()) - count]

    assert [(run.outcome, user.state_of(run.id)) for run in trials] == [
        ("cancelled", "Cancelled")
    ] * 2
    assert {run.settings["train"]["processes"] for run in trials} == {1}


def test_retry_mends_one_trial_and_the_sweep_then_takes_it(user):
    late = write_jsonl(user.folder / "late.jsonl", graded(300)[::2])  # It has one class.
    options = ("sweep", "quick.yaml", "--try", "data.path=graded.jsonl,late.jsonl")
    failed = user.json(*options)["runs"][1]
    write_jsonl(late, graded(300))
    user.set_state(failed["id"], "SCHEDULED")
    wait_for(lambda: user.state_of(failed["id"]) == "Completed")
    mended = user.json(*options)["runs"][1]

    assert "one class" in failed["error"]
    assert (mended["id"], mended["error"]) == (failed["id"], None)
