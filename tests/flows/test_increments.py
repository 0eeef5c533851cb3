"""Nights with `train.incremental` under `sft serve`: a full training, an increment, a fallback."""

import re

import pytest

import sft
from sft_core.config.layers import merge
from sft_core.config.steps import STEPS
from sft_core.store.champions import read_champions
from sft_core.store.home import Home
from tests.support.commands import QUICK, User, ran
from tests.support.rows import graded, look_alikes, write_jsonl

SETTINGS = {
    "data": {"path": "data"},
    "train": {"incremental": True, "max_steps": 80},
    "keep": {"runs": 1, "champions": 0},
}


class Nights(User):
    def night(self, rows, *options):
        """Through Prefect's own command."""
        write_jsonl(self.folder / f"data/{len(self.records())}.jsonl", rows)
        self.call("prefect", "deployment", "run", "sft/nightly", "--watch", *options)
        return self.records()[0]

    @property
    def champion(self):
        return read_champions(Home(self.home), "nightly").current


@pytest.fixture(scope="module")
def user(tmp_path_factory, model_folder):
    user = Nights(tmp_path_factory.mktemp("increments"))
    settings = merge(merge(QUICK, SETTINGS), {"model": {"name": str(model_folder())}})
    server = user.serve(user.recipe("nightly", **settings))
    user.environment |= user.exports
    yield user
    server.terminate()
    server.wait()


def test_three_nights_cost_what_is_new_and_the_gate_keeps_them_honest(user, monkeypatch):
    first = user.night(graded(600))
    write_jsonl(user.folder / "data/1.jsonl", added := graded(30, 1000))
    planned = user.in_process("plan", "nightly.yaml")
    second = user.night(added)
    own, scored = second.training, second.steps[5].figures["scored"]
    share = f"{own['tokens'] / own['full_tokens']:.0%} of a full training"

    assert [run.training["mode"] for run in (first, second)] == ["full", "incremental"]
    assert first.champion_moved and second.champion_moved
    assert own["tokens"] < first.training["tokens"] / 4
    assert re.search(rf"Cost: {own['tokens']:,} tokens in (about|under) [\d.]+ minutes", planned)
    assert share in second.report.read_text() and share in " ".join(
        user.in_process("show", second.id).split()
    )
    assert (
        0
        < scored["champion"]
        == scored["candidate"] - first.steps[5].figures["scored"]["candidate"]
    )

    user.in_process("gc")
    assert not first.model.exists()
    assert not ran(unchanged := user.json("run", "nightly.yaml"))
    assert unchanged["gate"]["verdict"] == "unchanged"
    monkeypatch.setenv("SFT_HOME", str(user.home))
    assert sft.reproduce(second.id).identical

    third = user.night(look_alikes(200, 2000), "-p", "settings=train.replay=0")
    report, refused = third.report.read_text(), third.refused_increment

    assert refused.gate.verdict == "worse" and refused.figures["mode"] == "incremental"
    assert third.training["mode"] == "full" and "gate refused" in third.training["mode_because"]
    assert third.champion_moved and third.gate.tries == 2 and not user.champion.lineage.start
    assert [step.name for step in third.steps] == list(STEPS)
    assert f"and the increment {refused.figures['tokens']:,}." in report
