"""Whether a verifier beats the free baseline, a majority vote over final answers.

Over the questions with several solutions, each figure is the share that end with a right answer.
In the weighted vote a solution counts as much as its probability of being right. Ties are shared.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sft_core.metrics import MetricSet
from sft_core.metrics.bounds import Estimate
from sft_core.metrics.classification import is_binary

ABSTAINS = -1
"""The `answer` of a solution that has none. The others are numbered within their question."""

_METHODS = ("majority", "weighted_vote", "best_of_n", "oracle")
_ORDERS = 64
_MOST_POINTS = 12


def _votes(scores: pd.DataFrame) -> dict[str, float]:
    if not (questions := list(_questions(scores))):
        return {}
    rows = (each.results(np.ones((1, len(each)), bool))[:, 0] for each in questions)
    found = pd.DataFrame(rows, columns=_METHODS)
    gains = found.weighted_vote - found.majority
    gain = Estimate.of_mean(pd.Series([each.group for each in questions]), gains, least=-1)
    low, high = gain.interval(least=-1)
    return {
        "majority": found.majority.mean(),
        "weighted_vote": found.weighted_vote.mean(),
        "vote_gain": gains.mean(),
        "vote_gain_low": low,
        "vote_gain_high": high,
    }


VOTING = MetricSet(
    _votes,
    ("majority", "weighted_vote", "vote_gain", "vote_gain_low", "vote_gain_high"),
    {
        "majority": "Right, by a majority vote",
        "weighted_vote": "Right, by a vote that the model weighs",
        "vote_gain": "Gain of the weighted vote over the majority",
    },
)


def vote_curve(scores: pd.DataFrame) -> pd.DataFrame:
    """Each method's figure, indexed by the number of solutions that it may choose among. It is a
    mean over seeded draws of that many. A question that has fewer takes part with all it has."""
    if not (questions := list(_questions(scores))):
        return pd.DataFrame(columns=_METHODS)
    most, random = max(map(len, questions)), np.random.default_rng(0)
    counts = np.arange(1, most + 1)
    if most > _MOST_POINTS:
        counts = np.unique(np.geomspace(1, most, _MOST_POINTS).round().astype(int))
    total = np.zeros((len(_METHODS), len(counts)))
    for each in questions:
        places = random.random((_ORDERS, len(each))).argsort()
        drawn = (places < counts[:, None, None]).reshape(-1, len(each))
        total += each.results(drawn).reshape(len(_METHODS), len(counts), _ORDERS).mean(-1)
    return pd.DataFrame(total.T / len(questions), counts, _METHODS)


class _Votes:
    """One question's solutions, with each copy of a repeated one."""

    def __init__(
        self, group: int, answers: NDArray, labels: NDArray, odds: NDArray, scores: NDArray
    ) -> None:
        self.group, self._labels, self._odds, self._scores = group, labels, odds, scores
        self._votes = answers[:, None] == np.arange(max(answers.max() + 1, 1))

    def __len__(self) -> int:
        return len(self._labels)

    def results(self, drawn: NDArray[np.bool_]) -> NDArray[np.float64]:
        """For each method, and each draw of solutions, the chance that it ends up right."""
        counts = drawn @ self._votes.astype(float)
        # Where the labels of one answer differ, one of its solutions is picked at random.
        is_right = (drawn * self._labels) @ self._votes / np.maximum(counts, 1)
        at_random = drawn @ self._labels / drawn.sum(-1)

        def elected(tally: NDArray) -> NDArray:
            chance = _of_the_best(np.where(counts > 0, tally, -np.inf), is_right)
            return np.where(counts.any(-1), chance, at_random)

        weights = (drawn * self._scores) @ self._votes
        best = _of_the_best(np.where(drawn, self._odds, -np.inf), self._labels)
        return np.array([elected(counts), elected(weights), best, (drawn * self._labels).max(-1)])


def _of_the_best(merits: NDArray, values: NDArray) -> NDArray:
    is_best = np.isclose(merits, merits.max(-1, keepdims=True), rtol=1e-12, atol=0)
    return (is_best * values).sum(-1) / is_best.sum(-1)


def _questions(scores: pd.DataFrame) -> Iterator[_Votes]:
    if "answer" not in scores or not is_binary(scores):
        return
    rows = scores.iloc[np.arange(len(scores)).repeat(scores.copies)]
    groups, answers, labels = (rows[name].to_numpy() for name in ("group", "answer", "label"))
    odds, chances = rows[["predicted_log_odds", "predicted_score"]].to_numpy(float).T
    for at in rows.groupby("question").indices.values():
        if len(at) > 1:
            yield _Votes(groups[at[0]], answers[at], labels[at], odds[at], chances[at])
