import os
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

from sft_core.config.recipe import Request, resolve
from sft_core.store.champions import Champion, Champions, champion_folder, champions_file
from sft_core.store.gc import collect_garbage
from sft_core.store.home import Home
from sft_core.store.models import ModelPin, StoredRecipe
from sft_core.store.runs import Decision, RunKeys, RunRecord, StepRecord, read_run, run_lock


class Store:
    def __init__(self, folder):
        self.home, self.runs = Home(folder), 0

    def run(self, key, trained=True, days_ago=0, also=(), **fields):
        """A run, newer than the last, which has one output and one folder of checkpoints."""
        self.runs += 1
        for folder in (self.home.output("train", key), self.home.work(key)):
            folder.mkdir(parents=True, exist_ok=True)
        RunKeys(used=(key, *also)).store(self.home, str(self.runs))
        RunRecord(
            id=str(self.runs),
            recipe="mine",
            started=datetime.now(UTC) - timedelta(days=days_ago),
            steps=(StepRecord(name="train", status="ran" if trained else "skipped"),),
            **{"state": "completed", "settings": {"keep": {"runs": 2, "champions": 1}}} | fields,
        ).store(self.home)
        return str(self.runs)

    def crown(self, *anchors, run, track="mine", base="base"):
        common = {
            "recipe": StoredRecipe.of(resolve(Request(recipe="chat", model=str(base))).recipe),
            "base": ModelPin(name="base", revision=""),
            "promoted": datetime.now(UTC),
            "decision": Decision(promoted=True, reason="", metric="", groups=0),
        }
        history = [
            Champion(id=f"m{n}", anchor=a, run=run, base_digest="", files={}, metrics={}, **common)
            for n, a in enumerate(anchors)
        ]
        for each in history:
            champion_folder(self.home, track, each.id).mkdir(parents=True)
        Champions(history=history).save(champions_file(self.home, track))

    def left(self, pattern="outputs/train/*"):
        collect_garbage(self.home)
        return "".join(sorted(path.name for path in self.home.root.glob(pattern)))


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path)


def test_recent_runs_are_kept_and_a_dry_run_deletes_nothing(store):
    for key in "abcd":
        store.run(key)

    assert {each.path.name for each in collect_garbage(store.home, dry_run=True)} == {"a", "b"}
    assert store.home.output("train", "a").exists()
    assert store.left() == store.left("work/*") == "cd"


def test_a_night_that_scored_nothing_counts_as_one_with_the_night_that_trained(store):
    for key in "abc":
        store.run(key, also=[f"scores of {key}"])
        store.run(key)

    assert store.left() == "bc"


def test_a_run_that_was_cancelled_early_is_not_the_twin_of_every_other(store):
    for key in "abc":
        store.run(key, also=["d"])
    store.run("d", trained=False, state="failed", interrupted="cancelled")

    assert store.left() == "bcd"


def test_neither_unchanged_nor_broken_nights_push_out_a_model(store):
    for key in "abbbb":
        store.run(key)
    for key in "wxyz":
        store.run(key, trained=False, state="failed")

    assert store.left() == "abyz"


def test_a_live_or_resumable_run_keeps_its_files_however_old(store):
    store.run("a", days_ago=99)
    store.run("b", days_ago=99, state="failed", interrupted="crashed", resumable_by="deployment")
    with store.home.lock(run_lock(store.run("c", days_ago=99, state="running"))):
        assert store.left("work/*") == "bc"


def test_the_champion_its_run_those_before_it_and_their_anchors_are_kept(store):
    store.crown(None, None, "m1", "m1", None, run=store.run("a", days_ago=99))

    assert store.left("champions/mine/m*") == "m1m3m4"
    assert store.left() == "a"


def test_what_no_run_claims_goes_after_a_day_unless_it_is_being_written(store):
    for key in "abc":
        store.home.output("train", key * 32).mkdir(parents=True)
    for key in "ab":
        os.utime(store.home.output("train", key * 32), (0, 0))

    with store.home.lock("b" * 32):
        assert store.left() == "b" * 32 + "c" * 32


def test_in_a_home_that_is_also_the_users_folder_only_what_sft_made_is_deleted(store):
    theirs = ["outputs/2025-01-02/10-30-00/log", "work/notes.txt", "work/sft-training/a.py"]
    theirs += ["samples/a.jsonl", "runs/first/report.html", "trash/draft.txt"]
    names = ("device-host-0", "rehearsal-a_345678", f"reproduce-{uuid4()}", "sft-scratch-12345678")
    ours = [*(f"work/{name}/file" for name in names), f"trash/{uuid4().hex}/file"]
    for file in (store.home.root / name for name in (*theirs, *ours)):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    for path in store.home.root.rglob("*"):
        os.utime(path, (0, 0))
    collect_garbage(store.home)

    assert [name for name in (*theirs, *ours) if (store.home.root / name).exists()] == theirs


@pytest.mark.parametrize("key", ["sample", "critiques"])
def test_samples_go_only_when_a_later_run_has_sampled_and_graded_with_the_same_settings(store, key):
    def sampled(bank, seed, status="ran", **fields):
        store.home.samples(bank).mkdir(parents=True)
        settings = {"keep": {"runs": 1, "days": 7}, "data": {key: {"seed": seed}}}
        record = read_run(store.home, store.run(bank * 2, also=[bank], settings=settings, **fields))
        record.but(steps=(StepRecord(name="grade", status=status),)).store(store.home)

    sampled("a", 0, days_ago=40)
    sampled("b", 0, days_ago=30)
    sampled("c", 0, "failed", days_ago=20)
    for bank, seed in zip("def", (1, 1, 2), strict=True):
        sampled(bank, seed, days_ago=10, request={"overrides": {"data": {}}})

    assert store.left("samples/*") == "bcef"


def test_samples_stay_when_the_record_of_their_run_is_gone(store):
    (bank := store.home.samples("a" * 32)).mkdir(parents=True)
    os.utime(bank, (0, 0))

    assert store.left("samples/*") == bank.name


def test_a_model_stays_while_another_recipe_or_its_champion_stands_on_it(store, tmp_path):
    for key in "abcde":
        store.run(key)
    store.crown(None, None, None, None, run="gone")
    (link := tmp_path / "my-base").symlink_to(store.home.output("train", "a") / "model")
    start = champion_folder(store.home, "mine", "m1") / "model"
    settings = {"model": {"name": str(link)}, "train": {"init_from": str(start)}}
    store.run("x", days_ago=99, line="other", settings=settings)
    store.crown(None, run="gone", track="third", base=store.home.output("train", "c") / "model")

    assert store.left() == "acde"
    assert store.left("champions/mine/m*") == "m1m2m3"
