import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score

from sft_core.settings import GateSettings
from sft_core.validation.gate import judge
from sft_core.validation.metrics import metrics_of


def verdicts(right, rows_per_group=1):
    labels = (np.arange(len(right)) % 3 == 0).astype(int)
    picks = np.where(right, labels, 1 - labels)
    table = pd.DataFrame(
        {"group": np.arange(len(right)), "label": labels, "choices": list(np.eye(2)[picks])}
    )
    return pd.concat([table] * rows_per_group, ignore_index=True).assign(
        loss=1.0, tokens=1, bytes=1
    )


def texts(losses, tokens=10):
    return pd.DataFrame(
        {"group": range(len(losses)), "label": -1, "loss": losses, "tokens": tokens, "bytes": 40}
    )


def rivals(groups, only_ours, only_theirs, **options):
    """Right on the same groups, but for these."""
    ours, theirs = np.ones(groups, bool), np.ones(groups, bool)
    theirs[:only_ours], ours[groups - only_theirs :] = False, False
    return verdicts(ours, **options), verdicts(theirs, **options)


def test_accuracy_is_scikit_learns_balanced_accuracy():
    scores = verdicts(np.random.RandomState(0).rand(200) < 0.7)

    assert metrics_of(scores)["accuracy"] == pytest.approx(
        balanced_accuracy_score(scores.label, scores.choices.map(np.argmax))
    )


def test_loss_and_perplexity_are_weighted_by_token():
    metrics = metrics_of(texts([1.0, 27.0], tokens=[1, 9]))

    assert metrics == pytest.approx({"loss": 2.8, "perplexity": np.exp(2.8), "loss_per_byte": 0.35})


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
    decision = judge(GateSettings(), *rivals(1002, only_ours, only_theirs), has_champion)

    assert decision.reason.startswith(verdict) and decision.promoted == (verdict == "Promoted")
    assert decision.gain == pytest.approx((only_ours - only_theirs) / 1002)


def test_the_bound_is_that_of_the_normal_approximation():
    decision = judge(GateSettings(), *rivals(1002, 90, 30), has_champion=False)
    variance = 120 / 1002 - (60 / 1002) ** 2
    error = np.sqrt(variance / 334 + variance / 668) / 2

    assert decision.bound == pytest.approx(60 / 1002 - 1.645 * error, abs=0.002)


def test_more_rows_in_the_same_groups_make_nothing_surer():
    single, tenfold = (
        judge(GateSettings(), *rivals(99, 9, 6, rows_per_group=n), False) for n in (1, 10)
    )

    assert single.bound == pytest.approx(tenfold.bound)
    assert "groups would settle it" in single.reason


def test_too_few_groups_promote_nothing():
    decision = judge(GateSettings(), *rivals(29, 20, 0), has_champion=False)

    assert not decision.promoted and "gate.min_groups" in decision.reason


@pytest.mark.parametrize(("factor", "promoted"), [(1.01, True), (1.03, False)])
def test_for_loss_the_tolerance_is_relative_and_the_tokenizer_does_not_matter(factor, promoted):
    losses = np.linspace(100, 900, 50)

    assert (
        judge(GateSettings(), texts(losses * factor, tokens=20), texts(losses), True).promoted
        == promoted
    )
