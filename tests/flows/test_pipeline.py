"""`sft run`, from the command to the champion. The tests share one server and one first run."""

import json
import os
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
from peft import PeftModel
from sklearn.metrics import balanced_accuracy_score
from transformers import AutoModelForCausalLM

from sft_core.config.layers import merge
from sft_core.config.steps import STEPS
from sft_core.text.token_rows import TokenRows
from tests.support.commands import QUICK, User, ran, statuses, wait_for
from tests.support.faults import Page, Window
from tests.support.models import own_losses
from tests.support.pipeline import ROOT
from tests.support.rows import graded, write_jsonl
from tests.support.solvers import Solvers, sums
from tests.support.web import SIGNATURE


@pytest.fixture(scope="module")
def user(tmp_path_factory, model_folder):
    user = User(tmp_path_factory.mktemp("pipeline"))
    write_jsonl(user.folder / "graded.jsonl", graded(150))
    user.base = model_folder("deepseek_r1_distill", "llama")
    sources = {"model": {"name": str(user.base)}, "data": {"path": "graded.jsonl"}}
    server = user.serve(user.recipe("quick", **merge(QUICK, sources)))
    yield user
    server.terminate()
    server.wait()


@pytest.fixture(scope="module")
def first(user):
    result = user.sft("run", "quick.yaml", "--json")
    user.first_log = result.stderr
    return json.loads(result.stdout)


def output_of(record, step):
    return Path(record["steps"][STEPS.index(step)]["output"])


def planned(user, *options):
    steps = json.loads(user.in_process("plan", "quick.yaml", *options, "--json"))["steps"]
    return {step["name"]: (step["status"], *step["reasons"]) for step in steps}


def test_a_first_run_does_all_seven_steps_and_promotes_what_learnt(user, first):
    assert ran(first) == list(STEPS)
    assert (first["state"], first["error"], first["published"]) == ("completed", None, None)
    assert first["gate"]["promoted"]
    assert first["metrics"]["accuracy"] > 0.9 > 0.7 > first["reference"]["accuracy"]
    assert "step 60/60  loss" in user.first_log and " parameters (" in user.first_log
    assert user.json("show", first["id"][:8]) == first
    assert user.state_of(first["id"]) == "Completed"
    assert not list((user.home / "work").iterdir())


def test_the_metrics_are_those_of_the_saved_model_row_by_row(user, first):
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(user.base), first["model"]
    )
    rows = TokenRows(output_of(first, "tokenize") / "holdout")
    with torch.no_grad():
        losses = torch.cat([own_losses(model, rows.sequences(i)[0]) for i in range(len(rows))])
        picks = [
            torch.stack([own_losses(model, choice).sum() for choice in rows.choices(i)])
            .argmin()
            .item()
            for i in range(len(rows))
        ]

    assert first["metrics"]["loss"] == pytest.approx(losses.mean().item(), rel=1e-4)
    assert first["metrics"]["perplexity"] == pytest.approx(losses.mean().exp().item(), rel=1e-4)
    assert first["metrics"]["accuracy"] == balanced_accuracy_score(rows.examples["label"], picks)
    assert len(pd.read_parquet(output_of(first, "validate") / "scores.parquet")) == len(rows)


@pytest.mark.slow
def test_training_again_past_the_cache_gives_the_same_weights(user, first):
    result = user.sft("reproduce", first["id"][:8])
    environment = first["steps"][STEPS.index("train")]["figures"]["environment"]

    assert "step 60/60" in result.stderr and "The weights are identical" in result.stdout
    assert (environment["torch"], environment["device"]) == (version("torch"), "CPU")


