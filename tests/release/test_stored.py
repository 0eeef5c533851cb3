"""What a release stored opens whole, and costs no retraining, in a project that has since moved."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import sft
from sft_core.base.errors import Failure
from sft_core.inference.jobs import SCORE_VERSION
from sft_core.store.champions import champions_file, read_champions
from sft_core.store.gc import collect_garbage
from sft_core.store.home import Home
from sft_core.store.outputs import Output
from sft_core.store.runs import RunKeys, read_run
from tests.release.releases import FIRST, LONG, RELEASES, SECOND, SWEEP, TRIAL, WRITTEN_IN, fields
from tests.support.commands import User, ran, statuses
from tests.support.rows import cued, write_jsonl

RUNS = ("first", "second", "withdrawn", "refused", "trial", "killed")


def user_of(release, folder):
    user = User(release.unpack(folder))
    user.said = release.said
    return user


@pytest.fixture(scope="module", params=RELEASES, ids=str)
def user(request, tmp_path_factory):
    """For the tests that change no champion."""
    return user_of(request.param, tmp_path_factory.mktemp("moved"))


@pytest.fixture(params=RELEASES, ids=str)
def fresh(request, tmp_path):
    """For those that damage the project."""
    return user_of(request.param, tmp_path)


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    """For what only the second release could store."""
    return user_of(SECOND, tmp_path_factory.mktemp("moved"))


@pytest.fixture(
    scope="module", params=[FIRST, pytest.param(SECOND, marks=pytest.mark.slow)], ids=str
)
def served(request, tmp_path_factory):
    """For the tests that change a champion, which follow one another."""
    user = user_of(request.param, tmp_path_factory.mktemp("what? 100%"))
    server = user.serve("verifier.yaml")
    yield user
    server.terminate()
    server.wait()


def assert_holds(now, then, where=""):
    """Every field is still there, with its value. There may be more."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, f"{where}.{key} is gone"
            assert_holds(now[key], value, f"{where}.{key}")
    elif isinstance(then, list):
        for index, (ours, theirs) in enumerate(zip(now, then, strict=True)):
            assert_holds(ours, theirs, f"{where}[{index}]")
    else:
        assert now == (pytest.approx(then, rel=1e-3, abs=1e-5) if type(then) is float else then), (
            where
        )


def in_home_of(user, said):
    return json.loads(json.dumps(said).replace(f"{WRITTEN_IN}/home", str(user.home)))


def lines(user, *arguments):
    return list(map(json.loads, user.in_process(*arguments).splitlines()))


def answer(user, *arguments):
    return json.loads(user.in_process(*arguments, "--json"))


def test_every_record_reads_as_it_did_with_paths_that_are_alive(user):
    records = {record["id"]: record for record in user.json("runs")}

    for name, said in user.said.items():
        if "started" in said:
            assert_holds(records[said["id"]], in_home_of(user, said), name)
    moved = [name for name in RUNS if records[user.said[name]["id"]]["champion_moved"]]
    assert moved == ["first", "second", "withdrawn", "trial"]
    assert all(
        Path(records[user.said["refused"]["id"]][key]).exists() for key in ("model", "report")
    )


def test_status_preview_and_doctor_say_what_they_said(user):
    assert_holds(user.json("status", status=1), user.said["status"])
    assert_holds(
        lines(user, "preview", "verifier.yaml", "--json", "--rows", "2"), user.said["preview"]
    )
    assert set(user.said["doctor fields"]) <= user.json("doctor", status=None)[0].keys()


def test_the_champion_predicts_what_it_predicted(user):
    predict = ("predict", "verifier.yaml", "--input", "asked.jsonl")

    assert_holds(lines(user, *predict), user.said["predict"])
    assert_holds(lines(user, *predict, "--best"), user.said["best"])


def test_scoring_gives_the_released_scores_for_as_long_as_its_version_is_the_released_one(user):
    shutil.rmtree(user.home / "outputs/score")
    found, released = answer(user, "eval", "verifier.yaml"), user.said["eval"]
    scores = ("accuracy", "auroc", "brier", "loss", "loss_per_byte")

    assert fields(released) <= fields(found)
    assert SCORE_VERSION == "1"
    assert_holds(found["metrics"], {name: released["metrics"][name] for name in scores})


@pytest.mark.slow
def test_its_runs_can_be_compared_and_trained_again(fresh):
    second = fresh.said["second"]
    compared = fresh.json("compare", fresh.said["first"]["id"], second["id"])
    again = fresh.json("reproduce", second["id"])

    assert compared["differences"][0]["value"] == second["metrics"]["accuracy"]
    assert again["same_tokens"] and again["losses"][1] == pytest.approx(
        again["losses"][0], rel=0.05
    )


@pytest.mark.parametrize("fresh", [FIRST], indirect=True, ids=str)
def test_a_missing_base_is_called_missing_with_the_way_to_point_at_it(fresh):
    shutil.rmtree(fresh.folder / "base")
    error = fresh.sft("predict", "verifier.yaml", "--input", "asked.jsonl", status=2).stderr

    assert "is missing" in error and "model.name" in error


def test_a_setting_of_a_later_version_leaves_the_list_whole_and_a_later_format_is_named(fresh):
    home = Home(fresh.home)
    file = champions_file(home, "verifier")
    stored = json.loads(file.read_text())
    recipe = stored["history"][-1]["recipe"]
    recipe["train"]["later"], recipe["later"] = 1, {"key": 2}
    recipe["validation"]["slice_by"][0]["later"] = 3
    file.write_text(json.dumps(stored))
    champions = read_champions(home, "verifier")
    champions.save(file)

    assert champions.current.recipe.train.max_steps == 150
    assert json.loads(file.read_text()) == stored
    for later in (stored | {"format": 2}, stored | {"later": 1}):
        file.write_text(json.dumps(later))
        with pytest.raises(Failure, match="newer sft"):
            read_champions(home, "verifier")
        assert "champion" not in [each.kind for each in collect_garbage(home)]


