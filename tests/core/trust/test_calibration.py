"""`calibrated` and `accept`, on simulated verifiers whose true rates are known."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit, ndtr
from sklearn.isotonic import IsotonicRegression

from sft_core.metrics.classification import calibration_error
from sft_core.trust.calibration import calibrate


def scored(random, groups, apart, prior=0.5, size=4):
    """Log-odds that are true at even classes. Half of their noise is their question's."""
    labels = (random.random((groups, size)) < prior).astype(int)
    noise = (random.normal(size=(groups, 1)) + random.normal(size=(groups, size))) / np.sqrt(2)
    odds = apart * (noise + apart * (labels - 0.5))
    columns = {"label": labels.ravel(), "predicted_log_odds": odds.ravel()}
    return pd.DataFrame({"group": np.arange(groups).repeat(size), **columns})


def true_rates(threshold, apart, prior):
    recall, errors = (ndtr(side * apart / 2 - threshold / apart) for side in (1, -1))
    return prior * recall / (prior * recall + (1 - prior) * errors), recall


def simulated(prior, precision, apart, groups, trials):
    """The share of trials in which the precision holds, and the mean recall."""
    random, found = np.random.default_rng(0), []
    for _ in range(trials):
        fit, _ = calibrate(scored(random, groups, apart), prior, precision)
        found.append((1, 0) if fit.threshold is None else true_rates(fit.threshold, apart, prior))
    precisions, recalls = np.transpose(found)
    print(f"{prior=} {precision=} {apart=} {groups=}: holds in", np.mean(precisions >= precision))
    print(f"  recall {recalls.mean():.3f}")
    return np.mean(precisions >= precision), recalls.mean()


@pytest.mark.parametrize("trials", [100, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("prior", "precision", "apart", "groups"),
    [(0.1, 0.8, 3, 500), (0.1, 0.9, 4, 1000), (0.5, 0.9, 2, 300), (0.5, 0.9, 3, 60)],
)
def test_the_precision_of_accept_holds_on_fresh_rows(prior, precision, apart, groups, trials):
    held, recall = simulated(prior, precision, apart, groups, trials)

    assert held >= 0.93 and recall >= 0.5


def test_a_verifier_that_guesses_is_seldom_given_a_threshold():
    held, recall = simulated(prior=0.5, precision=0.52, apart=1e-3, groups=200, trials=100)

    assert held >= 0.93 and recall < 0.05


def test_without_a_threshold_nothing_is_accepted():
    fit, metrics = calibrate(scored(np.random.default_rng(0), 20, 1), 0.1, 0.99)

    assert fit.fields_for(1e9)["accept"] is False and metrics["accept_recall"] == 0
    assert "accept_precision" not in metrics


def test_the_reported_figures_are_those_of_accept_on_the_held_out_rows():
    rows = scored(np.random.default_rng(1), 400, 2.5)
    fit, metrics = calibrate(rows, None, 0.9)
    accepted = rows.predicted_log_odds.map(lambda odds: fit.fields_for(odds)["accept"])

    assert metrics["prior"] == rows.label.mean()
    assert metrics["accept_recall"] == pytest.approx(accepted[rows.label == 1].mean())
    assert metrics["accept_precision"] == pytest.approx(rows.label[accepted].mean())
    assert 0.9 <= metrics["accept_precision_low"] < 0.905  # No lower threshold would do.


def test_a_verifier_of_even_classes_is_calibrated_for_a_rare_one():
    random = np.random.default_rng(0)
    fit, metrics = calibrate(scored(random, 500, 1.5), 0.1, None)
    fresh = scored(random, 5000, 1.5, prior=0.1)
    odds, even = fresh.predicted_log_odds, np.ones(len(fresh))
    chances = odds.map(lambda each: fit.fields_for(each)["calibrated"])
    before, after = (calibration_error(it, fresh.label, even) for it in (expit(odds), chances))
    print(f"score: {before:.3f}, calibrated: {after:.3f}, {metrics}")

    assert before > 0.2 and after < 0.02 and metrics["calibrated_error"] < 0.02
    assert (chances - expit(odds + logit(0.1))).abs().mean() < 0.02  # Bayes' rule.
    assert [fit.fields_for(each)["accept"] for each in (1, 3)] == [False, True]


def test_the_error_is_measured_on_rows_that_the_fit_has_not_seen():
    rows = scored(np.random.default_rng(0), 25, 1)
    fit, metrics = calibrate(rows, None, None)
    chances = np.interp(rows.predicted_log_odds, fit.log_odds, fit.chances)

    assert metrics["calibrated_error"] > 3 * calibration_error(chances, rows.label, np.ones(100))


def test_the_fit_is_scikit_learns_but_for_its_softer_targets():
    rows = scored(np.random.default_rng(2), 500, 2).round(1)
    fit, _ = calibrate(rows, 0.3, None)
    weights = np.where(rows.label, 0.3 / rows.label.mean(), 0.7 / (1 - rows.label.mean()))
    theirs = IsotonicRegression(out_of_bounds="clip").fit(
        rows.predicted_log_odds, rows.label, weights
    )
    asked = np.linspace(-12, 12, 500)

    assert [fit.fields_for(each)["calibrated"] for each in asked] == pytest.approx(
        theirs.predict(asked), abs=0.002
    )


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 1), st.floats(-50, 50)), min_size=1))
def test_any_scores_give_a_rising_chance_that_is_never_certain(rows):
    table = pd.DataFrame(rows, columns=["group", "label", "predicted_log_odds"])
    fit, _ = calibrate(table, None, 0.6)

    if table.label.nunique() < 2:
        assert fit is None
    else:
        chances = [fit.fields_for(each)["calibrated"] for each in range(-60, 61, 5)]
        assert chances == sorted(chances) and chances[0] > 0 and chances[-1] < 1
