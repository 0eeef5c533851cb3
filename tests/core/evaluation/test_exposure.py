"""No figure counts a row whose question a model was trained on, in whatever instruction."""

import shutil

import pandas as pd
import pytest

from sft_core.base.errors import BadInput
from sft_core.evaluation.exposure import QUESTIONS, were_trained_on
from sft_core.model.files import load_champion
from tests.support.league import League
from tests.support.rows import graded, write_jsonl


def wrapped(rows, wrapper="Solve: {}"):
    return [row | {"question": wrapper.format(row["question"])} for row in rows]


@pytest.fixture
def league(tmp_path, model_folder):
    return League(tmp_path, model_folder(), write_jsonl(tmp_path / "rows.jsonl", graded(100)))


def trained_numbers(prepared):
    rows = pd.read_parquet(prepared["balance"].folder / "rows/train.parquet")
    return set(rows.body.str.extract(r"Question (\d+)")[0].astype(int))


def test_a_set_is_kept_out_of_training_and_measured_on_what_neither_model_has_seen(
    league, tmp_path
):
    write_jsonl(tmp_path / "exam.jsonl", wrapped(graded(60, start=50)))
    exam = {"validation": {"sets": {"exam": "exam.jsonl"}}}
    seen = len(trained_numbers(league.prepare()) - set(range(50)))
    assert max(trained_numbers(league.prepare(**exam))) < 50

    left_in = league.night(0.8, data={"decontaminate": False}, **exam).metrics
    beside_that_champion = league.night(0.9, **exam).metrics

    for metrics in (left_in, beside_that_champion):
        assert (metrics["exam.overlap"], metrics["exam.rows"]) == (2 * seen, 120 - 2 * seen)
    assert len(league.found.sets["exam"].ours) == 120 - 2 * seen < 100


def test_a_limit_fails_on_a_set_that_was_all_trained_on(league, tmp_path):
    trained = trained_numbers(league.prepare())
    write_jsonl(tmp_path / "exam.jsonl", [row for n in trained for row in graded(1, n)])
    exam = {"validation": {"sets": {"exam": "exam.jsonl"}}, "gate": {"min": {"exam.accuracy": 0.1}}}
    decision = league.night(1.0, data={"decontaminate": False}, **exam).decision

    assert decision.verdict == "out-of-limits" and "could not be measured" in decision.reason
    with pytest.raises(BadInput, match=r"data\.decontaminate leaves none"):
        league.prepare(**exam)["balance"]


@pytest.mark.parametrize(
    ("wrapper", "lost"),
    [
        ("{}. Think step by step.", ["outputs"]),
        ("{}. Think step by step.", [f"champions/mine/*/{QUESTIONS}", "outputs/balance"]),
        ("{}", [f"champions/mine/*/{QUESTIONS}", "outputs"]),
    ],
    ids=["its own list", "the data", "its hashes alone"],
)
def test_a_champions_questions_are_known_in_other_words(league, tmp_path, wrapper, lost):
    write_jsonl(tmp_path / "rows.jsonl", wrapped(graded(100), wrapper))
    trained = trained_numbers(league.prepare())
    league.night(0.8)
    champion = load_champion(league.home, "mine", league.champions.current, league.do)
    for path in (path for pattern in lost for path in league.home.root.glob(pattern)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    asked = [row["question"] for row in wrapped(graded(120))[::2]]
    seen = were_trained_on(league.home, champion, asked, league.do)

    assert set(seen.nonzero()[0]) == trained


def test_the_gate_leaves_out_what_the_champion_saw_before_the_data_was_wrapped(league, tmp_path):
    trained = trained_numbers(league.prepare())
    league.night(0.8)
    write_jsonl(tmp_path / "rows.jsonl", wrapped(graded(100)))
    league.night(0.9)
    held = pd.read_parquet(league.found.table.rows.path)
    is_seen = held.body.str.extract(r"Question (\d+)")[0].astype(int).isin(trained)

    assert set(league.found.held_out.ours.index) == set(held.id[~is_seen])
    assert league.found.left_out == is_seen.sum() > 20


def test_the_best_of_n_is_by_question_when_groups_are_topics(league, tmp_path):
    rows = [
        row | {"topic": n // 8, "label": row["label"] and n % 8 == 0}
        for n, row in enumerate(graded(100))
    ]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    metrics = league.night(1.0, data={"group_by": "topic"}).metrics

    assert (metrics["oracle"], metrics["best_of_n"], metrics["random_pick"]) == (0.25, 0.25, 0.125)


def test_graded_rows_are_refused_for_a_model_whose_prompts_have_no_known_frame(league, tmp_path):
    ready = [
        {
            "prompt": "{solution} -- {question}".format(**row),
            "response": "Yes" if row["label"] else "No",
        }
        for row in graded(100)
    ]
    write_jsonl(tmp_path / "rows.jsonl", ready)
    write_jsonl(tmp_path / "exam.jsonl", graded(5, start=200))

    with pytest.raises(BadInput, match=r"ready-made prompts.*exam\.jsonl"):
        league.night(0.9, validation={"sets": {"exam": "exam.jsonl"}})
