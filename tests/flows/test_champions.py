"""A verifier's life with real models: promoted, raced, asked, rolled back and restored.

The tests share one store and one Hub repository, and follow one another.
"""

import ast
import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import sync_playwright

import sft
from sft_core.config.layers import merge
from sft_core.store.champions import champion_lock, read_champions
from sft_core.store.home import Home
from tests.support.commands import QUICK, User, ran, wait_for
from tests.support.rows import cued, write_jsonl

REPO, WEIGHTS = "owner/verifier", "adapter_model.safetensors"
MARKUP = "<script>document.title='hacked'</script> | **{{ 7 * 7 }}** ``` <think>"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def user(tmp_path_factory, model_folder, hub, webhook):
    folder = tmp_path_factory.mktemp("champions")
    user = User(folder, HF_HOME=str(folder / "hf"), **hub.environment, **webhook.environment)
    held_out = [row | {"kind": row["kind"] or MARKUP} for row in cued(160, 1000)]
    write_jsonl(folder / "data/validation.jsonl", held_out)
    settings = {
        "model": {"name": str(model_folder("llama3"))},
        "data": {"path": "data", "balance": "none"},
        "train": {"max_steps": 150, "batch_size": 16},
        "validation": {"slice_by": "kind"},
        "publish": {"repo_id": REPO},
    }
    server = user.serve(user.recipe("mine", **merge(QUICK, settings)))
    yield user
    server.terminate()
    server.wait()


def teach(user, kinds):
    write_jsonl(user.folder / "data/train.jsonl", cued(200, taught=kinds))


def champion_run(user):
    return read_champions(Home(user.home), "mine").current.run


def weights_of(record):
    return Path(record["model"], WEIGHTS).read_bytes()


@pytest.fixture(scope="module")
def weak(user):
    teach(user, 2)
    return user.json("run", "mine.yaml")


@pytest.fixture(scope="module")
def race(user, weak):
    """Both beat `weak`, and wait to publish. The better one goes first, and the worse follows."""
    runs = []
    with Home(user.home).lock(champion_lock("mine")):
        for kinds in (3, 4):
            teach(user, kinds)
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            runs.append(user.start("sft", "run", "mine.yaml", "--json", **options))
            wait_for(lambda: len([each for each in user.records() if each.waiting]) == len(runs))
        worse, better = runs
        wait_for(lambda: user.state_of(user.records()[0].id) == "Waiting", 20)
        worse.send_signal(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(worse.pid).status() == "stopped")
    strong = json.loads(better.communicate(timeout=120)[0])
    worse.send_signal(signal.SIGCONT)
    return json.loads(worse.communicate()[0]), strong


def test_the_first_is_promoted_over_the_base_and_its_slices_show_what_it_lacks(weak, hub):
    by_kind = {each["value"]: each["metrics"]["accuracy"] for each in weak["slices"]}

    assert weak["metrics"]["accuracy"] == 0.75
    assert by_kind == {MARKUP: 1, "1": 1, "2": 0.5, "3": 0.5}
    assert hub.model(REPO).tags == {weak["published"]["tag"]: 1}


def test_the_same_night_again_runs_nothing_and_says_so(user, weak, hub, webhook):
    again = user.json("run", "mine.yaml")

    assert ran(again) == [] and len(hub.model(REPO).commits) == 2
    assert webhook.outcomes(weak["id"]) + webhook.outcomes(again["id"]) == ["promoted", "unchanged"]


def test_of_two_that_race_the_worse_is_refused_though_it_beats_the_base(user, weak, race, hub):
    middling, strong = race

    assert (middling["metrics"]["accuracy"], strong["metrics"]["accuracy"]) == (0.875, 1)
    assert (strong["state"], strong["reference"]) == ("completed", weak["metrics"])
    assert (middling["state"], middling["gate"]["verdict"]) == ("not-promoted", "worse")
    assert champion_run(user) == strong["id"]
    assert hub.model(REPO).files[WEIGHTS] == weights_of(strong)


def test_the_cards_example_gives_what_predict_gives(user, race, hub):
    card = hub.model(REPO).files["README.md"].decode()
    example = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
    row = ast.literal_eval(re.search(r"^row = (.*)", example, re.MULTILINE)[1])
    write_jsonl(user.folder / "asked.jsonl", [row, {"question": "Alone"}])
    printed = user.call("python", "-c", example).stdout
    lines = user.sft("predict", "mine.yaml", "--input", "asked.jsonl").stdout.splitlines()
    answer, refused = map(json.loads, lines)

    assert f"repo = {REPO!r}" in example and str(user.folder) not in card
    assert answer["probabilities"] == pytest.approx(ast.literal_eval(printed), rel=1e-3)
    assert answer["probability"] == answer["probabilities"][answer["verdict"]] >= 0.5
    assert refused == {"row": 2, "rejected": "the solution is empty"}


def test_python_picks_the_best_solution_to_each_question(user, race, monkeypatch):
    monkeypatch.setenv("SFT_HOME", str(user.home))
    rows = cued(4, 5000)[::-1]
    unlabelled = [{"question": row["question"], "solution": row["solution"]} for row in rows]
    best = sft.predict(user.folder / "mine.yaml", unlabelled, best=True)

    assert [each["input"] for each in best] == unlabelled[1::2]
    assert {(each["verdict"], each["of"]) for each in best} == {("Yes", 2)}


