"""A step verifier: its scores beside transformers', and all that is built on them."""

import json
import runpy
from itertools import product
from random import Random

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import sft
from sft_core.data.tables import HOLDOUT, read_rows
from sft_core.evaluation.row_lists import quoted_rows
from sft_core.inference.engine import Engine
from sft_core.release.card import usage_example
from sft_core.reports import html, markdown
from tests.core.metrics.test_first_error import as_processbench_does
from tests.support.engines import children_in_process
from tests.support.pipeline import ROOT
from tests.support.rows import write_jsonl
from tests.support.steps import scores_prefix_by_prefix, stepwise
from tests.support.tokenizers import FAMILIES
from tests.support.verifiers import Stable

STEPS = {"extends": "step-verify", "data": {"first_step": 0}}
SOLUTION = ["Then 11 is good", "Then 12\nis\n\nbad", "Then 10 is good", "10"]


def whole(rows):
    return [
        {
            "question": it["question"],
            "solution": "\n\n".join(it["steps"]),
            "label": it["first_error"] < 0,
        }
        for it in rows
    ]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("steps")
    exam = [
        {"problem": it["question"], "steps": it["steps"], "label": it["first_error"]}
        for it in stepwise(40, 500)
    ]
    files = {"exam": exam, "whole": whole(stepwise(20, 600))}
    sets = {name: str(write_jsonl(folder / f"{name}.jsonl", rows)) for name, rows in files.items()}
    with children_in_process():
        stable = Stable(folder, model_folder(), stepwise(120), **STEPS, validation={"sets": sets})
        stable.promote(steps=60)
    return stable


@pytest.fixture
def stable(trained, monkeypatch, in_process):
    monkeypatch.setenv("SFT_HOME", str(trained.home.root))
    return trained


def held_out(stable):
    rows = list(read_rows(stable.prepared.balance.folder / HOLDOUT))
    asked = [{"question": it.example.fields["question"], "steps": it.example.steps} for it in rows]
    return rows, asked


@pytest.mark.parametrize(
    ("template", "shares"), [*product(FAMILIES, [True]), ("qwen2_5", False), ("qwen3", False)]
)
def test_step_scores_are_those_of_transformers_prefix_by_prefix(
    new_stable, model_folder, capsys, template, shares
):
    stable = new_stable(
        stepwise(8), model_folder(template), **STEPS, train={"share_prefixes": shares}
    )
    folder = stable.promote().folder
    model = AutoPeftModelForCausalLM.from_pretrained(folder).eval()
    tokenizer, (rows, asked) = AutoTokenizer.from_pretrained(folder), held_out(stable)
    asked.append({"question": "Why?", "steps": SOLUTION})
    expected = [scores_prefix_by_prefix(model, tokenizer, **row) for row in asked]
    validated = stable.assessment.held_out.ours.predicted_step_scores
    with sft.load(stable.file) as verifier:
        served = [each["step_scores"] for each in verifier.predict(asked)]
        [prefixes] = verifier.score_steps(["Why?"], [[SOLUTION[:n] for n in (1, 2, 3)]])
    candidate = stable.validation.candidate
    capsys.readouterr()
    exec(usage_example(candidate, candidate.tokenizer.path, str(folder), True), {})
    printed = [eval(line)["Yes"] for line in capsys.readouterr().out.splitlines()]
    cards = scores_prefix_by_prefix(
        model, tokenizer, "What is 7 + 5?", ["7 + 5 = 12.", "The answer is 12."]
    )

    assert np.ptp(expected[-1]) > 1e-3
    assert served == [pytest.approx(each, abs=1e-4) for each in expected]
    assert [validated[it.id] for it in rows] == [
        pytest.approx(it, abs=1e-4) for it in expected[:-1]
    ]
    assert prefixes == [pytest.approx(expected[-1][:n], abs=1e-4) for n in (1, 2, 3)]
    assert printed == pytest.approx(cards, abs=1e-4)


def test_the_gate_has_processbenchs_metric_of_what_a_caller_gets(stable):
    (rows, asked), found = held_out(stable), stable.validation
    named = [each["first_error"] for each in sft.predict(stable.file, asked)]
    flawed, clean, f1 = as_processbench_does([row.first_error for row in rows], named)
    metrics = found.metrics

    assert (metrics["error_accuracy"], metrics["clean_accuracy"]) == (flawed, clean)
    assert metrics["first_error_f1"] == pytest.approx(f1) and f1 > 0.9
    assert (found.decision.metric, found.decision.verdict) == ("first_error_f1", "promoted")
    assert metrics["blind_first_error_f1"] < 0.5 and metrics["blind_f1_gain_low"] > 0.3
    assert metrics["right_answer_error_accuracy"] > 0.9 and metrics["lowest_on_last"] < 0.6
    assert metrics["oracle"] == 1 and {"weighted_vote", "probes.junk"} <= metrics.keys()


def test_a_named_set_has_the_metrics_that_its_labels_allow(stable):
    metrics = stable.validation.metrics

    assert metrics["exam.first_error_f1"] > 0.9 > 0.5 > metrics["exam.blind_first_error_f1"]
    assert metrics["whole.accuracy"] > 0.9 and "whole.first_error_f1" not in metrics


def test_eval_writes_each_rows_step_scores_and_slices_by_any_column(stable, tmp_path):
    file = tmp_path / "rows.jsonl"
    found = sft.evaluate(stable.file, by="first_error", against="base", rows=file)
    rows = list(map(json.loads, file.read_text().splitlines()))

    assert found.metrics["first_error_f1"] == stable.validation.metrics["first_error_f1"]
    assert all(len(row["step_scores"]) == len(row["steps"]) for row in rows)
    assert {"clean_accuracy", "error_accuracy"} <= {n for it in found.slices for n in it.metrics}


