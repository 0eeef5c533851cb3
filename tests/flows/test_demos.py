"""The demo sizes, with the real models. Each takes minutes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sft_core.config.steps import ALL_STEPS, STEPS
from sft_core.data.tables import both_sides, read_rows
from tests.support.commands import User, ran
from tests.support.families import needs_llama_cpp
from tests.support.rows import write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


@pytest.mark.parametrize("recipe", ["cot-verify", "quirky"])
def test_a_classifying_demo_goes_from_chance_to_right(recipe, tmp_path):
    """In the precision that every processor has."""
    record = User(tmp_path).json("run", recipe, "--demo", "--set", "model.dtype=float32")

    assert ran(record) == list(STEPS)
    assert record["reference"]["accuracy"] == pytest.approx(0.5, abs=0.1)
    assert record["metrics"]["accuracy"] >= 0.8


@needs_llama_cpp
def test_the_demos_verifier_as_a_gguf_gives_our_log_odds_and_is_refused_if_too_coarse(tmp_path):
    user, options = User(tmp_path), ("cot-verify", "--demo", "--set", "model.dtype=float32")
    user.sft("run", *options)
    export = ("export", *options, "--format", "gguf", "--out", "out", "--quantize")
    found = user.json(*export, "F32")
    files = user.home.glob("outputs/score/*/scores.parquet")
    tables = sorted(files, key=lambda file: file.stat().st_mtime)
    ours, *_, theirs = (
        it for it in map(pd.read_parquet, tables) if it.id.equals(pd.read_parquet(tables[0]).id)
    )
    difference = np.diff(np.stack(ours.choices)) - np.diff(np.stack(theirs.choices))

    assert 0 < np.abs(difference).max() < 1e-3
    assert found["metrics"]["accuracy"] == found["reference"]["accuracy"]
    assert "Q2_K GGUF is refused" in user.sft(*export, "Q2_K", status=1).stderr


def test_the_chat_demo_lowers_perplexity_and_answers_in_the_manner_taught(tmp_path):
    user = User(tmp_path)
    turn = {"role": "user", "content": "A box has 12 pens and gets 3 more. How many now?"}
    record = user.json("run", "chat", "--demo")
    asked = write_jsonl(tmp_path / "asked.jsonl", [{"messages": [turn]}])
    answer = user.json("predict", "chat", "--demo", "--input", asked, "--max-new-tokens", 4)

    assert ran(record) == list(STEPS)
    assert record["metrics"]["perplexity"] < record["reference"]["perplexity"] / 2
    assert (answer["response"], answer["cut_off"]) == ("Work it out:", True)


def test_the_preference_demo_learns_which_answer_is_the_better(tmp_path):
    record = User(tmp_path).json("run", "prefer", "--demo", "--set", "model.dtype=float32")

    assert ran(record) == list(STEPS) and record["gate"]["promoted"]
    assert record["reference"]["preference_accuracy"] == 0.5
    assert record["metrics"]["preference_accuracy"] >= 0.8


@pytest.mark.parametrize("seed", [42, 1])
@pytest.mark.parametrize(
    ("recipe", "metric", "least", "by_chance"),
    [("step-verify", "first_error_f1", 0.8, 0.3), ("critic", "accuracy", 0.85, 0.55)],
)
def test_a_demo_finds_the_wrong_step_that_no_place_or_length_gives_away(
    tmp_path, recipe, metric, least, by_chance, seed
):
    options = ("--demo", "--set", "model.dtype=float32", "--set", f"train.seed={seed}")
    record = User(tmp_path).json("run", recipe, *options)

    assert ran(record) == list(STEPS) and record["gate"]["promoted"]
    assert record["metrics"][metric] >= least and record["metrics"][f"blind_{metric}"] < by_chance


@pytest.mark.parametrize("seed", range(3))
def test_a_verifier_made_from_problems_alone_beats_the_majority(tmp_path, seed):
    user, options = User(tmp_path), ("run", "sample-verify", "--demo")
    options += ("--set", f"train.seed={seed}", "--set", f"data.sample.seed={seed}")
    record = user.json(*options)
    rows = Path(record["steps"][ALL_STEPS.index("balance")]["output"]) / "rows"
    trained, held = ({row.question for row in read_rows(file)} for file in both_sides(rows))

    assert ran(record) == list(ALL_STEPS) and record["metrics"]["vote_gain_low"] > 0
    assert len(held) > 200 and trained.isdisjoint(held)
    assert not ran(user.json(*options))