def test_eval_scores_the_champion_or_a_runs_model_and_promotes_nothing(user, race):
    middling, strong = race
    champion = user.json("eval", "mine.yaml")
    other = user.json("eval", "mine.yaml", "--run", middling["id"][:8])

    assert (champion["metrics"], champion["against"]) == (strong["metrics"], "base model")
    assert (other["metrics"], other["reference"]) == (middling["metrics"], strong["metrics"])
    assert MARKUP[:20] in user.sft("eval", "mine.yaml").stdout


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_report_is_one_file_with_the_decision_first_and_text_as_text(user, race):
    requests = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("request", lambda request: requests.append(request.url.partition(":")[0]))
        page.goto(Path(race[0]["report"]).as_uri())
        text, title = page.inner_text("body"), page.title()
        assert page.eval_on_selector("img", "image => image.naturalWidth") > 0

    assert title == "mine: Not promoted" and text.index("Worse: the gain") < 150
    assert MARKUP in text and "Rows that got worse: 40" in text
    assert set(requests) <= {"file", "data"}


def test_a_rollback_that_fails_changes_nothing_and_the_next_finishes(user, weak, race, hub):
    hub.faults["commit"] = [401]
    user.sft("rollback", "mine.yaml", status=1)
    assert champion_run(user) == race[1]["id"]

    hub.faults["commit"], commits = ["lost"], len(hub.model(REPO).commits)
    user.sft("rollback", "mine.yaml", status=1)
    assert champion_run(user) == race[1]["id"]

    assert user.json("rollback", "mine.yaml")["run"] == champion_run(user) == weak["id"]
    assert hub.model(REPO).files[WEIGHTS] == weights_of(weak)
    assert len(hub.model(REPO).commits) == commits + 1
    assert "none to go back to" in user.sft("rollback", "mine.yaml", status=2).stderr


def test_the_next_night_does_not_undo_a_rollback_and_promote_does(user, weak, race, hub):
    night = user.json("run", "mine.yaml", status=3)
    assert (ran(night), night["gate"]["verdict"]) == ([], "rolled-back")
    assert hub.model(REPO).files[WEIGHTS] == weights_of(weak)

    release = user.json("promote", night["id"][:8])
    assert hub.model(REPO).files[WEIGHTS] == weights_of(race[1])
    assert release["tag"].startswith("v3-") and release["tag"] in hub.model(REPO).tags
    assert [each["champion"]["tag"] for each in user.json("status")] == [release["tag"]]
    assert user.json("gc", "--dry-run") == []


def test_predict_picks_the_best_solution_with_a_refused_runs_model(user, race):
    asked = write_jsonl(user.folder / "rivals.jsonl", rows := cued(1, 5000))
    best = user.json("predict", "mine.yaml", "--run", race[0]["id"], "--input", asked, "--best")

    assert [best["input"]] == [row for row in rows if row["label"]] and best["of"] == 2


def test_a_merged_release_replaces_the_adapter_and_trains_nothing(user, race, hub):
    record = user.json("run", "mine.yaml", "--set", "publish.merge=true")
    files = hub.model(REPO).files
    example = re.search(r"```python\n(.*?)```", files["README.md"].decode(), re.DOTALL)[1]

    assert "train" not in ran(record) and not [name for name in files if "adapter" in name]
    assert hub.model(REPO).tags[record["published"]["tag"]] == len(hub.model(REPO).commits) - 1
    assert "peft" not in example and "Yes" in user.call("python", "-c", example).stdout


def test_a_named_set_has_its_overlap_counted_and_can_hold_a_model_back(user, race):
    teach(user, 3)
    write_jsonl(user.folder / "hard.jsonl", cued(40, 180)[6::8] + cued(40, 180)[7::8])
    options = ("--set", "validation.sets.hard=hard.jsonl", "--set", "gate.min.hard.accuracy=0.9")
    options += ("--set", "data.decontaminate=false")
    record = user.json("run", "mine.yaml", *options, "--set", "gate.tolerance=1", status=3)

    assert [record["metrics"][f"hard.{name}"] for name in ("rows", "overlap")] == [10, 10]
    assert record["gate"]["reason"] == "Out of limits: hard.accuracy is 0.5, and gate.min is 0.9."


def test_going_on_from_the_champion_keeps_what_it_knew_and_a_quiet_night_trains_nothing(user, race):
    write_jsonl(user.folder / "data/train.jsonl", cued(200, 2000))
    # The champion was trained on the first ten of these, so they must not count.
    write_jsonl(user.folder / "data/validation.jsonl", cued(10) + cued(140, 1000))
    options = ("run", "mine.yaml", "--set", "train.init_from=champion")
    options += ("--set", "train.max_steps=3", "--set", "train.learning_rate=1e-4")
    first, second = user.json(*options), user.json(*options)

    assert "train" in ran(first) and first["metrics"]["accuracy"] == 1
    assert first["gate"]["groups"] == 140
    assert "train" not in ran(second) and second["gate"]["verdict"] == "unchanged"