def test_a_sweeps_trials_are_runs_under_one_parent_and_a_failed_one_does_not_end_it(user, first):
    champions = (file := user.home / "champions/quick/champions.json").read_bytes()
    result = user.json("sweep", "quick.yaml", "--try", "data.max_length=2,null")
    failed, best = result["runs"]
    links = [
        user.api.get(f"/flow_runs/{it['id']}").json()["parent_task_run_id"] for it in (failed, best)
    ]
    [parent] = {user.api.get(f"/task_runs/{link}").json()["flow_run_id"] for link in links}

    assert (result["best"], best["settings"]) == (best["id"], {"data.max_length": None})
    assert [user.state_of(run) for run in (failed["id"], best["id"], parent)] == [
        "Failed",
        "Completed",
        "Completed",
    ]
    assert best["metrics"]["loss"] < result["reference"]["loss"] and file.read_bytes() == champions
    assert "data.tuning" in user.in_process("compare", first["id"], best["id"])


def test_the_same_run_again_does_nothing_and_never_imports_torch(user, first):
    assert {status for status, *_ in planned(user).values()} == {"cached", "skipped"}
    user.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    result = user.sft("run", "quick.yaml", "--json", "--set", "train.micro_batch_size=3")
    del user.environment["PYTHONPROFILEIMPORTTIME"]
    record = json.loads(result.stdout)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}

    assert statuses(record) == dict.fromkeys(STEPS, "cached") | {"publish": "skipped"}
    assert (record["state"], record["metrics"]) == ("completed", first["metrics"])
    assert "prefect" in imported and "torch" not in imported
    assert [user.task_runs(record["id"], 8)[name]["state_name"] for name in STEPS[:6]] == [
        "Cached"
    ] * 6
    assert user.json("runs")[0]["id"] == record["id"]


@pytest.mark.parametrize(
    "folder", ["tests/release/first", pytest.param("examples", marks=pytest.mark.slow)]
)
def test_the_examples_own_step_is_recorded_and_can_stop_the_run(user, first, folder):
    example = ("python", ROOT / folder / "own_step.py", "quick.yaml")
    user.call(*example, 10**9)
    allowed = user.records()[0]
    refused = user.call(*example, 10, status=1)

    assert [step.name for step in allowed.steps] == [*STEPS[:4], "budget", *STEPS[4:]]
    assert allowed.outcome == "unchanged" and allowed.steps[4].figures["planned_tokens"] > 10
    assert "and 10 are allowed" in refused.stderr and "Traceback" not in refused.stderr


TWICE = """
from prefect import flow
from sft import tasks

@flow
def twice():
    run = tasks.Run(tasks.Request(recipe="quick.yaml", overrides={"data": {"max_rows": 33}}))
    with run.recorded():
        inputs = tasks.download(run, tasks.pin(run))
        tasks.balance(run, inputs)
        tasks.balance(run, inputs)
    return run.state

with tasks.server():
    twice()
"""


def test_a_step_that_is_called_twice_is_recorded_twice(user, first):
    user.call("python", "-c", TWICE)
    steps = user.records()[0].steps

    assert [step.status for step in steps if step.name == "balance"] == ["ran", "cached"]


FLAKY = """
from prefect import flow
from sft import tasks
from sft_core.base.errors import Transient, Unavailable

faults = [Unavailable, Unavailable, Unavailable, Transient, Unavailable]

@tasks.step(retry_after=(0.1,))
def flaky(run):
    raise faults.pop(0)()

@flow
def once():
    run = tasks.Run(tasks.Request(recipe="quick.yaml"))
    with run.recorded():
        flaky(run)

with tasks.server():
    once()
print(len(faults))
"""


def test_any_step_waits_for_a_remote_host_longer_than_for_its_own_faults(user, monkeypatch):
    monkeypatch.setitem(user.environment, "SFT_RETRY_SECONDS", "0.1,0.1,0.1,0.1,0.1")

    assert user.call("python", "-c", FLAKY).stdout == "1\n"


