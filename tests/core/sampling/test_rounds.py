"""Rounds in process. A model's file says how good it is, and its samples are made from that."""

import json
from collections import Counter

import pytest

from sft_core.config.recipe import Request, resolve
from sft_core.pipeline.pins import pin_all
from sft_core.sampling import solver
from sft_core.store.samples import Sample, opened_bank
from sft_core.text.profile import load_tokenizer
from tests.support.league import WEIGHTS, League
from tests.support.rows import write_jsonl
from tests.support.solvers import sums


@pytest.fixture
def made(monkeypatch):
    """How many samples each model has made, by its quality. The base model's is 0.5."""
    made = Counter()

    def generate(_engines, job, prompts):
        adapter, tokenizer = job.model.adapter, load_tokenizer(job.model.tokenizer)
        quality = json.loads((adapter / WEIGHTS).read_text())[0] if adapter else 0.5
        with opened_bank(job.bank_file) as bank:
            for prompt in prompts:
                a, _, b = (
                    tokenizer.decode(prompt.ids).partition("What is ")[2].partition("?")[0].split()
                )
                numbers = bank.missing(prompt.key, prompt.numbers)
                made[quality] += len(numbers)
                # The base model solves only the even problems. A better one solves odd ones too.
                is_solved = int(a) % 2 == 0 or int(a) % 20 / 20 < 2 * quality - 1
                is_solved &= quality >= 0.5
                text = f"The answer is {int(a) + int(b) + (not is_solved)}"
                bank.add(Sample(prompt.key, number, text, 4, False) for number in numbers)

    monkeypatch.setattr(solver, "generate", generate)
    return made


@pytest.fixture
def league(tmp_path, model_folder):
    problems = write_jsonl(tmp_path / "problems.jsonl", sums(160))
    sample = {"models": "champion:mine", "samples": 2, "keep": "right"}
    data = {"path": str(problems), "sample": sample, "balance": "none"}
    return League(tmp_path, model_folder(), data)


def test_a_recipe_learns_from_its_own_champion_and_is_gated_on_its_pass_rate(league, made):
    first = league.night(0.8)
    held_out = first.decision.groups

    assert (first.decision.metric, first.decision.promoted) == ("pass_rate", True)
    # Held-out problems that the generator never solved count too, or its own rate would be 1.
    assert 60 < held_out < 100 and first.reference["pass_rate"] == pytest.approx(0.5, abs=0.1)
    assert (
        first.metrics["pass_rate_low"] < first.metrics["pass_rate"] == pytest.approx(0.8, abs=0.1)
    )
    assert made == {0.5: 320, 0.8: 2 * held_out}

    second = league.night(0.4)
    assert (
        second.decision.verdict == "worse"
        and second.reference["pass_rate"] == first.metrics["pass_rate"]
    )
    assert made == {0.5: 320, 0.8: 320, 0.4: 2 * held_out}

    third = league.night(1.0, gate={"min": {"pass_rate": 0.99}})
    assert third.decision.promoted and made[0.8] == 320 and made[1.0] == 2 * held_out


def test_a_verifier_is_refreshed_on_another_recipes_champion(league, made, tmp_path, model_folder):
    league.night(0.8)
    sample = {"models": "champion:mine.yaml", "samples": 2, "keep": "all"}
    problems = str(tmp_path / "problems.jsonl")
    settings = {"name": "verifier", "data": {"path": problems, "sample": sample}}
    (tmp_path / "verifier.yaml").write_text(json.dumps({"extends": "mine.yaml", **settings}))

    def right():
        steps = league.prepare_file(tmp_path / "verifier.yaml")
        return steps["grade"].graded["data"].figures["by_generator"]["champion:mine.yaml"]["right"]

    assert right() == right() == 0.8 * 320 and made[0.8] == 320
    league.night(0.9)
    assert right() == 0.9 * 320


def test_a_sweeps_trial_samples_from_the_champion_and_solves_none_of_the_gates_problems(
    league, made
):
    champion, gates = league.night(0.8).candidate, league.found.gated.judged.ours
    prepared = league.prepare(data={"tuning": 0.5})
    validation, found = league.validate(prepared, league.train(prepared, 1.0))
    [difference, *_] = found.differences()

    assert prepared["pin"].generators["champion:mine"].champion.id == champion.id
    assert (validation.decision.metric, validation.decision.promoted) == ("pass_rate", False)
    assert (
        len(found.gated.judged.ours) > 25
        and not found.gated.judged.ours.group.isin(gates.group).any()
    )
    assert difference.metric == "pass_rate" and 0 < difference.low < difference.difference


def test_a_run_on_other_problems_samples_from_the_recipes_champion(league, made, tmp_path):
    champion = league.night(0.8).candidate
    others = write_jsonl(tmp_path / "others.jsonl", sums(10, start=500))
    trial = resolve(Request(recipe=str(tmp_path / "mine.yaml"), data=str(others)))

    assert trial.track != league.track
    assert pin_all(league.home, trial).generators["champion:mine"].champion.id == champion.id
