"""The gate's error rates, by a seeded simulation, and its bound beside the published tests."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.stats import binomtest, norm, t

from sft_core.evaluation.gate import TRIES_OF_AN_INCREMENT, confidence_for
from sft_core.metrics.bounds import Estimate

TOLERANCE, TRIALS = 0.02, 1000
SIZES = (30, *(pytest.param(size, marks=pytest.mark.slow) for size in (100, 300, 1000)))
# The true gain → the share of trials in which such a model may be promoted.
ALLOWED = {-0.05: 0.025, -TOLERANCE: 0.08}


def grouped(random, groups, rows):
    """Each row's group. Groups of several rows differ in size."""
    return np.repeat(np.arange(groups), 1 if rows == 1 else random.integers(1, 2 * rows, groups))


def verdict_gain(random, groups, rows, share, gain, disagreement, hit="any"):
    """The models differ on whole groups, which is the hardest case for groups of several rows."""
    group = grouped(random, groups, rows)
    label = random.random(len(group)) < share
    if hit == "the rare class":  # Which makes half of the balanced accuracy.
        gain, disagreement = 2 * gain, max(disagreement, -2 * gain)
    losing, winning = (disagreement - gain) / 2, (disagreement + gain) / 2
    change = random.choice([-1, 1, 0], groups, p=[losing, winning, 1 - disagreement])[group]
    change = change * label if hit == "the rare class" else change
    scores = pd.DataFrame({"group": group, "label": label})
    return Estimate.of_balanced_mean(scores, pd.Series(change), least=-1)


def loss_gain(random, groups, rows, gain, disagreement, sigma, only_loses):
    """Rows differ in length, and the models' losses by a log-normal share of each group's."""
    size = np.bincount(group := grouped(random, groups, rows), random.lognormal(5, 0.5, len(group)))
    theirs = size * random.lognormal(0, 0.3, groups)
    draws = random.lognormal(-(sigma**2) / 2, sigma, groups)
    share = -gain / disagreement * draws if only_loses else 0.1 * (draws - 1) - gain / disagreement
    ours = theirs * (1 + share * (random.random(groups) < disagreement))
    tables = ({"group": range(groups), "loss": loss, "bytes": size} for loss in (ours, theirs))
    return Estimate.of_relative_fall(*map(pd.DataFrame, tables))


def promoted(draw, *arguments, trials=TRIALS, tries=1):
    """The share of nights on which any try passes. Tries that are unrelated are the worst case."""
    random, confidence = np.random.default_rng(0), confidence_for(tries)
    passes = (
        any(draw(random, *arguments).lower(confidence) > -TOLERANCE for _ in range(tries))
        for _ in range(trials)
    )
    return sum(passes) / trials


def verdict_rates(groups, gain, trials=TRIALS, tries=1):
    cases = product((1, 4), (0.5, 0.2), (-gain, 0.1, 0.2), ("any", "the rare class"))
    return {
        (rows, share, differ, hit): promoted(
            verdict_gain, groups, rows, share, gain, differ, hit, trials=trials, tries=tries
        )
        for rows, share, differ, hit in cases
        if hit == "any" or (share == 0.2 and differ == -gain)
    }


def loss_rates(groups, gain, trials=TRIALS, tries=1):
    kinds = [(0.05, True), (0.2, True), (1, True), (0.2, False), (1, False)]
    return {
        (rows, differ, sigma, only): promoted(
            loss_gain, groups, rows, gain, differ, sigma, only, trials=trials, tries=tries
        )
        for (differ, only), (rows, sigma) in product(kinds, [(1, 1.5), (4, 1)])
    }


@pytest.mark.parametrize("gain", [-TOLERANCE, pytest.param(-0.05, marks=pytest.mark.slow)])
@pytest.mark.parametrize("groups", SIZES)
@pytest.mark.parametrize("rates", [verdict_rates, loss_rates])
def test_a_worse_model_is_seldom_promoted_however_few_the_groups(rates, groups, gain):
    is_close = rates is verdict_rates and (gain == -TOLERANCE or groups <= 100)
    found = rates(groups, gain, TRIALS if is_close else 400)

    assert {case: rate for case, rate in found.items() if rate > ALLOWED[gain]} == {}


@pytest.mark.parametrize(
    ("rates", "groups", "gain"),
    [
        (verdict_rates, 30, -0.05),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in product((verdict_rates, loss_rates), (30, 60, 100, 300), ALLOWED)
            if case != (verdict_rates, 30, -0.05)
        ),
    ],
)
def test_nor_does_a_night_with_an_increment_and_its_fallback_end_with_one(rates, groups, gain):
    found = rates(groups, gain, TRIALS if rates is verdict_rates else 400, TRIES_OF_AN_INCREMENT)
    print(f"{rates.__name__}, {groups} groups, a gain of {gain}: {max(found.values()):.1%}")

    assert {case: rate for case, rate in found.items() if rate > ALLOWED[gain]} == {}


def test_so_does_a_loss_that_is_two_percent_lower():
    assert promoted(loss_gain, 1000, 4, 0.02, 1, 1, False, trials=400) > 0.95


@pytest.mark.parametrize("rows", [1, 4])
def test_two_points_better_on_a_thousand_groups_nearly_always_passes(rows):
    assert promoted(verdict_gain, 1000, rows, 0.5, 0.02, 0.1) > 0.95


@pytest.mark.parametrize(
    ("wins", "losses", "size"), [(0, 0, 30), (0, 3, 60), (9, 2, 100), (5, 0, 40)]
)
def test_with_one_row_in_a_group_it_is_tangos_bound(wins, losses, size):
    """Tango (1998), Statistics in Medicine 17, 891-908."""

    def statistic(gain):
        b = -wins - losses + (2 * size - wins + losses) * gain
        lost = (np.sqrt(b**2 + 8 * size * losses * gain * (1 - gain)) - b) / (4 * size)
        return (wins - losses - size * gain) / np.sqrt(size * (2 * lost + gain * (1 - gain)))

    expected = brentq(
        lambda gain: statistic(gain) - t.ppf(0.95, size - 1), -0.9, (wins - losses) / size - 1e-9
    )
    changes = pd.Series([1] * wins + [-1] * losses + [0] * (size - wins - losses))
    scores = pd.DataFrame({"group": range(size), "label": 0})

    assert Estimate.of_balanced_mean(scores, changes, -1).lower() == pytest.approx(expected)


@pytest.mark.parametrize("right", [0, 7, 30])
def test_for_one_model_it_is_wilsons_interval(right):
    scores = pd.DataFrame({"group": range(30), "label": 0})
    found = Estimate.of_balanced_mean(scores, pd.Series(np.arange(30) < right).astype(int), 0)
    expected = binomtest(right, 30).proportion_ci(2 * norm.cdf(t.ppf(0.975, 29)) - 1, "wilson")

    assert (found.lower(0.975), found.upper(0.975)) == pytest.approx(tuple(expected), abs=1e-7)