def test_a_signed_url_is_read_after_a_rate_window_and_its_signature_is_shown_nowhere(
    user, web, monkeypatch
):
    monkeypatch.setitem(user.environment, "SFT_RETRY_SECONDS", "0.1,0.1,0.1,1")
    web.files["a.jsonl"] = (user.folder / "graded.jsonl").read_bytes()
    web.faults["file"] = [Page(503), Window(1)]
    done = user.sft("run", "quick.yaml", "--data", web.signed("a.jsonl"), "--until", "balance")
    files = [each for each in user.folder.rglob("*") if each.is_file()]
    holders = {file.parent.name for file in files if SIGNATURE.encode() in file.read_bytes()}

    assert "HTTP 429" in done.stderr and SIGNATURE not in done.stdout + done.stderr
    assert holders == {"private-urls"} and "prefect.db" in [file.name for file in files]


def test_python_runs_a_recipe_and_says_when_a_file_hides_a_package(user, first, tmp_path):
    code = "import sft; print(sft.run('quick.yaml').outcome, sft.evaluate('quick.yaml').against)"
    assert user.call("python", "-c", code).stdout == "unchanged base model\n"

    (tmp_path / "tasks.py").touch()
    assert "start Python with -P" in User(tmp_path).call("python", "-c", code, status=1).stderr


def test_a_new_learning_rate_reruns_train_onwards_and_a_worse_model_is_refused(user, first):
    option = ("--set", "train.learning_rate=1e-6")
    plan = planned(user, *option)
    record = user.json("run", "quick.yaml", *option, status=3)
    champions = json.loads((user.home / "champions/quick/champions.json").read_text())

    assert plan["tokenize"] == ("cached",)
    assert plan["train"] == ("run", "train.learning_rate changed from 0.01 to 1e-06")
    assert ran(record) == ["train", "validate"]
    assert record["state"] == "not-promoted" and record["gate"]["reason"].startswith("Worse")
    assert record["reference"] == first["metrics"]
    assert user.state_of(record["id"]) == "NotPromoted"
    assert Path(record["model"], "adapter_model.safetensors").exists()
    assert [champion["run"] for champion in champions["history"]] == [first["id"]]


@pytest.mark.slow
def test_a_new_precision_calibrates_the_champion_again_and_scores_nothing(user, first):
    wanted = ("--set", "validation.precision=0.8")
    assert planned(user, *wanted)["publish"][0] == "run"
    record, restored = user.json("run", "quick.yaml", *wanted), user.json("run", "quick.yaml")

    assert ran(record) == ran(restored) == ["publish"] and not record["champion_moved"]
    assert record["metrics"]["accept_recall"] > 0.5 and restored["metrics"] == first["metrics"]
    assert any("For a precision of 0.8" in each for each in record["findings"])
    assert "blind baseline" in Path(first["report"]).read_text().partition("The gate")[0]


@pytest.mark.parametrize(
    ("response", "settings", "words"),
    [
        ("Yes", {"gate": {"max": {"probes.junk": 0.1}}}, "cannot tell where the solution is"),
        ("Hello", {"validation": {"precision": 0.9}}, "are for a verifier"),
    ],
)
def test_what_cannot_be_trusted_is_refused_before_training(user, response, settings, words):
    rows = [{"prompt": f"Say {n}", "response": ("No", response)[n % 2]} for n in range(100)]
    file = write_jsonl(user.folder / f"{response}.jsonl", rows)
    own = {"data": {"path": file.name, "verdict": response == "Yes", "balance": "none"}}
    own = merge(merge(QUICK, own), {"model": {"name": str(user.base)}, **settings})
    record = user.json("run", user.recipe(f"said-{response}", **own), status=2)

    assert statuses(record)["balance"] == "failed" and words in record["error"]


def test_a_deleted_or_damaged_output_is_rebuilt_alone(user, first):
    shutil.rmtree(output_of(first, "balance"))
    with (output_of(first, "tokenize") / "train/ids").open("r+b") as ids:
        ids.write(b"\xff")
    assert planned(user)["balance"] == ("run", "its output is missing or damaged")

    assert ran(user.json("run", "quick.yaml")) == ["balance", "tokenize"]


