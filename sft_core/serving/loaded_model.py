"""`LoadedModel`: what `sft.load` returns."""

import json
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pandas as pd

from sft_core.base.errors import BadInput
from sft_core.data.reasoning import split
from sft_core.evaluation.final_answers import answer_of
from sft_core.grading.comparer import AnswerComparer
from sft_core.host.processes import unless_forked
from sft_core.objectives import objective_of
from sft_core.objectives.base import Prediction
from sft_core.operations.progress import Meter
from sft_core.serving.locate import Locator
from sft_core.serving.policy import Policy, says_something, trainer_in
from sft_core.serving.queries import Asked, Query, numbered, with_max_new_tokens
from sft_core.serving.service import ModelService, Served

Rows = str | PathLike[str] | Iterable[Mapping[str, Any]]


class LoadedModel:
    """A model in a process of its own, which ends with `close`, the `with` block, or your program.
    Any number of threads may call it, and their rows then share batches."""

    def __init__(self, service: ModelService, policy: Policy | None = None) -> None:
        self._service, self._policy = service, policy
        self._of_trainers: MutableMapping[Any, Policy] = weakref.WeakKeyDictionary()
        with ExitStack() as held:
            held.enter_context(unless_forked(service.close))
            service.load()
            self._close = weakref.finalize(self, held.pop_all().close)

    @property
    def tag(self) -> str:
        """Which model this is, such as `v3-1a2b3c4d`."""
        return self._service.served.tag

    def predict(
        self,
        rows: Rows,
        *,
        best: bool = False,
        vote: bool = False,
        max_new_tokens: int | None = None,
    ) -> list[Prediction]:
        """What `sft predict` gives for these rows, or for the file at this path."""
        served = self._service.served
        asked, records = read_rows(served, rows, picks=best or vote)
        return predictions_for(self._service, asked, records, best, vote, max_new_tokens)

    def reward(self, prompts: Any = None, /, completions: Any = None, **rest: Any) -> list[float]:
        """The `score` of each completion, as a solution to its prompt, or 0 if it has none. Both
        are texts or lists of messages, so TRL's `GRPOTrainer` takes this as it is. `prompts` may
        be given by name too. If it is given twice, the first are the questions."""
        rewarder = self._service.served.rewarder
        questions = rest.get("prompts", "") if prompts is None else prompts
        asked = list(rewarder.of_completions(questions, completions, rest, self._policy_in(rest)))
        predictions = _awaited(self._service, asked)
        if predictions and callable(log_metric := rest.get("log_metric")):
            unscored = sum("rejected" in each for each in predictions)
            log_metric("verifier/unscored", unscored / len(predictions))
        return rewarder.rewards(predictions)

    def score_steps(
        self, questions: Sequence[str], outputs: Sequence[Sequence[Any]]
    ) -> list[list[list[float]]]:
        """A step verifier's scores, by question, solution and step. `outputs` has each question's
        solutions, which may be unfinished. What they have in common is computed once."""
        rewarder = self._service.served.rewarder
        beams = rewarder.of_beams(questions, outputs)
        predictions = _awaited(self._service, [asked for _, asked in beams])
        scores = iter(rewarder.step_scores([count for count, _ in beams], predictions))
        return [list(islice(scores, len(own))) for own in outputs]

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<sft model {self.tag}>"

    def _policy_in(self, arguments: Mapping[str, Any]) -> Policy | None:
        if (trainer := trainer_in(arguments)) is None:
            return self._policy
        if trainer not in self._of_trainers:
            options = getattr(trainer, "chat_template_kwargs", None)
            self._of_trainers[trainer] = Policy.of(trainer.processing_class, options)
        return self._of_trainers[trainer]


def predict_file(
    locator: Locator, file: Path, best: bool, vote: bool, max_new_tokens: int | None
) -> list[Prediction]:
    """`sft predict`: load a model, answer the rows of one file, and let the devices go.

    There is a prediction for each row, in order, or with `best` or `vote` for each question.
    """
    with ModelService(locator, "command") as service:
        asked, records = read_rows(service.served, file, picks=best or vote)
        if any(isinstance(row, Query) for row in asked):
            service.load()
            predictions = predictions_for(service, asked, records, best, vote, max_new_tokens)
        else:
            predictions = numbered([row for row in asked if not isinstance(row, Query)])
    if all("rejected" in each for each in predictions):
        why = next((f" Row {each['row']}: {each['rejected']}." for each in predictions), "")
        raise BadInput(f"{file} has no row that the model can answer.{why}")
    return predictions


def read_rows(served: Served, rows: Rows, picks: bool) -> tuple[list[Asked], list[Any]]:
    """Each row's query and its record. `picks` says that the best solutions will be asked for."""
    if picks and not objective_of(served.located.model).reward:
        raise BadInput("Only a verifier can pick the best solution.")
    if isinstance(rows, str | PathLike):
        return served.reader.of_file(Path(rows))
    if isinstance(rows, Mapping):
        raise BadInput("rows should be a list of dictionaries, even if there is only one.")
    records = rows.to_dict("records") if isinstance(rows, pd.DataFrame) else list(rows)
    return list(served.reader.of_records(records)), records


def predictions_for(
    service: ModelService,
    asked: list[Asked],
    records: list[Any],
    best: bool,
    vote: bool,
    max_new_tokens: int | None,
) -> list[Prediction]:
    predictions = numbered(_awaited(service, with_max_new_tokens(asked, max_new_tokens)))
    return best_of_each(predictions, asked, records, vote) if best or vote else predictions


def _awaited(service: ModelService, asked: list[Asked]) -> list[Prediction]:
    order, meter = service.submit(asked), Meter("Rows answered", len(asked))
    try:
        while not wait([order], timeout=1).done:
            meter.update(order.answered)
        return order.result()
    finally:
        order.cancel()  # After Ctrl-C, the rest is not wanted.


def best_of_each(
    predictions: Sequence[Prediction], asked: Sequence[Asked], records: Sequence[Any], vote: bool
) -> list[Prediction]:
    """One solution to each question: that with the highest score, or the winner of a weighted vote.
    A row that was rejected is kept too, with its reason."""
    by_question: dict[object, list[int]] = defaultdict(list)
    for index, (prediction, row) in enumerate(zip(predictions, asked, strict=True)):
        key = row.group if isinstance(row, Query) and "rejected" not in prediction else (index,)
        by_question[key].append(index)

    chosen = []
    with AnswerComparer() as grader:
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
    among: list[int],
    predictions: Sequence[Prediction],
    asked: Sequence[Asked],
    grader: AnswerComparer,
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