@pytest.mark.parametrize(
    ("aggregate", "combine"), [("min", min), ("product", np.prod), ("last", lambda it: it[-1])]
)
def test_the_score_and_the_reward_are_the_aggregate(stable, aggregate, combine):
    text = "Then 11 is good\n\nThen 12 was bad\n\nThen 10 is good"
    with sft.load(stable.file, overrides={"validation.aggregate": aggregate}) as verifier:
        [found] = verifier.predict([{"question": "Question 1", "solution": text}])
        rewards = verifier.reward(["Question 1"] * 3, [text, " ", "good\n\n" * 501])

    assert found["first_error"] == 1 and len(found["step_scores"]) == 3
    assert found["score"] == pytest.approx(combine(found["step_scores"]))
    assert rewards == [pytest.approx(found["score"], abs=1e-5), 0, 0]
    assert ("calibrated" in found) == (aggregate == "min")


def test_beams_may_be_unfinished_and_what_they_share_is_computed_once(stable, monkeypatch):
    positions, losses = [], Engine.losses
    trunk = "".join(f"Then {n} is good\n\n" for n in range(10, 22))
    beams = [f"{trunk}Then {n} is {'good' if n % 2 else 'bad'}\n\n" for n in range(30, 46)]

    def counting(*arguments, **options):
        positions.append((found := losses(*arguments, **options)).positions)
        return found

    with sft.load(stable.file) as verifier:
        monkeypatch.setattr(Engine, "losses", counting)
        [[alone]] = verifier.score_steps(["Question 1"], [[beams[0] + "<|im_end|>"]])
        scores, nothing, odd = verifier.score_steps(
            ["Question 1", "Question 2", "Question 3"], [beams, [], ["", "good\n\n<|im_start|>a"]]
        )
        with pytest.raises(sft.BadInput, match="a list of solutions for each"):
            verifier.score_steps(["Question 1"], beams[:1])

    assert [len(each) for each in scores] == [13] * 16 and (nothing, odd) == ([], [[], [0, 0]])
    assert scores[0] == pytest.approx(alone, abs=1e-4)
    assert sum(positions[1:]) < 2.2 * positions[0]


def test_the_examples_beam_search_finds_the_one_clean_solution_among_hundreds(stable, model_folder):
    example = runpy.run_path(str(ROOT / "examples/beam_search.py"))

    def propose(_question, so_far):
        words = Random(so_far).sample(["is good", *["was bad"] * 3], 4)
        texts = (f"{so_far}Then 1{at} {word}\n\n" for at, word in enumerate(words))
        return [example["Beam"](text, is_finished=text.count("Then") == 4) for text in texts]

    torch.manual_seed(0)
    with sft.load(stable.file) as verifier:
        solution, score = example["beam_search"](verifier, propose, "Question 1", width=2)
        policy = example["sampling_from"](model_folder(), most_tokens=5)
        sampled, _ = example["beam_search"](verifier, policy, "Question 1", most_steps=2)

    assert solution.count("good") == 4 and score > 0.5 and sampled


def test_the_report_colours_each_step_by_its_score(stable):
    found = stable.assessment
    sections = list(quoted_rows(found.held_out, found.table))
    page, shown = html.render("", sections), sections[0].sections[0]

    assert shown.caption.startswith("The first wrong step is named")
    assert [
        it.score < 0.5 and it.text.endswith("bad") for it in shown.steps if it.is_first_error
    ] == [True]
    assert page.count('<li style="background: hsl(') == sum(
        len(it.steps) for it in sections[0].sections
    )
    assert "was bad  ← labelled wrong" in markdown.render(sections)


def test_an_export_needs_no_recipe_to_score_as_the_champion_does(new_stable):
    own = {"data": {"first_step": 0, "step_separator": "|"}, "validation": {"aggregate": "last"}}
    stable = new_stable(stepwise(20), **STEPS | own)
    folder, rows = stable.promote().folder, [{"question": "Q", "solution": "a|b|c"}]
    with sft.load(folder) as exported:
        [found] = exported.predict(rows)

    assert found == sft.predict(stable.file, rows)[0] and "calibrated" in found
    assert found["score"] == pytest.approx(found["step_scores"][2])


@pytest.mark.parametrize("first", ["steps", "verifier"])
def test_a_verifier_of_the_other_kind_faces_the_champion_at_its_best(new_stable, first):
    as_whole = {"columns": {"solution": "steps"}, "label": "first_error == -1"}
    kinds = {"steps": STEPS, "verifier": {"data": as_whole}}
    rows = [it | {"steps": "\n\n".join(it["steps"])} for it in stepwise(60)]
    (champion := new_stable(rows, **kinds.pop(first))).promote(steps=60)
    (candidate := new_stable(rows, **kinds.popitem()[1])).validate()

    assert (
        candidate.validation.reference["accuracy"] == champion.validation.metrics["accuracy"] > 0.7
    )
    assert not candidate.validation.decision.promoted


def test_the_blind_guesser_finds_an_error_that_its_place_gives_away(new_stable):
    rows = stepwise(150)
    for row in (row for row in rows if row["first_error"] >= 0):
        row |= {"steps": [*row["steps"], "Then 10 is good" * 2], "first_error": len(row["steps"])}
    (stable := new_stable(rows, **STEPS)).validate()

    assert stable.validation.metrics["blind_first_error_f1"] > 0.95