@pytest.mark.slow
def test_an_edit_that_keeps_size_and_time_is_noticed_and_a_rename_costs_nothing(user, first):
    data = shutil.copy(user.folder / "graded.jsonl", user.folder / "renamed.jsonl")
    options = ("run", "quick.yaml", "--data", data, "--until", "tokenize")
    assert ran(user.json(*options)) == ["download"]
    assert planned(user, "--data", data)["train"] == ("cached",)

    before = data.stat()
    data.write_bytes(data.read_bytes().replace(b"answer 3", b"answer 9"))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert planned(user, "--data", data)["download"] == ("run", "the data changed")
    assert ran(user.json(*options)) == ["download", "balance", "template", "tokenize"]


def test_the_plan_does_not_blame_the_training_data_for_a_new_set(user, first):
    write_jsonl(user.folder / "hard.jsonl", graded(5))
    options = ("--set", "validation.sets.hard=hard.jsonl", "--set", "data.decontaminate=false")
    plan = planned(user, *options)

    assert plan["download"] == (
        "run",
        "there are rows of validation.sets or validation.reasoning to read",
    )
    assert plan["train"] == ("cached",)


def test_a_mix_says_what_changed_since_the_champions_data_and_counts_its_overlap(user, first):
    write_jsonl(user.folder / "more.jsonl", graded(20, start=150)[::2])
    write_jsonl(user.folder / "exam.jsonl", graded(30))
    settings = json.loads((user.folder / "quick.yaml").read_text())
    del settings["data"]["path"]
    sources = {"data": "graded.jsonl", "more": {"path": "more.jsonl", "weight": 2}}
    changed = {
        "name": "quick",
        "data": {"sources": sources, "decontaminate": False},
        "validation": {"sets": {"exam": "exam.jsonl"}},
    }
    result = user.sft(
        "run", user.recipe("mixed", **merge(settings, changed)), "--until", "tokenize", "--json"
    )
    data = json.loads(result.stdout)["data"]

    assert data["changes"][:2] == [
        "The source more is new, with 20 rows.",
        "The share of label 1 went from 50.0% to 53.1% of the labelled rows.",
    ]
    assert [(each["name"], each["rows"]) for each in data["sources"]] == [
        ("data", 300),
        ("more", 20),
    ]
    [overlap] = data["overlap"]
    assert overlap["in_data"] == 30 > overlap["in_training"] > 0
    assert f"{overlap['in_training']} of the 30 questions of exam" in result.stderr
    assert "were done before, and are reused" in result.stderr


def test_sample_and_grade_are_tasks_and_a_second_run_samples_nothing(user):
    write_jsonl(user.folder / "problems.jsonl", sums(30))
    with Solvers() as server:
        sample = {"models": str(user.base), "samples": 4, "endpoint": server.origin}
        data = {"path": "problems.jsonl", "sample": sample}
        recipe = user.recipe("sums", extends="quick.yaml", data=data)
        first, again = (user.json("run", recipe, "--until", "grade") for _ in range(2))
    artifacts = {each["key"] for each in user.of_run("artifacts", first["id"])}

    assert ran(first) == ["download", "sample", "grade"] and not ran(again)
    assert first["steps"][1]["figures"]["sampled"] == server.written.total() == 120
    assert user.task_runs(first["id"], 4).keys() == {"pin", "download", "sample", "grade"}
    assert artifacts == {"sampling", "grading", "samples-report"}


def test_bad_data_fails_at_once_with_its_file_and_row(user):
    rows = graded(10)
    rows[2]["label"] = rows[4]["label"] = "maybe"
    result = user.sft(
        "run",
        "quick.yaml",
        "--json",
        "--data",
        write_jsonl(user.folder / "bad.jsonl", rows),
        status=2,
    )
    record = json.loads(result.stdout)

    assert "bad.jsonl, row 3: the label is neither true nor false: 'maybe'" in result.stderr
    assert "data.max_rejected" in result.stderr and "Traceback" not in result.stderr
    assert statuses(record)["download"] == "failed"
    assert user.task_runs(record["id"], 2)["download"]["run_count"] == 1


