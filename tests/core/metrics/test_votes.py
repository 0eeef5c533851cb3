"""The vote metrics, against a plain count, the closed form of best-of-k, and GSM8K's solutions."""

from collections import defaultdict
from itertools import combinations
from math import comb
from statistics import fmean

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from sft_core.metrics.voting import VOTING, vote_curve
from tests.support.league import League
from tests.support.rows import public_file, write_jsonl
from tests.support.scores import metrics_of, predicted


def solutions(seed, questions=60, each=5, skill=1.0):
    """Answer 0 is the right one."""
    random = np.random.default_rng(seed)
    answers = random.choice([-1, 0, 1, 2], questions * each, p=[0.1, 0.35, 0.35, 0.2])
    odds = (random.normal(size=len(answers)) + skill * (answers == 0)).round(1)
    question = np.arange(questions).repeat(each)
    table = {"group": question, "question": question, "answer": answers, "copies": 1}
    choices = [np.array([0, each]) for each in odds]
    return pd.DataFrame(table).assign(
        label=(answers == 0).astype(int), odds=odds, choices=choices, loss=1.0, tokens=1, bytes=1
    )


def votes(scores):
    return VOTING.measure(predicted(scores))


def elected(rows, weight):
    tally = defaultdict(float)
    for row in rows:
        if row.answer >= 0:
            tally[row.answer] += weight(row)
    winners = [answer for answer in tally if np.isclose(tally[answer], max(tally.values()))]
    return (0 in winners) / max(len(winners), 1)


@pytest.mark.parametrize("seed", range(3))
def test_the_votes_are_those_of_a_plain_count(seed):
    scores = solutions(seed).assign(copies=np.random.default_rng(seed).integers(1, 3, 300))
    questions = [list(rows.itertuples()) for _, rows in scores.groupby("question")]
    majority = fmean(elected(rows, lambda row: row.copies) for rows in questions)
    weighted = fmean(elected(rows, lambda row: row.copies * expit(row.odds)) for rows in questions)
    found = votes(scores)

    assert [found[name] for name in VOTING.names[:3]] == pytest.approx(
        [majority, weighted, weighted - majority]
    )
    assert found["vote_gain_low"] < found["vote_gain"] < found["vote_gain_high"]


def test_the_interval_covers_the_true_gain():
    true = votes(solutions(0, questions=8000))["vote_gain"]
    found = [votes(solutions(seed, questions=40)) for seed in range(1, 101)]

    assert sum(each["vote_gain_low"] <= true <= each["vote_gain_high"] for each in found) >= 92


def test_the_curve_is_the_mean_over_all_subsets_and_ends_at_the_metrics():
    scores = solutions(0)
    scores["choices"] = [np.array([0, odds + at / 1e4]) for at, odds in enumerate(scores.odds)]
    scores["odds"] = [each[1] for each in scores.choices]
    curve, found = vote_curve(predicted(scores)), metrics_of(scores)
    questions = [
        rows.sort_values("odds", ascending=False) for _, rows in scores.groupby("question")
    ]

    assert curve.loc[5].to_dict() == pytest.approx({name: found[name] for name in curve})
    for k in (1, 3):
        chances = [comb(5 - i, k - 1) / comb(5, k) for i in range(1, 6)]
        subsets = (each for rows in questions for each in combinations(rows.itertuples(), k))
        assert curve.best_of_n[k] == pytest.approx(
            fmean(q.label @ chances for q in questions), abs=0.02
        )
        assert curve.majority[k] == pytest.approx(
            fmean(elected(s, lambda _: 1) for s in subsets), abs=0.02
        )


def night(tmp_path, model_folder, rows, **settings):
    """The rows are a named set, beside some data to train on."""
    data = [
        {"question": f"{n}?", "solution": f"{ok}", "label": ok} for n in range(80) for ok in (0, 1)
    ]
    exam = write_jsonl(tmp_path / "exam.jsonl", rows) if isinstance(rows, list) else rows
    validation = {"sets": {"exam": str(exam)}}
    data = write_jsonl(tmp_path / "data.jsonl", data)
    return League(tmp_path, model_folder(), data, validation=validation, **settings).night(1.0)


def test_repeats_and_other_spellings_of_an_answer_all_vote_for_it(tmp_path, model_folder):
    texts = {"one": [r"\boxed{1/2}", "A: 0.5", "A: 3"], "two": ["A: 0.5", "A: 0.5", "A: 3"]}
    rows = [
        {"question": question, "solution": text, "label": "3" in text}
        for question in texts
        for text in texts[question]
    ]
    found = night(tmp_path, model_folder, rows, gate={"min": {"exam.vote_gain_low": 0}})

    assert found.metrics["exam.majority"] == 0 and not found.decision.limits[0].holds


def test_a_column_of_final_answers_wins_and_one_of_references_gives_no_votes(
    tmp_path, model_folder, caplog
):
    def rows(*answers):
        return [
            {"question": "?", "solution": f"A: {at}", "final_answer": answer, "label": at > 0}
            for at, answer in enumerate(answers)
        ]

    assert night(tmp_path / "a", model_folder, rows("x", "$7", 7.0)).metrics["exam.majority"] == 1
    assert "no votes are counted" not in caplog.text
    assert "exam.majority" not in night(tmp_path / "b", model_folder, rows(7, 7, 7)).metrics
    assert "no votes are counted" in caplog.text


def test_solutions_without_final_answers_have_no_votes(tmp_path, model_folder):
    rows = [
        {"question": "Prove it.", "solution": s, "label": s == "Done."} for s in ("Done.", "So.")
    ]
    metrics = night(tmp_path, model_folder, rows).metrics

    assert "exam.best_of_n" in metrics and "exam.majority" not in metrics


def test_gsm8k_has_its_known_majority_and_oracle(tmp_path, model_folder):
    metrics = night(tmp_path, model_folder, public_file("gsm8k_graded.jsonl")).metrics

    assert metrics["exam.majority"] == pytest.approx(0.481, abs=0.003)
    assert metrics["exam.oracle"] == pytest.approx(0.672, abs=0.003)
