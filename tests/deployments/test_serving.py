"""`sft serve`, with a real Prefect server, its UI in a browser, and the real Hub client."""

import json
import re
import shutil
import signal
import stat
from pathlib import Path

import httpx
import psutil
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from playwright.sync_api import expect, sync_playwright
from transformers import AutoTokenizer, GenerationConfig

from sft_core.recipe import merge
from tests.support.commands import QUICK, User, ran, statuses, wait_for
from tests.support.rows import graded, write_jsonl
from tests.support.tokenizers import real_template

BEFORE_PUBLISH = ("download", "balance", "template", "tokenize", "train", "validate")


@pytest.fixture(scope="module")
def user(tmp_path_factory, model_folder, hub):
    folder = tmp_path_factory.mktemp("served")
    user = User(folder, HF_HOME=str(folder / "hf"), **hub.environment)
    write_jsonl(folder / "graded.jsonl", graded(150))
    (folder / "tasks.py").write_text("raise SystemExit('the tasks.py of the user')")
    model = {"model": {"name": str(model_folder("llama3")), "dtype": "float32"}}
    quick = merge(QUICK, model | {"data": {"path": "graded.jsonl"}})
    # Its data is missing, so that what the schedule starts ends at once.
    ticking = merge(quick, {"schedule": {"cron": "* * * * *"}, "data": {"path": "none.jsonl"}})
    server = user.serve(
        "cot-verify", user.recipe("quick", **quick), user.recipe("ticking", **ticking)
    )
    user.environment |= user.exports
    user.server = server
    yield user
    server.kill()
    server.wait()


def run_deployment(user, name, *parameters, status=0):
    options = [part for parameter in parameters for part in ("-p", parameter)]
    watch = ("--watch", "--watch-interval", 1)
    output = user.call("prefect", "deployment", "run", name, *options, *watch, status=status).stdout
    return re.search(r"UUID: (\S+)", output)[1]


def fail_at_publish(user, hub, repo_id):
    hub.faults["commit"] = [401]
    run_id = run_deployment(user, "sft/quick", f"repo_id={repo_id}", status=1)
    record = user.json("show", run_id)

    assert user.state_of(run_id) == "Failed"
    assert (record["state"], statuses(record)["publish"]) == ("failed", "failed")
    assert "401" in record["error"] and "HF_TOKEN" in record["error"]
    assert user.task_runs(run_id, 8)["publish"]["run_count"] == 1
    assert len(hub.model(repo_id).commits) == 1
    return run_id


def assert_retry_published_alone(user, hub, run_id, repo_id):
    wait_for(lambda: user.state_of(run_id) == "Completed")
    record = user.json("show", run_id)
    states = {name: run["state_name"] for name, run in user.task_runs(run_id, 16).items()}

    assert ran(record) == ["publish"]
    assert states == dict.fromkeys(("pin", *BEFORE_PUBLISH), "Cached") | {"publish": "Completed"}
    assert len(hub.model(repo_id).commits) == 2
    [tag] = hub.model(repo_id).tags
    assert record["published"] == {
        "repo_id": repo_id,
        "commit": hub.model(repo_id).sha(),
        "tag": tag,
    }


def test_the_api_refuses_a_request_without_the_password(user):
    url = user.exports["PREFECT_API_URL"] + "/deployments/filter"
    foreign = {"Origin": "http://elsewhere.test", "Access-Control-Request-Method": "POST"}

    assert httpx.post(url).status_code == 401
    assert httpx.post(url, auth=("sft", "guess")).status_code == 401
    assert user.api.post(url).status_code == 200
    assert "access-control-allow-origin" not in user.api.options(url, headers=foreign).headers
    assert stat.S_IMODE((user.home / "prefect/password").stat().st_mode) == 0o600
    listening = [each for each in psutil.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening if each.laddr.port == user.port} == {"127.0.0.1"}


def test_cot_verify_is_served_nightly_and_an_heir_does_not_inherit_that(user):
    schedules = {
        deployment["name"]: [
            each["schedule"]["cron"] for each in deployment["schedules"] if each["active"]
        ]
        for deployment in user.api.post("/deployments/filter").json()
    }

    assert schedules == {"cot-verify": ["0 2 * * *"], "quick": [], "ticking": ["* * * * *"]}


def test_a_schedule_starts_a_run_by_itself(user):
    def started():
        return [run for run in user.json("runs") if run["recipe"] == "ticking" and run["error"]]

    run = wait_for(started)[0]
    flow_run = user.api.get(f"/flow_runs/{run['id']}").json()
    user.api.delete(f"/deployments/{flow_run['deployment_id']}")

    assert flow_run["auto_scheduled"]
    assert "none.jsonl" in run["error"]
    assert "Traceback" not in user.log.read_text()


