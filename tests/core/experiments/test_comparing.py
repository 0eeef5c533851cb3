"""`sft compare`, with real weights."""

import shutil
from random import Random

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics as sk

import sft
from sft_core.data.file_rows import group_of
from sft_core.store.runs import find_run
from tests.support.lab import Lab
from tests.support.rows import graded, write_jsonl

NASTY = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def lab(tmp_path_factory, model_folder):
    """One solution to each question. Some held-out labels are wrong, so rows flip both ways."""
    rows = [Random(n).choice(graded(1, start=n)) for n in range(600)]
    for row in rows[::5]:
        if group_of(row["question"] + NASTY) < 0.4 * 2**64:
            row |= {"question": row["question"] + NASTY, "label": not row["label"]}
    with Lab(tmp_path_factory.mktemp("compare"), model_folder(), rows) as lab:
        lab.first, lab.second = lab.run(promote=True), lab.run(train={"seed": 1})
        lab.untrained = lab.run(train={"max_steps": 1})
        yield lab


def test_a_run_does_not_differ_from_itself(lab):
    found = sft.compare(lab.first, lab.first[:6])

    assert (found.settings, found.data, found.environment, found.flipped) == ((), (), (), ())
    assert {(each.difference, each.low, each.high) for each in found.differences} == {(0, 0, 0)}
    assert found.better is None and "no difference" in found.conclusion


def compared(lab, other, folder):
    """The comparison with the first run, and both models' scores row by row."""
    sft.evaluate(lab.recipe, run=other, against=lab.first, rows=folder / "rows.csv")
    return sft.compare(lab.first, other), pd.read_csv(folder / "rows.csv")


def assert_bootstrap_agrees(found, metric, rows, score):
    """`score(label, score)` is scikit-learn's metric."""
    label, ours, theirs = (rows[n].to_numpy() for n in ("label", "score", "reference_score"))

    def difference(at):
        return score(label[at], ours[at]) - score(label[at], theirs[at])

    own, everything = {it.metric: it for it in found.differences}[metric], np.arange(len(rows))
    options = {"n_resamples": 300, "method": "percentile", "rng": 0}
    low, high = stats.bootstrap((everything,), difference, **options).confidence_interval
    assert own.difference == pytest.approx(difference(everything))
    assert (own.low, own.high) == pytest.approx((low, high), abs=0.25 * (high - low))


def test_two_seeds_get_the_intervals_that_a_bootstrap_gives(lab, tmp_path):
    found, rows = compared(lab, lab.second, tmp_path)

    assert [tuple(dict(each).values()) for each in found.settings] == [("train.seed", 42, 1)]
    assert_bootstrap_agrees(found, "auroc", rows, sk.roc_auc_score)
    assert_bootstrap_agrees(found, "brier", rows, sk.brier_score_loss)


def test_a_worse_run_is_told_apart_and_the_rows_that_flipped_are_listed(lab, tmp_path):
    found, rows = compared(lab, lab.untrained, tmp_path)
    flipped = rows[rows.correct != rows.reference_correct]

    assert found.better == lab.first and set(flipped.correct) == {False, True}
    assert [(it.row, it.second) for it in found.flipped] == list(
        zip(flipped.row, flipped.prediction, strict=True)
    )
    assert_bootstrap_agrees(
        found, "accuracy", rows, lambda y, p: sk.balanced_accuracy_score(y, p > 0.5)
    )


def test_the_other_order_changes_only_the_signs(lab):
    forth, back = sft.compare(lab.first, lab.second), sft.compare(lab.second, lab.first)

    assert (forth.better, forth.rows) == (back.better, back.rows)
    for one, other in zip(forth.differences, back.differences, strict=True):
        assert one.difference == pytest.approx(-other.difference)
        assert one.low is None or one.low == pytest.approx(-other.high)


def test_the_page_needs_nothing_else_and_keeps_a_rows_text_as_text(lab):
    page = sft.compare(lab.first, lab.untrained).page.read_text("utf-8")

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

    assert sft.compare(lab.first, lab.untrained).flipped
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
