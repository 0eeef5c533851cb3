"""Picking one solution to each question: the one with the highest score, or by a weighted vote."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sft_core.data.reasoning import split
from sft_core.evaluation.ballots import answer_of
from sft_core.grading.grader import Grader
from sft_core.loaded.policy_text import says_something
from sft_core.loaded.queries import Asked, Prediction, Query


def best_of_each(
    predictions: Sequence[Prediction], asked: Sequence[Asked], records: Sequence[Any], vote: bool
) -> list[Prediction]:
    """A row that was rejected is kept too, with its reason."""
    by_question: dict[object, list[int]] = defaultdict(list)
    for index, (prediction, row) in enumerate(zip(predictions, asked, strict=True)):
        key = row.group if isinstance(row, Query) and "rejected" not in prediction else (index,)
        by_question[key].append(index)

    chosen = []
    with Grader() as grader:
        for among in by_question.values():
            candidates, outcome = among, Prediction()
            if vote and "rejected" not in predictions[among[0]]:
                candidates, outcome = _elected(among, predictions, asked, grader)
            best = max(candidates, key=lambda index: _rank(predictions[index], asked[index]))
            context = {"of": len(among), "input": _as_json(records[best])}
            chosen.append(predictions[best] | outcome | context)
    return chosen


def _rank(prediction: Prediction, row: Asked) -> tuple[bool, float]:
    """A verifier may give a high score to a text with no solution in it, which must not win."""
    solution = row.example.fields.get("solution") if isinstance(row, Query) else None
    parts = split(solution or "")
    is_whole = solution is None or parts.state == "unknown" or says_something(parts.answer)
    return is_whole, prediction.get("log_odds") or 0


def _elected(
    among: list[int], predictions: Sequence[Prediction], asked: Sequence[Asked], grader: Grader
) -> tuple[list[int], Prediction]:
    """The solutions whose final answer has the highest sum of scores, as in the metric
    `weighted_vote`. If none has a final answer, all of them."""
    rows = ((index, asked[index]) for index in among)
    answers = {index: answer_of(row.example) for index, row in rows if isinstance(row, Query)}
    meanings = grader.by_meaning(filter(None, answers.values()))
    voters: dict[str, list[int]] = defaultdict(list)
    for index, answer in answers.items():
        if answer:
            voters[meanings[answer]].append(index)
    if not voters:
        return among, {"answer": None, "votes": 0, "weight": 0.0}
    weights = {answer: sum(predictions[i]["score"] for i in own) for answer, own in voters.items()}
    winner = max(weights, key=weights.__getitem__)
    outcome = {"answer": winner, "votes": len(voters[winner]), "weight": weights[winner]}
    return voters[winner], outcome


def _as_json(record: Any) -> Any:
    return json.loads(json.dumps(record, default=str, skipkeys=True), parse_constant=lambda _: None)