def test_every_output_is_intact(fresh):
    folders = list(fresh.home.glob("outputs/*/*"))
    # Base weights are links to where the project was, and are linked again.
    damaged = {folder.parent.name for folder in folders if not Output.at(folder)}

    assert len(folders) > 30 and damaged <= {"weights"}


def test_a_published_export_gives_what_its_champion_gave(second, tmp_path, monkeypatch):
    monkeypatch.setenv("SFT_HOME", str(tmp_path))
    with sft.load(second.folder / "exported", model=second.folder / "base") as model:
        assert_holds(model.predict(second.folder / "asked.jsonl"), second.said["exported"])


def test_gc_keeps_the_samples_of_a_recipe_and_the_trials_of_a_sweep(second):
    home = Home(second.home)
    garbage = {each.path for each in collect_garbage(home, dry_run=True)}
    trials = [read_run(home, run["id"]) for run in second.said["sweep"]["runs"]]
    used = RunKeys.of(home, second.said["sampler"]["id"]).used
    [bank] = [home.samples(key) for key in used if home.samples(key).exists()]

    assert len(trials) == 2 and all(each.model.exists() for each in trials)
    assert garbage.isdisjoint([bank, *(each.model.parent for each in trials)])


@pytest.mark.slow
def test_a_mix_a_sweep_and_a_recipe_that_samples_run_again_with_nothing_to_make(tmp_path):
    user = user_of(SECOND, tmp_path)
    sweep = user.json("sweep", *SWEEP)
    records = [user.json("show", each["id"]) for each in sweep["runs"]]
    records += [user.json("run", "mix.yaml"), user.json("run", "sampler.yaml", status=None)]

    assert fields(user.said["sweep"]) <= fields(sweep)
    assert [statuses(record)["train"] for record in records] == ["cached"] * 4
    assert records[-2]["gate"]["verdict"] == "unchanged"
    assert statuses(records[-1])["sample"] == "cached" and records[-1]["gate"]


def test_the_same_night_trains_nothing_and_the_database_stays_in_the_home(served):
    record = served.json("run", "verifier.yaml")

    assert "train" not in ran(record) and record["gate"]["verdict"] == "unchanged"
    assert not record["champion_moved"]
    assert (served.home / "prefect/prefect.db").exists()
    assert not (served.folder.parent / "what").exists()


@pytest.mark.slow
def test_the_trial_has_its_champion_and_trains_nothing(served):
    record = served.json("run", *TRIAL)

    assert (record["line"], record["gate"]["verdict"]) == (
        served.said["trial"]["line"],
        "unchanged",
    )
    assert "train" not in ran(record)


def test_the_half_trained_run_resumes_on_its_own_data_and_names_what_has_changed(served):
    with (served.folder / "data/train.jsonl").open("a") as file:
        file.write(json.dumps(cued(1, 9000)[0]) + "\n")
    recipe = json.loads((served.folder / "verifier.yaml").read_text())
    (served.folder / "verifier.yaml").write_text(json.dumps(recipe | {"gate": {"min_groups": 999}}))
    done = served.sft("resume", served.said["killed"]["id"], "--json", status=3)
    (served.folder / "verifier.yaml").write_text(json.dumps(recipe))
    record = json.loads(done.stdout)
    figures = record["steps"][4]["figures"]
    former = served.said["killed"]["settings"]["data"].get("decontaminate")

    assert (figures["resumed_from"], f"train.max_steps={figures['steps']}") == (20, LONG[1])
    assert [line for line in done.stderr.splitlines() if " changed from " in line] == [
        f"  data.decontaminate changed from {former} to True",  # Its default has changed.
        "  gate.min_groups changed from 30 to 999",
    ]


@pytest.mark.slow
def test_the_rollback_still_stands_for_a_night_and_for_eval(served):
    write_jsonl(served.folder / "data/train.jsonl", cued(200, taught=4))
    night = served.json("run", "verifier.yaml", status=3)
    asked = answer(served, "eval", "verifier.yaml", "--run", served.said["withdrawn"]["id"])

    assert "train" not in ran(night) and night["gate"]["verdict"] == "rolled-back"
    assert asked["gate"] == night["gate"]


@pytest.mark.slow
def test_a_run_that_stops_after_validating_would_be_promoted_and_is_not(served):
    served.json("rollback", "verifier.yaml")
    write_jsonl(served.folder / "data/train.jsonl", cued(200, taught=3))
    shown = served.sft("run", "verifier.yaml", *LONG, "--until", "validate").stdout
    record = served.json("runs")[0]

    assert "verifier would be promoted" in shown and "Would be promoted: the gain" in shown
    assert record["gate"]["promoted"] and not record["champion_moved"]
    assert "would be promoted" in served.sft("runs").stdout
    assert "<h1>Would be promoted</h1>" in Path(record["report"]).read_text()
    assert read_champions(Home(served.home), "verifier").current.run == served.said["first"]["id"]


def test_the_refused_run_can_be_promoted_and_rolled_back(served):
    release = served.json("promote", served.said["refused"]["id"])
    weights = (Path(release["folder"]), Path(in_home_of(served, served.said["refused"])["model"]))
    ours, theirs = (load_file(each / "adapter_model.safetensors") for each in weights)

    assert release["tag"].startswith("v4-") and all(ours[n].equal(theirs[n]) for n in theirs)
    assert fields(served.said["rollback"]) <= fields(served.json("rollback", "verifier.yaml"))
