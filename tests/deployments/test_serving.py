"""`sft serve`, with a real Prefect server, its UI in a browser, and the real Hub client."""

import re
import signal
import stat
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import psutil
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from playwright.sync_api import expect
from transformers import AutoTokenizer, GenerationConfig

from sft_core.config.layers import merge
from sft_core.config.settings import TrainSettings
from sft_core.host.devices import reserved, this_host
from sft_core.store.home import Home
from sft_core.store.runs import read_run
from tests.support.browser import PHONE, Ui, logged_in
from tests.support.commands import QUICK, User, ran, statuses, wait_for
from tests.support.hub import TOKEN
from tests.support.rows import graded, write_jsonl
from tests.support.tokenizers import real_template
from tests.support.web import SIGNATURE
from tests.support.webhook import SECRET

BEFORE_PUBLISH = ("download", "balance", "template", "tokenize", "train", "validate")
LATER = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2999-01-01T00:00:00Z"}}
TOPICS = ["<think>", "a|b", "long" * 15, r"x\|y"]


def rows(questions):
    """Each has a final answer of its own, so that the report has the plot of votes."""
    return [
        row | {"topic": TOPICS[at // 2 % 4], "final_answer": str(at)}
        for at, row in enumerate(graded(questions))
    ]


@pytest.fixture(scope="module")
def user(tmp_path_factory, model_folder, hub, webhook):
    folder = tmp_path_factory.mktemp("served")
    user = User(folder, HF_HOME=str(folder / "hf"), **hub.environment, **webhook.environment)
    user.environment["PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS"] = "2"  # It is a minute.
    write_jsonl(folder / "graded.jsonl", rows(150))
    (folder / "tasks.py").write_text("raise SystemExit('the tasks.py of the user')")
    model = {"model": {"name": str(model_folder("llama3")), "dtype": "float32"}}
    data = {"data": {"path": "graded.jsonl"}, "validation": {"slice_by": ["topic"]}}
    quick = merge(QUICK, model | data)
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


@pytest.fixture(scope="module")
def browser(user):
    with logged_in(user) as (context, url):
        yield context, url


@pytest.fixture
def ui(user, browser):
    """A page of the UI, through a tunnel whose port is not the server's."""
    context, url = browser
    with context.new_page() as page:
        yield Ui(page, url, user.api)


@pytest.fixture
def promoted(user):
    """The id of a run that was promoted, which an earlier test has usually made."""
    own = (record for record in user.records() if record.line == record.recipe)
    moved = [record.id for record in own if record.champion_moved]
    return moved[0] if moved else run_deployment(user, "sft/quick")


@pytest.fixture(scope="module")
def stopped_by_a_set(user):
    """The id of a run that would train for hours, but for a set that the model cannot read."""
    too_long = [row | {"question": f"{row['question']} " * 200} for row in rows(4)]
    write_jsonl(user.folder / "hard.jsonl", too_long)
    write_jsonl(user.folder / "other/rows.jsonl", rows(100))
    run_id = start_run(
        user,
        data="other/rows.jsonl",
        overrides={"data": {"max_length": 200}, "data.max_rows": 10},
        settings="train.max_steps=99999\nvalidation.sets.hard=hard.jsonl",
    )
    wait_for(lambda: user.state_of(run_id) == "Failed")
    return run_id


def start_run(user, state=None, **parameters):
    deployment = user.api.get("/deployments/name/sft/quick").json()["id"]
    # "Copy to new run" would bring the tag of an earlier decision.
    body = {"parameters": parameters, "state": state, "tags": ["promoted", "mine"]}
    answer = user.api.post(f"/deployments/{deployment}/create_flow_run", json=body)
    return answer.raise_for_status().json()["id"]


def training_process(user):
    """That of the flow run, once it has started DeepSpeed."""
    guard = wait_for(lambda: user.processes("guard.py", "sft_core.training.node"))[0]
    return next(each for each in guard.parents() if "fork_server" not in str(each.cmdline()))


def assert_ended_without_a_crash(user, run_id, process):
    assert not psutil.wait_procs([process], timeout=60)[1]
    wait_for(lambda: not user.processes("sft_core.training"), 10)
    wait_for(lambda: user.state_of(run_id) == "Cancelled", 30)
    record = read_run(Home(user.home), run_id)

    assert (record.outcome, record.resumable_by) == ("cancelled", None)
    assert user.api.get(f"/flow_runs/{run_id}").json()["tags"] == ["mine"]
    assert "Crashed" not in user.states_of(run_id)
    assert "Crash" not in user.log.read_text() + str(user.of_run("logs", run_id))


def run_deployment(user, name, *parameters, status=0):
    options = [part for parameter in parameters for part in ("-p", parameter)]
    watch = ("--watch", "--watch-interval", 1)
    output = user.call("prefect", "deployment", "run", name, *options, *watch, status=status).stdout
    return re.search(r"UUID: (\S+)", output)[1]


def fail_at_publish(user, hub, repo_id):
    hub.faults["commit"] = [401]
    parameters = (f"repo_id={repo_id}", 'overrides={"publish": {"private": true}}')
    run_id = run_deployment(user, "sft/quick", *parameters, status=1)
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
    assert user.api.get(f"/flow_runs/{run_id}").json()["tags"] == ["promoted"]
    keys = [artifact["key"] for artifact in user.of_run("artifacts", run_id)]
    assert len(keys) == len(set(keys)) == 5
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


def switch_nightly(user, **changes):
    nightly = user.api.get("/deployments/name/sft/cot-verify").json()
    route = f"/deployments/{nightly['id']}/schedules/{nightly['schedules'][0]['id']}"
    user.api.patch(route, json=changes).raise_for_status()


def test_what_the_ui_sends_works_once_while_others_write_too(user):
    def press(number):
        switch_nightly(user, active=True)
        return start_run(user, LATER, settings=f"name=pressed-{number}")

    with ThreadPoolExecutor(4) as pool:
        answered = list(pool.map(press, range(24)))
    query = {"flow_runs": {"tags": {"all_": ["mine"]}}}
    runs = user.api.post("/flow_runs/filter", json=query).json()

    assert sorted(it["id"] for it in runs if "pressed" in str(it["parameters"])) == sorted(answered)


class TestSchedules:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def _stop_ticking(user):
        """Or a run would start every minute, beside all the later tests."""
        yield
        ticking = user.api.get("/deployments/name/sft/ticking").json()["id"]
        user.api.delete(f"/deployments/{ticking}").raise_for_status()

    def test_cot_verify_is_served_nightly_and_an_heir_does_not_inherit_that(self, user):
        schedules = {
            deployment["name"]: [
                each["schedule"]["cron"] for each in deployment["schedules"] if each["active"]
            ]
            for deployment in user.api.post("/deployments/filter").json()
        }

        assert schedules == {"cot-verify": ["0 2 * * *"], "quick": [], "ticking": ["* * * * *"]}

    def test_status_follows_a_schedule_that_is_switched_off_or_edited_in_the_ui(self, user):
        def nightly():
            return next(it for it in user.json("status", status=None) if it["line"] == "cot-verify")

        switch_nightly(user, active=False)
        assert (nightly()["paused"], nightly()["next_run"]) == (True, None)

        switch_nightly(user, active=True, schedule={"cron": "7 5 1 * *", "timezone": "UTC"})
        assert "-01T05:07" in wait_for(lambda: nightly()["next_run"], 90)

        switch_nightly(user, active=True, schedule={"cron": "0 2 * * *", "timezone": "UTC"})
        assert "T02:00" in nightly()["next_run"]

    @pytest.mark.slow
    def test_a_schedule_that_is_switched_off_stays_off_after_a_restart(self, user):
        switch_nightly(user, active=False)
        user.processes("deployments.runner")[-1].kill()
        wait_for(lambda: user.log.read_text().count("Serving sft/") == 2)
        [schedule] = user.api.get("/deployments/name/sft/cot-verify").json()["schedules"]

        assert not schedule["active"]

    @pytest.mark.slow
    def test_a_schedule_starts_a_run_by_itself(self, user):
        def started():
            return [run for run in user.json("runs") if run["recipe"] == "ticking" and run["error"]]

        run = wait_for(started)[0]
        flow_run = user.api.get(f"/flow_runs/{run['id']}").json()

        assert flow_run["auto_scheduled"]
        assert "none.jsonl" in run["error"]
        assert "Traceback" not in user.log.read_text()


@pytest.fixture(scope="module")
def first_run(user, hub):
    """The id of a run that trains and fails at publish, and the commands of its processes."""
    commands = set()
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(fail_at_publish, user, hub, "owner/first")
        while not wait([run], timeout=0.5).done:
            for process in user.processes():
                with suppress(psutil.Error):
                    commands.add(" ".join(process.cmdline()))
    return run.result(), commands


def test_neither_the_token_nor_the_webhook_is_in_any_command(first_run):
    _, commands = first_run

    assert any("training.node" in command for command in commands)
    assert not [command for command in commands if TOKEN in command or SECRET in command]


def test_after_a_401_a_retry_publishes_alone_in_one_commit_what_peft_loads(
    user, hub, first_run, tmp_path
):
    run_id, _ = first_run
    assert not list(user.home.glob("champions/*/champions.json"))
    # What arrives between a failure and its retry is for the next run.
    data, original = user.folder / "graded.jsonl", (user.folder / "graded.jsonl").read_bytes()
    write_jsonl(data, rows(200))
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

    by_key = {artifact["key"]: artifact["data"] for artifact in user.of_run("artifacts", run_id)}
    assert by_key["training"] == 100
    assert "Trainable parameters" in by_key["training-report"]
    assert "⟦" in by_key["data-report"] and "Promoted" in by_key["validation-report"]
    assert by_key["validation-plots"].count("<img ") == 4
    logs = user.of_run("logs", run_id)
    assert any(re.match(r"step 60/60  loss \d", log["message"]) for log in logs)


@pytest.mark.slow
def test_a_run_started_in_the_form_shows_its_failure_and_after_retry_its_decision(user, hub, ui):
    hub.faults["commit"] = [401]
    ui.open_form("quick")
    expect(ui.page.locator(".cm-content")).to_have_text("null")  # The editor for `overrides`.
    ui.page.get_by_label("settings (Optional)").fill("name=clicked\npublish.repo_id=owner/clicked")
    run_id = ui.submit()
    ui.open_run(run_id)
    expect(ui.decision).to_contain_text(re.compile("Failed at publish.*HF_TOKEN", re.S))

    ui.choose("Retry")
    assert_retry_published_alone(user, hub, run_id, "owner/clicked")
    expect(ui.decision).to_contain_text("PromotedThe gain in balanced accuracy")
    ui.open_run(run_id)
    ui.page.get_by_role("tab", name="Task Runs").click()
    expect(ui.page.get_by_text("Cached", exact=True).first).to_be_visible()


def test_retry_leaves_a_promotion_on_record(user, webhook, promoted):
    def kept():
        tags = user.api.get(f"/flow_runs/{promoted}").json()["tags"]
        artifacts = {each["id"] for each in user.of_run("artifacts", promoted)}
        return read_run(Home(user.home), promoted), tags, artifacts, webhook.outcomes(promoted)

    before = kept()
    user.set_state(promoted, "SCHEDULED")
    wait_for(lambda: user.state_of(promoted) == "Completed")

    assert kept() == before and before[0].outcome == "promoted"


def test_a_run_on_other_data_is_retried_in_the_ui_as_a_trial_without_its_urls_secret(user, ui, web):
    ui.open_form("quick")
    ui.page.get_by_label("settings (Optional)").fill(f"data.path={web.signed('rows.jsonl')}")
    run_id = ui.submit()
    wait_for(lambda: user.state_of(run_id) == "Failed")
    ui.open_run(run_id)
    expect(ui.decision).to_contain_text(re.compile("Failed.*no file.*rows.jsonl"))

    web.files["rows.jsonl"] = (user.folder / "graded.jsonl").read_bytes()
    ui.choose("Retry")
    expect(ui.decision).to_contain_text(re.compile("Trial: Promoted.*of quick is untouched"))
    expect(ui.decision).to_have_attribute("data-outcome", "trial")
    ui.decision.get_by_role("link").click()
    expect(ui.page.get_by_role("heading", level=1)).to_have_text("Trial: Promoted")
    wait_for(lambda: user.state_of(run_id) == "Completed")
    flow_run = user.api.get(f"/flow_runs/{run_id}")

    assert flow_run.json()["tags"] == ["promoted", "trial"]
    assert SIGNATURE not in flow_run.text


@pytest.mark.slow
def test_a_run_behind_a_model_server_names_it_costs_a_night_and_resumes_from_a_pause(
    user, ui, webhook
):
    deployment = user.api.get("/deployments/name/sft/quick").json()["id"]
    with reserved(Home(user.home), [this_host(TrainSettings())], for_server=True):
        run_id = start_run(user, settings="train.seed=5")
        ui.open_run(run_id)
        expect(ui.decision).to_contain_text(re.compile("Waiting.*held by `sft serve-model`"))

        soon = datetime.now(UTC) + timedelta(seconds=6)
        tonight = {"interval": 120, "anchor_date": soon.isoformat()}
        route = f"/deployments/{deployment}/schedules"
        [made] = user.api.post(route, json=[{"schedule": tonight}]).raise_for_status().json()
        [lost] = wait_for(lambda: [it for it in webhook.messages if "is lost" in it["text"]])
        user.api.delete(f"{route}/{made['id']}").raise_for_status()
        status = next(it for it in user.json("status", status=1) if it["line"] == "quick")

        assert lost["run"]["outcome"] == "failed" and "sft serve-model" in lost["text"]
        assert (status["healthy"], status["last_run"]["id"]) == (False, lost["run"]["id"])

        ui.choose("Pause", confirm=None)
        ui.page.get_by_role("spinbutton").fill("15")
        ui.press("Pause Flow Run", "/set_state")
        expect(ui.decision).to_contain_text(re.compile("Paused.*by itself at"))
        wait_for(lambda: user.states_of(run_id).count("Waiting") == 2)
        assert "Failed" not in user.states_of(run_id)

        user.set_state(run_id, "CANCELLING")
        expect(ui.decision).to_contain_text(f"sft resume {run_id[:8]}")


@pytest.mark.slow
def test_on_a_phone_the_remedy_for_bad_rows_is_on_the_first_screen(user, ui):
    bad = [row | {"solution": None} if at % 3 else row for at, row in enumerate(rows(30))]
    run_id = start_run(user, data=str(write_jsonl(user.folder / "bad.jsonl", bad)))
    ui.page.set_viewport_size(PHONE)
    ui.open_run(run_id)

    expect(ui.decision.get_by_text("Fix them, or raise")).to_be_in_viewport(ratio=1)
    expect(ui.decision.locator("pre")).to_contain_text("bad.jsonl, row 8")


def test_on_a_phone_the_decision_is_on_the_first_screen_and_opens_a_legible_report(ui, promoted):
    ui.page.set_viewport_size(PHONE)
    ui.open_run(promoted)
    expect(ui.decision).to_be_in_viewport(ratio=1)
    ui.decision.get_by_role("link", name="Open the report").click()

    expect(ui.page.get_by_role("heading", level=1)).to_have_text("Promoted")
    assert ui.page.url.startswith(ui.url)
    slices = ui.page.locator("section", has_text="by slice")
    assert sorted(slices.locator("td.theirs").all_inner_texts()) == TOPICS
    assert ui.page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert ui.broken_words("th, td:not(.theirs)") == []
    assert len(labels := ui.smallest_labels()) == 4 and min(labels) >= 12


@pytest.mark.slow
def test_in_the_artifacts_text_stays_text_and_the_plots_can_be_read(user, ui, promoted):
    artifacts = {each["key"]: each["id"] for each in user.of_run("artifacts", promoted)}
    ui.open(f"artifacts/artifact/{artifacts['validation-plots']}")
    expect(ui.page.locator(".prose img")).to_have_count(4)
    assert min(ui.smallest_labels()) >= 12 and "base64" not in ui.page.inner_text("main")

    ui.open(f"artifacts/artifact/{artifacts['validation-report']}")
    slices = ui.page.locator("table", has_text=TOPICS[1]).locator("tbody tr")
    expect(slices.locator("td:first-child")).to_have_text(TOPICS)
    expect(slices.locator("td:nth-child(2)")).to_have_text([re.compile(r"^\d+$")] * len(TOPICS))
    ui.page.get_by_role("link", name="Open the full report").click()
    expect(ui.page.get_by_role("heading", level=1)).to_have_text("Promoted")


@pytest.mark.slow
def test_a_promotion_is_on_record_though_the_run_died_just_after_it(user, promoted):
    """It comes after the test of that run's plots, which a retry that scores nothing clears."""
    home = Home(user.home)
    before = read_run(home, promoted)
    before.but(state="failed", steps=before.steps[:-1]).store(home)
    user.set_state(promoted, "SCHEDULED")
    wait_for(lambda: user.state_of(promoted) == "Completed")
    after = read_run(home, promoted)

    assert (after.outcome, after.gate, after.reference) == (
        "promoted",
        before.gate,
        before.reference,
    )


@pytest.mark.slow
def test_a_sweeps_banner_opens_its_page(user, ui):
    user.sft("sweep", "quick.yaml", "--try", "train.seed=1,2")
    query = {"flows": {"name": {"any_": ["sft-sweep"]}}}
    [parent] = user.api.post("/flow_runs/filter", json=query).json()
    ui.open_run(parent["id"])
    expect(ui.decision).to_contain_text("tuning groups")
    headline = ui.decision.locator("strong").inner_text()
    ui.decision.get_by_role("link").click()

    expect(ui.page.get_by_role("heading", level=1)).to_have_text(headline)


def test_the_report_is_behind_the_password(user, promoted):
    for route in (f"/sft/runs/{promoted}", f"/sft/runs/{promoted}/report"):
        assert user.api.get(route).status_code == 200
        assert user.api.get(route, auth=None).status_code == 401
        assert user.api.get(route, auth=("sft", "guess")).status_code == 401


@pytest.mark.slow
def test_a_link_to_the_report_leads_a_stranger_to_the_login(ui, promoted):
    stranger = ui.page.context.browser.new_page()
    stranger.goto(f"{ui.url}/sft/report?run={promoted}")
    expect(stranger.locator("input[type=password]")).to_be_visible()
    stranger.close()


@pytest.mark.slow
def test_a_relative_path_starts_where_serve_did_and_overrides_may_have_dots(user, stopped_by_a_set):
    record = read_run(Home(user.home), stopped_by_a_set)
    download, balance, *_ = record.steps

    assert Path(download.figures["files"][0]["name"]) == user.folder / "other/rows.jsonl"
    assert (balance.figures["train"], record.settings["data"]["max_length"]) == (10, 200)


@pytest.mark.slow
def test_a_set_whose_rows_are_all_too_long_fails_before_training(user, stopped_by_a_set):
    record = read_run(Home(user.home), stopped_by_a_set)

    assert [step.name for step in record.steps if step.status == "failed"] == ["tokenize"]
    assert "validation.sets.hard" in record.error and "data.max_length" in record.error


@pytest.mark.slow
def test_retry_sees_the_mended_set_and_pause_then_cancel_ends_it(user, ui, stopped_by_a_set):
    run_id = stopped_by_a_set
    write_jsonl(user.folder / "hard.jsonl", rows(4))
    user.set_state(run_id, "SCHEDULED")
    process = training_process(user)
    ui.open_run(run_id)
    ui.choose("Pause", "Pause Flow Run")
    ui.choose("Cancel", "Cancel Flow Run")

    assert_ended_without_a_crash(user, run_id, process)
    assert user.task_runs(run_id, 11)["train"]["state_name"] == "Cancelled"


@pytest.mark.slow
def test_resume_goes_on_from_the_checkpoint_of_a_paused_run_until_cancel(user, ui):
    run_id = start_run(user, settings="train.max_steps=99998")
    process = training_process(user)
    wait_for(lambda: "step 40/" in str(user.of_run("logs", run_id)))
    ui.open_run(run_id)
    ui.choose("Pause", "Pause Flow Run")
    assert not psutil.wait_procs([process], timeout=60)[1]
    assert user.state_of(run_id) == "Suspended"

    ui.choose("Resume")
    wait_for(lambda: "Resuming from step" in str(user.of_run("logs", run_id)))
    process = training_process(user)
    wait_for(lambda: "training" in [each["key"] for each in user.of_run("artifacts", run_id)])
    ui.open_run(run_id)
    ui.choose("Cancel", "Cancel Flow Run")

    assert_ended_without_a_crash(user, run_id, process)
    assert user.states_of(run_id).count("Cancelled") == 1
    keys = sorted(each["key"] for each in user.of_run("artifacts", run_id))
    assert keys == ["data-report", "training"]


@pytest.mark.slow
def test_deleting_a_served_run_ends_its_processes(user):
    run_id = start_run(user, settings="train.max_steps=99997")
    process = training_process(user)
    user.api.delete(f"/flow_runs/{run_id}").raise_for_status()

    assert not psutil.wait_procs([process], timeout=60)[1]
    assert read_run(Home(user.home), run_id).outcome == "cancelled"


@pytest.mark.slow
def test_copy_to_new_run_shows_the_overrides_that_it_would_submit(user, ui):
    run_id = start_run(user, LATER, overrides={"train.seed": 7}, settings="lora.rank=4")
    ui.open_run(run_id)
    ui.choose("Copy to new run", confirm=None)

    expect(ui.page.get_by_label("settings (Optional)")).to_have_value("lora.rank=4")
    expect(ui.page.get_by_text('"train.seed": 7')).to_be_visible()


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


@pytest.mark.slow
def test_on_a_pool_status_sees_a_paused_deployment_and_deploying_leaves_it_off(user, tmp_path):
    other = User(tmp_path, **user.exports)  # To this one, the server is somebody's own.
    recipe = other.recipe("pooled", schedule={"cron": "0 3 * * *"})
    user.api.post("/work_pools/", json={"name": "gpus", "type": "process"}).raise_for_status()
    other.sft("deploy", recipe, "--pool", "gpus")
    deployment = user.api.get("/deployments/name/sft/pooled").json()["id"]
    user.api.post(f"/deployments/{deployment}/pause_deployment").raise_for_status()

    assert other.json("status")[0]["paused"]
    other.sft("deploy", recipe, "--pool", "gpus")
    assert not user.api.get(f"/deployments/{deployment}").json()["schedules"][0]["active"]


def test_neither_the_token_nor_the_webhook_is_in_any_file(user, promoted):
    files = [each for each in user.folder.rglob("*") if each.is_file()]

    assert {"prefect.db", "serve.log", "record.json", "report.html"} <= {f.name for f in files}
    for secret in (TOKEN, SECRET):
        assert not [file for file in files if secret.encode() in file.read_bytes()]


def test_a_second_serve_is_refused(user):
    assert "already running" in user.sft("serve", status=2).stderr


def test_stopping_serve_takes_the_server_down(user):
    family = psutil.Process(user.server.pid).children(recursive=True)
    user.server.send_signal(signal.SIGTERM)

    assert user.server.wait(60) == 0
    assert family and not psutil.wait_procs(family, timeout=10)[1]
    assert "sft serve" in user.sft("env", status=1).stderr
