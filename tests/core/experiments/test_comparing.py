"""`sft compare`, with real weights."""

import shutil
from random import Random

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

import sft
from sft_core.store.runs import find_run
from tests.support.lab import Lab
from tests.support.rows import graded, write_jsonl

NASTY = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def lab(tmp_path_factory, model_folder):
    """One solution to each question, and too few steps to learn, so that two seeds disagree."""
    rows = [Random(n).choice(graded(1, start=n)) for n in range(600)]
    rows = [row | {"question": row["question"] + NASTY} for row in rows]
    settings = {"train": {"max_steps": 16}, "data": {"balance": "both"}}
    with Lab(tmp_path_factory.mktemp("compare"), model_folder(), rows, **settings) as lab:
        lab.first, lab.second = lab.run(promote=True), lab.run(train={"seed": 1})
        yield lab


def test_a_run_does_not_differ_from_itself(lab):
    found = sft.compare(lab.first, lab.first[:6])

    assert (found.settings, found.data, found.environment, found.flipped) == ((), (), (), ())
    assert {(each.difference, each.low, each.high) for each in found.differences} == {(0, 0, 0)}
    assert found.better is None and "no difference" in found.conclusion


def test_two_seeds_get_the_intervals_that_a_separate_calculation_gives(lab, tmp_path):
    found = sft.compare(lab.first, lab.second)
    sft.evaluate(lab.recipe, run=lab.second, against=lab.first, rows=tmp_path / "rows.csv")
    rows, by_name = pd.read_csv(tmp_path / "rows.csv"), {it.metric: it for it in found.differences}
    label, ours, theirs = (rows[n].to_numpy() for n in ("label", "score", "reference_score"))
    flipped = rows[rows.correct != rows.reference_correct]

    assert [(each.key, each.first, each.second) for each in found.settings] == [
        ("train.seed", 42, 1)
    ]
    assert [each.row for each in found.flipped] == flipped.row.tolist() != []
    separate = {
        "auroc": lambda at: (
            roc_auc_score(label[at], ours[at]) - roc_auc_score(label[at], theirs[at])
        ),
        "brier": lambda at: ((ours - label) ** 2 - (theirs - label) ** 2)[at].mean(),
        "accuracy": lambda at: (
            (rows.correct.astype(int) - rows.reference_correct)
            .iloc[at]
            .groupby(label[at])
            .mean()
            .mean()
        ),
    }
    for name, statistic in separate.items():
        everything = np.arange(len(rows))
        low, high = stats.bootstrap(
            (everything,), statistic, n_resamples=500, method="percentile", rng=0
        ).confidence_interval
        assert by_name[name].difference == pytest.approx(statistic(everything))
        assert (by_name[name].low, by_name[name].high) == pytest.approx(
            (low, high), abs=0.2 * (high - low)
        ), name


def test_the_other_order_changes_only_the_signs(lab):
    forth, back = sft.compare(lab.first, lab.second), sft.compare(lab.second, lab.first)

    assert (forth.better, forth.rows) == (back.better, back.rows)
    for one, other in zip(forth.differences, back.differences, strict=True):
        assert one.difference == pytest.approx(-other.difference)
        assert one.low is None or one.low == pytest.approx(-other.high)


def test_the_page_needs_nothing_else_and_keeps_a_rows_text_as_text(lab):
    page = sft.compare(lab.first, lab.second).page.read_text("utf-8")

    assert "&lt;script&gt;" in page and "<script" not in page
    assert page.count('src="data:image/svg+xml') == page.count("src=") == 1


def test_rows_that_either_was_trained_on_are_left_out_and_changed_data_is_named(lab):
    more = write_jsonl(lab.folder / "more.jsonl", graded(30, start=900))
    data = {"holdout": 0.6, "path": [str(lab.data), str(more)]}
    wider = lab.run(data=data, validation={"sets": {"all": str(lab.data)}})
    found, narrow = sft.compare(lab.first, wider), sft.compare(lab.first, lab.second)

    assert found.rows_of == wider and found.left_out > 0
    assert abs(found.rows - narrow.rows) < 80 < found.left_out
    assert [(each.key, each.first) for each in found.data] == [(str(more), None)]
    assert "all.accuracy" in [each.metric for each in found.differences]


def test_a_collected_run_is_refused_unless_a_champion_has_its_model(lab):
    collected = lab.run(train={"seed": 2})
    for run in (collected, lab.first):
        shutil.rmtree(find_run(lab.home, run).model.parent)

    assert sft.compare(lab.first, lab.second).flipped
    with pytest.raises(sft.Failure, match=r"is missing\. `sft gc`"):
        sft.compare(collected, lab.second)


def test_a_run_that_is_unknown_failed_or_still_going_is_refused(lab):
    failed = lab.run(data={"where": {"label": [True]}})
    with pytest.raises(sft.BadInput, match="No run has"):
        sft.compare("ffffffffff", lab.second)
    with pytest.raises(sft.BadInput, match="did not get as far as training"):
        sft.compare(lab.second, failed)
    find_run(lab.home, failed).but(state="running").store(lab.home)
    with lab.home.lock(f"run-{failed}"), pytest.raises(sft.BadInput, match="is still going"):
        sft.compare(lab.second, failed)
