"""What the real trackers hold after a run that was killed and resumed, or could not reach them."""

import json
import signal
import socket
import subprocess
from datetime import UTC, datetime

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sft_core.config.layers import merge
from sft_core.config.recipe import Request, resolve
from sft_core.operations import tracking
from sft_core.store import Home
from sft_core.store.runs import RunRecord
from tests.support.commands import QUICK, User, wait_for
from tests.support.rows import graded, write_jsonl

mlflow = pytest.importorskip("mlflow")
STEPS = 400


@pytest.fixture(scope="module")
def user(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("trackers")
    user = User(folder, MLFLOW_TRACKING_URI="sqlite:///runs.db")
    user.mlflow = mlflow.MlflowClient(f"sqlite:///{folder}/runs.db")
    write_jsonl(folder / "graded.jsonl", graded(150))
    train = {"max_steps": STEPS, "save_steps": 50, "eval_steps": 100, "batch_size": 4}
    train |= {"report_to": ["mlflow", "tensorboard", "wandb"], "extra": {"logging_steps": 1}}
    own = {"model": {"name": str(model_folder())}, "data": {"path": "graded.jsonl"}, "train": train}
    user.recipe("quick", **merge(QUICK, own))

    first = user.start("sft", "run", "quick.yaml", stderr=subprocess.DEVNULL)
    wait_for(lambda: any("train/loss" in each.data.metrics for each in tracked(user)))
    wait_for(lambda: list(user.home.glob("work/*/checkpoint-*/seal.json")))
    first.send_signal(signal.SIGKILL)
    first.wait()
    [user.midway] = tracked(user)
    user.record = user.json("resume", user.records()[0].id)
    trained = user.home / user.record["model"]
    user.key, user.history = trained.parent.name, (trained.parent / "history.json").read_text()
    return user


def tracked(user, client=None):
    client = client or user.mlflow
    experiment = client.get_experiment_by_name("quick")
    return client.search_runs([experiment.experiment_id]) if experiment else []


def curve(user, name):
    return [(it["step"], it[name]) for it in json.loads(user.history) if name in it]


def logged(client, run, name):
    return sorted((it.step, it.value) for it in client.get_metric_history(run.info.run_id, name))


def test_mlflow_has_one_run_with_each_step_once_and_the_metrics_and_the_decision(user):
    [run], record = tracked(user), user.record
    resumed = next(each for each in record["steps"] if each["name"] == "train")["figures"]

    assert (user.midway.info.status, run.info.status) == ("RUNNING", "FINISHED")
    assert user.midway.info.run_id == run.info.run_id and resumed["resumed_from"]
    assert logged(user.mlflow, run, "train/loss") == curve(user, "loss")
    assert len(curve(user, "loss")) == STEPS
    assert logged(user.mlflow, run, "eval/loss") == curve(user, "eval_loss")
    for section, figures in (("validation", record["metrics"]), ("reference", record["reference"])):
        assert {name: run.data.metrics[f"{section}/{name}"] for name in figures} == figures
    assert run.data.metrics["gate/bound"] == record["gate"]["bound"]
    assert run.data.tags["gate.reason"] == record["gate"]["reason"]
    assert run.data.params["train.max_steps"] == str(STEPS)


def test_the_other_trackers_get_the_same_figures(user):
    events = EventAccumulator(str(user.home / "tensorboard" / user.key)).Reload()
    losses = [(each.step, pytest.approx(each.value)) for each in events.Scalars("train/loss")]
    offline = max(user.home.glob(f"wandb/offline-run-*-{user.key}/*.wandb")).read_bytes()

    assert losses == curve(user, "loss")
    [accuracy] = events.Scalars("validation/accuracy")
    assert accuracy.value == pytest.approx(user.record["metrics"]["accuracy"])
    assert "gate/reason/text_summary" in events.Tags()["tensors"]
    assert all(name in offline for name in (b"train/loss", b"validation/accuracy", b"gate/verdict"))


def test_a_tracker_that_is_down_fails_no_run_and_a_later_run_fills_it_in(user, monkeypatch):
    again = ("run", "quick.yaml", "--set", "train.report_to=mlflow")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://me:a-long-secret@127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setitem(user.environment, "MLFLOW_TRACKING_URI", url)
        said = user.sft(*again).stderr
    monkeypatch.delitem(user.environment, "MLFLOW_TRACKING_URI")
    user.sft(*again)
    client = mlflow.MlflowClient(f"sqlite:///{user.home}/mlflow/mlflow.db")
    [run] = tracked(user, client)

    assert "mlflow lacks figures of this run" in said and "a-long-secret" not in said
    assert logged(client, run, "train/loss") == curve(user, "loss")
    assert run.data.tags["gate.verdict"] == "promoted"
    assert run.data.metrics["reference/accuracy"] == user.record["reference"]["accuracy"]


def test_a_tracker_that_never_answers_is_given_up(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tracking, "_SECONDS_TO_FINISH", 1)
    overrides = {"train": {"report_to": "mlflow"}}
    recipe = resolve(Request(recipe="cot-verify", overrides=overrides)).recipe
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        trackers = tracking.Tracking(Home(tmp_path))
        trackers.follow(recipe, "key", tmp_path, is_cached=False)
        with silent.accept()[0] as connection:
            trackers.finish(RunRecord(id="run", recipe="quick", started=datetime.now(UTC)))
            while connection.recv(4096):  # It closes when the tracker's process is killed.
                pass

    assert "it does not answer" in caplog.text
