"""ProcessBench's metric, the gate's error rates on it, and what `data.error_weight` is for."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from sft_core.config.settings import DataSettings
from sft_core.metrics.first_error import FIRST_ERRORS, f1_gain, first_error_f1
from tests.core.metrics.test_bounds import ALLOWED, SIZES, TOLERANCE, grouped, promoted


def as_processbench_does(labels, predictions):
    matches = [(label, label == found) for label, found in zip(labels, predictions, strict=True)]
    errors = [match for label, match in matches if label != -1]
    correct = [match for label, match in matches if label == -1]
    first, second = sum(errors) / len(errors), sum(correct) / len(correct)
    return first, second, 2 * first * second / (first + second) if first + second else 0


@pytest.mark.parametrize("seed", range(20))
def test_the_metric_is_processbenchs_and_a_gain_is_the_difference_of_two(seed):
    random = np.random.default_rng(seed)
    labels = np.array([-1, 2, *random.integers(-1, 4, size := random.integers(1, 200))])
    rows = pd.DataFrame({"group": random.integers(60, size=size + 2), "first_error": labels})
    ours, theirs = (
        rows.assign(
            stratum=random.integers(3, size=size + 2),
            predicted_first_error=np.where(random.random(size + 2) < skill, labels, guess),
        )
        for skill, guess in ((seed / 19, random.integers(-1, 4, size + 2)), (0, seed % 3 - 1))
    )
    own, other = (as_processbench_does(labels, it.predicted_first_error) for it in (ours, theirs))
    found = FIRST_ERRORS.measure(ours)

    assert [
        found[n] for n in ("error_accuracy", "clean_accuracy", "first_error_f1")
    ] == pytest.approx(own)
    assert found["first_error_f1_low"] <= own[2] + 1e-9 <= found["first_error_f1_high"] + 2e-9
    assert f1_gain(ours, theirs).value == pytest.approx(own[2] - other[2])


def test_rows_of_one_kind_give_its_accuracy_and_no_f1():
    rows = pd.DataFrame({"group": [0, 1], "first_error": [1, 2], "predicted_first_error": 1})

    assert FIRST_ERRORS.measure(rows) == {"error_accuracy": 0.5}


def f1(flawed, clean):
    return 2 * flawed * clean / (flawed + clean)


def simulated_gain(random, groups, rows, share, theirs, ours, noise):
    """Each model has these accuracies on flawed and on clean rows. They differ on whole groups: on
    as few as they can, and with `noise` on more."""
    group = grouped(random, groups, rows)
    is_clean = random.random(len(group)) < share
    is_clean[:2] = True, False
    draws = random.random(groups)
    redrawn = np.where(random.random(groups) < noise, random.random(groups), draws)
    table = pd.DataFrame({"group": group, "first_error": -is_clean.astype(int)})
    tables = (
        table.assign(predicted_first_error=table.first_error + (own[group] > np.take(it, is_clean)))
        for own, it in ((redrawn, ours), (draws, theirs))
    )
    return f1_gain(*tables)


def with_gain(theirs, gain, flawed=None, clean=None):
    """The accuracies that have this gain in F1, given one of them."""
    wanted, given = f1(*theirs) + gain, flawed or clean
    other = wanted * given / (2 * given - wanted)
    return (flawed, other) if flawed else (other, clean)


@pytest.mark.parametrize("gain", [-TOLERANCE, pytest.param(-0.05, marks=pytest.mark.slow)])
@pytest.mark.parametrize("groups", SIZES)
def test_a_model_with_a_worse_f1_is_seldom_promoted(groups, gain):
    """It is worse on flawed rows, or on clean ones, or trades one for the other."""
    rates = {}
    for theirs, (rows, share, noise) in product(
        [(0.85, 0.9), (0.35, 0.9), (0.6, 0.4)], [(1, 0.5, 0), (4, 0.2, 0.3), (1, 0.8, 0.3)]
    ):
        flawed, clean = theirs
        for kept in ({"clean": clean}, {"flawed": flawed}, {"flawed": flawed + 0.1}):
            case = (rows, share, theirs, with_gain(theirs, gain, **kept), noise)
            rates[case] = promoted(
                simulated_gain, groups, *case, trials=100 if groups == 30 else 400
            )
    print(f"{groups} groups, a gain of {gain}: {max(rates.values()):.1%}")

    assert {case: rate for case, rate in rates.items() if rate > ALLOWED[gain]} == {}


def test_two_points_more_f1_on_a_thousand_groups_nearly_always_pass():
    better = with_gain(theirs := (0.6, 0.8), 0.02, clean=0.8)

    assert promoted(simulated_gain, 1000, 1, 0.5, theirs, better, 0.2, trials=200) > 0.95


def shortfalls(steps, skill):
    """From the best threshold's F1: with no weight, the default, and one that evens the classes.

    A calibrated verifier sees each wrong step `skill` deviations from the right ones. A weight
    multiplies the odds that it gives a step of being wrong."""
    random, rows = np.random.default_rng(0), 20_000
    labels = np.where(np.arange(rows) % 2, random.integers(steps, size=rows), -1)
    signals = random.normal(size=(rows, steps)) + skill * (np.arange(steps) == labels[:, None])
    odds = np.exp(skill * signals - skill**2 / 2) / (2 * steps - np.arange(steps) - 1)

    def f1_with(weight):
        is_wrong = weight * odds >= 1
        found = np.where(is_wrong.any(1), is_wrong.argmax(1), -1)
        return first_error_f1(pd.DataFrame({"first_error": labels, "predicted_first_error": found}))

    best, right_steps = max(map(f1_with, np.geomspace(0.5, 30, 30))), 1.5 * steps - 0.5
    return [best - f1_with(each) for each in (1, DataSettings().error_weight, right_steps)]


def test_the_default_error_weight_is_near_the_best_threshold_for_any_length_and_skill():
    cases = product((4, 8, 16), (1.5, 2, 3))
    unweighted, default, evened = np.max([shortfalls(*each) for each in cases], axis=0)

    assert [unweighted, default, evened] == pytest.approx([0.22, 0.03, 0.43], abs=0.005)