def test_after_a_401_a_retry_publishes_alone_in_one_commit_what_peft_loads(user, hub, tmp_path):
    run_id = fail_at_publish(user, hub, "owner/first")
    assert not list(user.home.glob("champions/*/champions.json"))
    # What arrives between a failure and its retry is for the next run.
    data, original = user.folder / "graded.jsonl", (user.folder / "graded.jsonl").read_bytes()
    write_jsonl(data, graded(200))
    user.call("prefect", "flow-run", "retry", run_id)
    assert_retry_published_alone(user, hub, run_id, "owner/first")
    data.write_bytes(original)

    repo = hub.model("owner/first")
    for name, content in repo.files.items():
        (tmp_path / name).write_bytes(content)
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert repo.private and b"accuracy" in repo.files["README.md"]
    assert tokenizer.chat_template == real_template("llama3")
    assert (
        tokenizer.convert_tokens_to_ids("<|eot_id|>")
        in GenerationConfig.from_pretrained(tmp_path).eos_token_id
    )
    for word, verdict in (("good", "Yes"), ("bad", "No")):
        turn = {"role": "user", "content": f"Question 900 hello\nThe answer 4 is {word}"}
        prompt = tokenizer.apply_chat_template(
            [turn], add_generation_prompt=True, return_tensors="pt"
        )
        with torch.no_grad():
            assert verdict.startswith(tokenizer.decode(model(**prompt).logits[0, -1].argmax()))

    artifacts = user.api.post(
        "/artifacts/filter", json={"flow_runs": {"id": {"any_": [run_id]}}}
    ).json()
    by_key = {artifact["key"]: artifact["data"] for artifact in artifacts}
    assert by_key["training"] == 100
    assert "Trainable parameters" in by_key["training-report"]
    assert "⟦" in by_key["data-report"] and "Promoted" in by_key["validation-report"]
    logs = user.api.post("/logs/filter", json={"logs": {"flow_run_id": {"any_": [run_id]}}}).json()
    assert any(re.match(r"step 60/60  loss \d", log["message"]) for log in logs)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_clicking_retry_in_the_ui_does_the_same(user, hub):
    run_id = fail_at_publish(user, hub, "owner/clicked")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page()
        page.set_default_timeout(60_000)
        page.route(lambda url: "127.0.0.1" not in url, lambda route: route.abort())
        page.goto(user.json("show", run_id)["url"])
        page.locator("input[type=password]").fill(user.exports["PREFECT_API_AUTH_STRING"])
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Open menu").first.click()
        page.get_by_role("menuitem", name="Retry").click()
        page.get_by_role("alertdialog").get_by_role("button", name="Retry").click()
        assert_retry_published_alone(user, hub, run_id, "owner/clicked")

        page.reload()
        page.get_by_role("tab", name="Task Runs").click()
        expect(page.get_by_text("Cached", exact=True).first).to_be_visible(timeout=30_000)


@pytest.mark.parametrize("fault", [pytest.param(503, marks=pytest.mark.slow), "lost"])
def test_the_task_retries_a_passing_fault_by_itself_and_commits_once(user, hub, fault):
    hub.faults["commit"] = [fault]
    record = user.json("run", "quick.yaml", "--repo-id", f"owner/after-{fault}")

    assert user.task_runs(record["id"], 8)["publish"]["run_count"] == 2
    assert len(hub.model(f"owner/after-{fault}").commits) == 2


def test_a_model_that_someone_else_published_is_not_overwritten(user, hub):
    hub.put("models", "owner/taken", {"model.safetensors": b"theirs"})
    record = user.json("run", "quick.yaml", "--repo-id", "owner/taken", status=2)

    assert "will not be overwritten" in record["error"]
    assert set(statuses(record).values()) == {"skipped"}


def test_a_relative_path_in_a_parameter_starts_where_serve_did(user):
    write_jsonl(user.folder / "other/rows.jsonl", graded(100))
    overrides = json.dumps({"data": {"max_rows": 10}})
    run_id = run_deployment(
        user, "sft/quick", "data=other/rows.jsonl", "until=balance", f"overrides={overrides}"
    )
    download, balance, *_ = user.json("show", run_id)["steps"]

    assert Path(download["figures"]["files"][0]["name"]) == user.folder / "other/rows.jsonl"
    assert balance["figures"]["train"] == 10


def test_a_second_serve_is_refused(user):
    assert "already running" in user.sft("serve", status=2).stderr


def test_stopping_serve_takes_the_server_down(user):
    family = psutil.Process(user.server.pid).children(recursive=True)
    user.server.send_signal(signal.SIGTERM)

    assert user.server.wait(60) == 0
    assert family and not psutil.wait_procs(family, timeout=10)[1]
    assert "sft serve" in user.sft("env", status=1).stderr