def test_serve_resumes_a_killed_run_by_itself_to_the_same_weights(user, first):
    weights = Path(first["model"], "adapter_model.safetensors")
    undisturbed = weights.read_bytes()
    shutil.rmtree(output_of(first, "train"))
    deployment = user.api.get("/deployments/name/sft/quick").json()["id"]
    body = {"parameters": {"until": "train", "settings": "train.save_steps=2"}}
    made = user.api.post(f"/deployments/{deployment}/create_flow_run", json=body)
    run_id = made.raise_for_status().json()["id"]
    guard = wait_for(lambda: user.processes("guard.py", "sft_core.training.node"))[0]
    run = next(each for each in guard.parents() if "fork_server" not in str(each.cmdline()))
    wait_for(lambda: list(user.home.glob("work/*/checkpoint-*/seal.json")), every=0.05)
    run.kill()
    wait_for(lambda: user.state_of(run_id) == "Completed")
    record = user.json("show", run_id)

    assert "Crashed" in user.states_of(run_id) and ran(record) == ["train"]
    assert 0 < record["steps"][STEPS.index("train")]["figures"]["resumed_from"] < 60
    assert weights.read_bytes() == undisturbed


@pytest.mark.slow
def test_a_killed_run_leaves_no_process_and_resumes_to_the_same_weights(user, first):
    weights = Path(first["model"], "adapter_model.safetensors")
    undisturbed = weights.read_bytes()
    shutil.rmtree(output_of(first, "train"))
    run = user.start(
        "sft", "run", "quick.yaml", "--set", "train.save_steps=1", stderr=subprocess.DEVNULL
    )
    wait_for(lambda: list(user.home.glob("work/*/checkpoint-*/seal.json")))
    family = psutil.Process(run.pid).children(recursive=True)
    run.kill()
    run.wait()

    assert len(family) >= 3  # the guard, the launcher and a rank
    wait_for(lambda: not [p for p in family if p.is_running() and p.status() != "zombie"], 10)
    killed = user.json("runs")[0]
    assert (killed["state"], killed["interrupted"]) == ("failed", "crashed")
    original = (data := user.folder / "graded.jsonl").read_bytes()
    write_jsonl(data, graded(160))
    record = user.json("resume", killed["id"][:8])
    data.write_bytes(original)
    assert ran(record) == ["train"]
    assert record["steps"][STEPS.index("train")]["figures"]["resumed_from"] > 0
    assert weights.read_bytes() == undisturbed


@pytest.mark.slow
def test_a_champion_with_another_tokenizer_is_scored_with_its_own(user, first, model_folder):
    other = {
        "model": {"name": str(model_folder("llama3", "gpt_neox"))},
        "data": {"path": "graded.jsonl"},
        "gate": {"tolerance": 0.05},  # Both get every row right, and there are only 65 groups.
    }
    changed = {"name": "quick", "lora": {"rank": 0}, "data": {"responses": ["Wrong", "Right"]}}
    record = user.json("run", user.recipe("moved", **merge(merge(QUICK, other), changed)))

    assert record["reference"] == first["metrics"]
    assert record["gate"]["promoted"] and "champion" in record["gate"]["reason"]
    assert (
        AutoModelForCausalLM.from_pretrained(output_of(record, "publish")).config.model_type
        == "gpt_neox"
    )


@pytest.mark.slow
def test_with_no_server_up_a_run_starts_its_own_and_takes_it_down(user, tmp_path):
    alone = User(tmp_path)
    record = alone.json("run", user.folder / "quick.yaml", "--until", "balance")
    left = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(alone.home / "prefect")]

    assert ran(record) == ["download", "balance"]
    assert not (alone.home / "outputs/weights").exists()
    assert not left
