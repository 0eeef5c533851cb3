"""`LoadedModel`: what `sft.load` returns."""

import weakref
from collections.abc import Iterable, Mapping, MutableMapping
from concurrent.futures import wait
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pandas as pd

from sft_core.base.errors import BadInput
from sft_core.host.processes import unless_forked
from sft_core.loaded.choosing import best_of_each
from sft_core.loaded.policy import Policy, trainer_in
from sft_core.loaded.queries import Asked, Prediction, numbered, with_max_new_tokens
from sft_core.loaded.resident import Resident, Served
from sft_core.operations.meter import Meter

Rows = str | PathLike[str] | Iterable[Mapping[str, Any]]


class LoadedModel:
    """A model in a process of its own, which ends with `close`, the `with` block, or your program.
    Any number of threads may call it, and their rows then share batches."""

    def __init__(self, resident: Resident, policy: Policy | None = None) -> None:
        self._resident, self._policy = resident, policy
        self._of_trainers: MutableMapping[Any, Policy] = weakref.WeakKeyDictionary()
        with ExitStack() as held:
            held.enter_context(unless_forked(resident.close))
            resident.load()
            self._close = weakref.finalize(self, held.pop_all().close)

    @property
    def tag(self) -> str:
        """Which model this is, such as `v3-1a2b3c4d`."""
        return self._resident.served.tag

    def predict(
        self,
        rows: Rows,
        *,
        best: bool = False,
        vote: bool = False,
        max_new_tokens: int | None = None,
    ) -> list[Prediction]:
        """What `sft predict` gives for these rows, or for the file at this path."""
        served = self._resident.served
        asked, records = read_rows(served, rows, picks=best or vote)
        return predictions_for(self._resident, asked, records, best, vote, max_new_tokens)

    def reward(self, prompts: Any = None, /, completions: Any = None, **rest: Any) -> list[float]:
        """The `score` of each completion, as a solution to its prompt, or 0 if it has none. Both
        are texts or lists of messages, so TRL's `GRPOTrainer` takes this as it is. `prompts` may
        be given by name too. If it is given twice, the first are the questions."""
        rewarder = self._resident.served.rewarder
        questions = rest.get("prompts", "") if prompts is None else prompts
        asked = list(rewarder.of_completions(questions, completions, rest, self._policy_in(rest)))
        predictions = _awaited(self._resident, asked)
        if predictions and callable(log_metric := rest.get("log_metric")):
            unscored = sum("rejected" in each for each in predictions)
            log_metric("verifier/unscored", unscored / len(predictions))
        return rewarder.rewards(predictions)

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


def read_rows(served: Served, rows: Rows, picks: bool) -> tuple[list[Asked], list[Any]]:
    """Each row's query and its record. `picks` says that the best solutions will be asked for."""
    if picks and not served.located.model.form.is_verifier:
        raise BadInput("Only a verifier can pick the best solution.")
    if isinstance(rows, str | PathLike):
        return served.reader.of_file(Path(rows))
    if isinstance(rows, Mapping):
        raise BadInput("rows should be a list of dictionaries, even if there is only one.")
    records = rows.to_dict("records") if isinstance(rows, pd.DataFrame) else list(rows)
    return list(served.reader.of_records(records)), records


def predictions_for(
    resident: Resident,
    asked: list[Asked],
    records: list[Any],
    best: bool,
    vote: bool,
    max_new_tokens: int | None,
) -> list[Prediction]:
    predictions = numbered(_awaited(resident, with_max_new_tokens(asked, max_new_tokens)))
    return best_of_each(predictions, asked, records, vote) if best or vote else predictions


def _awaited(resident: Resident, asked: list[Asked]) -> list[Prediction]:
    order, meter = resident.submit(asked), Meter("Rows answered", len(asked))
    try:
        while not wait([order], timeout=1).done:
            meter.update(order.answered)
        return order.result()
    finally:
        order.cancel()  # After Ctrl-C, the rest is not wanted.
