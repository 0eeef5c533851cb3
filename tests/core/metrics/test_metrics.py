"""Beside scikit-learn's, and values worked out by hand."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from sft_core.config.settings.validation import Slicing
from sft_core.evaluation.paired import ScoreTables
from sft_core.evaluation.slices import slices_of
from sft_core.metrics import classification
from sft_core.metrics.classification import confusion
from tests.support.scores import metrics_of, noisy, predicted, texts, verdicts


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_accuracy_precision_recall_and_confusion_are_scikit_learns(seed, classes):
    scores = noisy(seed, classes=classes)
    found, picks = metrics_of(scores), scores.choices.map(np.argmax)
    precision, recall, *_ = sk.precision_recall_fscore_support(scores.label, picks)

    assert found["accuracy"] == pytest.approx(sk.balanced_accuracy_score(scores.label, picks))
    assert [found[f"precision_{label}"] for label in range(classes)] == pytest.approx(precision)
    assert [found[f"recall_{label}"] for label in range(classes)] == pytest.approx(recall)
    assert (
        confusion(predicted(scores)).to_numpy() == sk.confusion_matrix(scores.label, picks)
    ).all()


@pytest.mark.parametrize("seed", range(3))
def test_auroc_brier_and_calibration_are_scikit_learns(seed):
    scores = noisy(seed)
    found, choices = metrics_of(scores), np.stack(scores.choices)
    odds = choices[:, 1] - choices[:, 0]
    assert found["auroc"] == pytest.approx(sk.roc_auc_score(scores.label, odds))

    scores = scores[odds != 0]  # On the edge of two bins, where rounding decides.
    found, yes = metrics_of(scores), softmax(np.stack(scores.choices), axis=1)[:, 1]
    came_true, forecast = calibration_curve(scores.label, yes, n_bins=10)
    counts = np.histogram(yes, 10, (0, 1))[0]
    assert found["brier"] == pytest.approx(sk.brier_score_loss(scores.label, yes))
    assert classification.calibration_curve(predicted(scores)).outcome.to_numpy() == pytest.approx(
        came_true
    )
    assert found["calibration_error"] == pytest.approx(
        np.average(abs(came_true - forecast), weights=counts[counts > 0])
    )


def test_the_interval_is_that_of_the_normal_approximation():
    found = metrics_of(verdicts(np.arange(3000) % 5 > 0))
    reach = 1.96 * np.sqrt(0.16 / 1000 + 0.16 / 2000) / 2

    assert [found["accuracy_low"], found["accuracy_high"]] == pytest.approx(
        [0.8 - reach, 0.8 + reach], abs=0.002
    )


def test_best_of_n_stands_between_a_random_pick_and_the_oracle():
    questions = {
        "picked": [(1, 2.0), (0, 1.0), (0, 0.0), (0, -1.0)],
        "missed": [(1, 0.0), (0, 3.0)],
        "tied": [(1, 1.0), (0, 1.0)],
        "hopeless": [(0, 1.0), (0, 2.0)],
        "alone, and so not counted": [(1, 1.0)],
    }
    rows = [(name, y, np.array([0, odds])) for name, own in questions.items() for y, odds in own]
    scores = pd.DataFrame(rows, columns=["question", "label", "choices"])
    found = metrics_of(scores.assign(group="one topic", stratum=0, loss=1.0, tokens=1, bytes=1))

    assert (found["random_pick"], found["best_of_n"], found["oracle"]) == (1.25 / 4, 1.5 / 4, 3 / 4)


def test_loss_and_perplexity_are_weighted_by_token():
    metrics = metrics_of(texts([1.0, 27.0], tokens=[1, 9]))

    assert metrics == pytest.approx({"loss": 2.8, "perplexity": np.exp(2.8), "loss_per_byte": 0.35})


def test_bob_is_scored_against_alices_labels():
    ours, theirs = noisy(0), noisy(0).assign(choices=noisy(1).choices)
    is_bob = ours.index % 2 == 1
    alice = (ours.label + (is_bob & (ours.index % 3 == 0))) % 2
    columns = pd.DataFrame(
        {"who": np.where(is_bob, "Bob", "Alice"), "alice": np.where(alice, "1", "False")}
    )
    both = ScoreTables.of(None, ours, {"champion": theirs})
    _, bob = slices_of([Slicing(column="who", label="alice")], columns, both)

    assert (bob.value, bob.rows) == ("Bob", 200)
    for found, scores in ((bob.metrics, ours), (bob.reference, theirs)):
        picks = scores.choices[is_bob].map(np.argmax)
        assert found["accuracy"] == pytest.approx(sk.balanced_accuracy_score(alice[is_bob], picks))


def test_a_column_of_many_numbers_is_sliced_into_quartiles():
    scores, columns = noisy(0), pd.DataFrame({"difficulty": map(str, range(400))})
    slices = slices_of([Slicing(column="difficulty")], columns, ScoreTables.of(None, scores, {}))

    assert [(each.value, each.rows) for each in slices] == [
        (f"{low} to {low + 99}", 100) for low in range(0, 400, 100)
    ]
