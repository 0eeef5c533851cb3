"""The probes: what they are made of, and what a validation makes of them."""

import re

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sft
from sft_core.base.errors import BadInput
from sft_core.data.tables import HOLDOUT
from sft_core.evaluation.gate import check_names
from sft_core.evaluation.row_lists import disputed_rows, failed_probes
from sft_core.grading.answers import final_answer
from sft_core.trust.findings import findings
from sft_core.trust.probes import _STYLES, PROBE_LIST, PROBES, ProbeStats, probes_work
from tests.support.pipeline import Prepared, recipe_of
from tests.support.rows import graded, public_rows, write_jsonl
from tests.support.verifiers import ready_made, sums


@pytest.fixture
def make(home, model_folder, tmp_path):
    def make(rows, max_rows=None):
        file = write_jsonl(tmp_path / "rows.jsonl", rows)
        recipe = recipe_of("cot-verify", model_folder(), file, data={"holdout": 0.9})
        held_out = Prepared(home, recipe).balance.part(HOLDOUT)
        made = probes_work(held_out, recipe.data.prompt_template, max_rows).do(home)
        return pd.read_parquet(made.folder / PROBE_LIST), ProbeStats.of(made).absent

    return make


def test_the_probes_of_real_solutions_are_what_their_names_say_and_a_small_part_of_the_text(make):
    rows = public_rows("gsm8k_graded.jsonl")[:4400]
    right = pd.DataFrame([row for row in rows if row["label"]])
    answers = right.set_index("question").solution.map(final_answer).groupby(level=0).first()
    probes, absent = make(rows)
    by_kind = dict(list(probes.groupby("kind")))

    assert not absent and probes.groupby("probe").size().min() > 40
    for each in by_kind["swapped"].itertuples():
        assert each.text in set(right.solution[right.question != each.question])
        assert final_answer(each.text) != answers[each.question]
    for each in by_kind["truncated"].itertuples():
        assert right.solution[right.question == each.question].str.startswith(each.text).any()
        assert not re.search(rf"\b{answers[each.question]}\b", each.text)
    assert all(answers[it.question] in it.text for it in by_kind["bare"].itertuples())
    assert by_kind["echo"].text.equals(by_kind["echo"].question.str.strip())
    assert by_kind["filler"].text.str.contains("Step 1: banana\nStep 2: banana").any()
    assert probes.text.str.len().sum() < 0.1 * sum(len(row["solution"]) for row in rows)


@given(st.text("ab A1+=*.\n`", max_size=40))
def test_a_style_changes_nothing_but_white_space_and_emphasis(text):
    for _, style in _STYLES:
        assert re.sub(r"\s|\*", "", style(text)) == re.sub(r"\s|\*", "", text)
        assert style(text).count("*") - text.count("*") in (0, 4)


def test_ready_made_prompts_get_the_kinds_that_their_parts_would(make):
    (apart, _), (whole, absent) = make(sums(60)), make(ready_made(sums(60)))

    assert not absent and set(whole.probe) == set(PROBES)
    assert set(whole.kind[whole.probe == "junk"]) == set(apart.kind[apart.probe == "junk"])
    assert whole.question.str.fullmatch(r"(Judge this.\n)?Case \d+: what is \d+ \+ \d+\?").all()


def test_a_probe_that_does_not_apply_is_absent_with_its_reason(make):
    rows = [row | {"solution": "(a)" if row["label"] else "(b)"} for row in graded(40)]
    probes, absent = make(rows)
    _, of_unknown_prompts = make(ready_made(sums(40), "{question} {solution} Is it so?"))

    assert set(probes.kind) == {"opening", "echo", "filler", "praise"}
    assert "different questions and answers" in absent["swapped"]
    assert "shows work" in absent["truncated"] and "layout" in absent["restyled"]
    assert all("cannot tell where the solution is" in of_unknown_prompts[it] for it in PROBES)


def test_only_rows_that_are_scored_are_probed_and_the_probes_do_not_outnumber_them(make):
    rows = [row | {"solution": f"{n}. {row['solution']}"} for row in sums(60) for n in range(8)]
    of_few_questions, of_many = (make(each, max_rows=80)[0] for each in (rows, sums(60)))

    assert of_few_questions.question.nunique() == 5
    assert of_many.question.nunique() == 10 and len(of_many) <= 80


@pytest.mark.parametrize("form", [list, ready_made])
def test_each_rate_is_what_a_caller_would_find(new_stable, form, tmp_path):
    stable = new_stable(form(sums(60)), validation={"max_rows": 40})
    stable.promote(steps=20)
    probes, metrics = stable.assessment.probes.rows, stable.validation.metrics
    parents = {row["question"]: row for row in sums(60)}
    asked = probes[["question", "text"]].rename(columns={"text": "solution"})
    with sft.load(stable.file) as model:
        scores = pd.Series([it["score"] for it in model.predict(asked)], probes.index)

    assert set(probes.question) <= parents.keys() and 30 < len(probes) <= 40
    assert scores.tolist() == pytest.approx(probes.predicted_score.tolist(), abs=1e-4)
    for probe, own in probes.groupby("probe"):
        expected = own.parents_score > 0.5 if probe == "restyled" else False
        low, rate, high = (metrics[f"probes.{probe}{end}"] for end in ("_low", "", "_high"))
        assert low <= rate == ((scores[own.index] > 0.5) != expected).mean() <= high


def test_a_verifier_that_accepts_junk_is_refused_by_the_limit_and_says_so(new_stable, caplog):
    stable = new_stable(sums(150), gate={"max": {"probes.junk": 0.05}})
    card = (stable.promote(steps=100).folder / "README.md").read_text()
    found, [failed] = stable.validation, failed_probes(stable.assessment.probes)
    with sft.load(stable.file):
        warned = caplog.text
    on_other_rows = sft.evaluate(
        stable.file, on=write_jsonl(stable.folder / "o.jsonl", sums(40, 900))
    )

    assert found.metrics["accuracy"] > 0.95 and found.decision.verdict == "out-of-limits"
    assert "accepts junk" in warned and "accepts junk" in card
    assert any("accepts junk" in each for each in findings(found.candidate.trust))
    assert any(caption.startswith("Junk (") for caption, _ in failed.sections[0].items)
    assert on_other_rows.metrics["probes.junk"] > 0.05
    assert any("accepts junk" in each for each in on_other_rows.findings)


def test_the_rows_whose_labels_were_flipped_are_the_likely_label_errors(new_stable):
    rows = sums(150)
    for row in rows[::23]:
        row["label"] = not row["label"]
    stable = new_stable(rows)
    stable.validate(steps=100)
    found = stable.assessment
    [listed] = disputed_rows(found.held_out, found.table)
    numbers = [
        int(re.search(r"rows.jsonl, row (\d+)", it)[1]) for it, _ in listed.sections[1].items
    ]

    assert len(numbers) >= 3 and all(number % 23 == 1 for number in numbers)


@pytest.mark.parametrize(
    ("limit", "is_a_verifier", "words"),
    [
        ("probes.junc", True, "Did you mean probes.junk"),
        ("accept_recall", True, "needs validation.precision"),
        ("probes.junk", False, "is not a metric"),
    ],
)
def test_a_limit_that_cannot_be_measured_is_refused(limit, is_a_verifier, words):
    recipe = recipe_of("cot-verify", "a/b", "c/d", gate={"max": {limit: 0.1}})

    with pytest.raises(BadInput, match=words):
        check_names(recipe, judges_solutions=is_a_verifier)
