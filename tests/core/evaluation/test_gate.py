import numpy as np
import pandas as pd
import pytest

from sft_core.config.settings import GateSettings
from sft_core.evaluation import gate
from sft_core.metrics.classification import correct
from tests.support.scores import beside, metrics_of, texts, verdicts


def judge(settings, ours, theirs, has_champion):
    against = "champion" if has_champion else "base model"
    return gate.judge(settings, beside(ours, {against: theirs}), metrics_of(ours))


def two_models(groups, only_ours, only_theirs, **options):
    """Right on the same groups, but for these."""
    ours, theirs = np.ones(groups, bool), np.ones(groups, bool)
    theirs[:only_ours], ours[groups - only_theirs :] = False, False
    return verdicts(ours, **options), verdicts(theirs, **options)


@pytest.mark.parametrize(
    ("only_ours", "only_theirs", "has_champion", "verdict"),
    [
        (90, 30, False, "Promoted"),
        (33, 30, False, "Inconclusive"),
        (0, 0, False, "Inconclusive"),
        (30, 30, True, "Promoted"),
        (30, 90, True, "Worse"),
        (120, 129, True, "Inconclusive"),
    ],
)
def test_the_base_must_be_beaten_and_a_champion_matched(
    only_ours, only_theirs, has_champion, verdict
):
    decision = judge(GateSettings(), *two_models(1002, only_ours, only_theirs), has_champion)

    assert decision.reason.startswith(verdict) and decision.promoted == (verdict == "Promoted")
    assert decision.gain == pytest.approx((only_ours - only_theirs) / 1002)


def test_the_bound_is_that_of_the_normal_approximation():
    decision = judge(GateSettings(), *two_models(1002, 90, 30), has_champion=False)
    variance = 120 / 1002 - (60 / 1002) ** 2
    error = np.sqrt(variance / 334 + variance / 668) / 2

    assert decision.bound == pytest.approx(60 / 1002 - 1.645 * error, abs=0.002)


def test_more_rows_in_the_same_groups_make_nothing_surer():
    single, tenfold = (
        judge(GateSettings(), *two_models(99, 9, 6, rows_per_group=n), False) for n in (1, 10)
    )

    assert single.bound == pytest.approx(tenfold.bound)
    assert "groups would settle it" in single.reason


@pytest.mark.parametrize(
    "rows", [verdicts(np.ones(100, bool)).assign(label=np.arange(100) % 2), texts(np.ones(100))]
)
def test_a_tie_needs_135_groups_and_the_refusal_says_what_to_do(rows):
    more = pd.concat([rows, rows[:36].assign(group=range(100, 136))], ignore_index=True)
    reason = judge(GateSettings(), rows, rows, has_champion=True).reason

    assert "About 135 groups would settle it: add data, or raise data.holdout" in reason
    assert "gate.tolerance" in reason and gate.groups_for_a_tie(0.02) == 135
    assert judge(GateSettings(), more, more, has_champion=True).promoted


def test_too_few_groups_promote_nothing():
    decision = judge(GateSettings(), *two_models(29, 20, 0), has_champion=False)

    assert not decision.promoted and "gate.min_groups" in decision.reason


@pytest.mark.parametrize(("factor", "promoted"), [(1.01, True), (1.03, False)])
def test_for_loss_the_tolerance_is_relative_and_the_tokenizer_does_not_matter(factor, promoted):
    losses = np.linspace(100, 900, 500)

    assert (
        judge(GateSettings(), texts(losses * factor, tokens=20), texts(losses), True).promoted
        == promoted
    )


def drawn(random, gain, groups=1000, disagreement=0.1):
    """Two models, of which ours is better by `gain` on the population."""
    shares = [(disagreement + gain) / 2, (disagreement - gain) / 2, 0.1, 0.9 - disagreement]
    kinds = random.choice(4, groups, p=shares)
    return verdicts(np.isin(kinds, (0, 3))), verdicts(np.isin(kinds, (1, 3)))


@pytest.mark.parametrize(("gain", "least", "most"), [(-0.04, 0, 0.01), (0.02, 0.95, 1.01)])
def test_four_points_worse_hardly_ever_ships_and_two_better_nearly_always(gain, least, most):
    random = np.random.RandomState(0)
    pairs = (drawn(random, gain) for _ in range(400))
    promoted = [
        gate.judge(GateSettings(), beside(a, {"champion": b}), {}).promoted for a, b in pairs
    ]

    assert least <= np.mean(promoted) < most


def test_with_two_tries_a_tie_needs_195_groups():
    def tie(groups):
        rows = verdicts(np.ones(groups, bool)).assign(label=np.arange(groups) % 2)
        return gate.judge(GateSettings(), beside(rows, {"champion": rows}), {}, tries=2)

    assert gate.groups_for_a_tie(0.02, tries=2) == 195
    assert "97.5% lower bound" in tie(180).reason and "About 195 groups" in tie(180).reason
    assert gate.lacks_only_groups(tie(180)) and gate.lacks_only_groups(tie(10))
    assert tie(196).promoted


@pytest.mark.parametrize(
    ("only_theirs", "verdict", "lacks_only_groups"),
    [(33, "inconclusive", True), (45, "inconclusive", False), (90, "worse", False)],
)
def test_more_groups_would_help_only_a_model_that_seems_within_the_tolerance(
    only_theirs, verdict, lacks_only_groups
):
    decision = judge(GateSettings(), *two_models(501, 30, only_theirs), has_champion=True)

    assert (decision.verdict, gate.lacks_only_groups(decision)) == (verdict, lacks_only_groups)


@pytest.mark.parametrize(("anchored", "least", "most"), [(True, 0, 0.02), (False, 0.05, 0.2)])
def test_a_slow_decline_is_stopped_by_the_anchor_and_by_nothing_else(anchored, least, most):
    """Each night's candidate is a tenth of a point worse than the champion."""
    random = np.random.RandomState(0)
    difficulty = random.rand(1000)

    def model(accuracy, disagreement=0.1):
        redrawn = 1 - np.sqrt(1 - disagreement / (2 * accuracy * (1 - accuracy)))
        own = np.where(random.rand(1000) < redrawn, random.rand(1000), difficulty)
        by_class = pd.Series(own).groupby(np.arange(1000) % 3 == 0)
        return verdicts(by_class.rank(pct=True).to_numpy() <= accuracy)

    shipped, disagreements = 0.8, []
    champion = anchor = model(shipped)
    for _ in range(200):
        candidate = model(shipped - 0.001)
        disagreements.append(np.mean(correct(candidate) != correct(champion)))
        references = {"champion": champion} | ({"anchor": anchor} if anchored else {})
        if (decision := gate.judge(GateSettings(), beside(candidate, references), {})).promoted:
            champion, shipped = candidate, shipped - 0.001
            anchor = candidate if gate.becomes_anchor(decision) else anchor

    assert np.mean(disagreements) == pytest.approx(0.1, abs=0.02)
    assert least <= 0.8 - shipped < most


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"min": {"recall_0": 0.5}, "max": {"loss": 1}}, "Promoted"),
        ({"min": {"accuracy": 0.99}}, "Out of limits: accuracy is 0.9701, and gate.min is 0.99."),
        ({"max": {"loss": 0.5}}, "Out of limits: loss is 1, and gate.max is 0.5."),
        ({"min": {"best_of_n": 0}}, "Out of limits: best_of_n could not be measured"),
    ],
)
def test_the_limits_must_hold_too(limits, reason):
    decision = judge(GateSettings(**limits), *two_models(1002, 90, 30), has_champion=True)

    assert decision.reason.startswith(reason)
