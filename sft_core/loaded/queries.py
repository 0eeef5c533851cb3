"""What goes to a model's process, and what comes back."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from sft_core.base.errors import Failure
from sft_core.data.example import Example
from sft_core.release.usage import MAX_NEW_TOKENS

Prediction = dict[str, Any]
"""A line of `sft predict`."""


class Query(NamedTuple):
    """A row for the model to answer."""

    body: str
    """An `Example`, as JSON."""
    group: int
    """Rows of one group share a prefix, and go through the model together."""
    max_length: int | None = None
    max_new_tokens: int = MAX_NEW_TOKENS

    @property
    def example(self) -> Example:
        return Example.model_validate_json(self.body)


class Answers(NamedTuple):
    predictions: list[Prediction]
    tokens: int = 0
    """Of the prompts that were given a verdict."""
    positions: int = 0
    """How many positions the model computed for those. Fewer, where prefixes were shared."""


Asked = Query | Prediction
"""A row that cannot be read has its prediction at once: a rejection."""


def rejected(reason: object) -> Prediction:
    return {"rejected": str(reason)}


def numbered(predictions: list[Prediction]) -> list[Prediction]:
    return [{"row": number, **each} for number, each in enumerate(predictions, start=1)]


def with_max_new_tokens(rows: Iterable[Asked], limit: int | None) -> list[Asked]:
    tokens = limit or MAX_NEW_TOKENS
    return [row._replace(max_new_tokens=tokens) if isinstance(row, Query) else row for row in rows]


def isolating(
    answer: Callable[[Sequence[Query]], Answers], batch: Sequence[Query], fault: type[Failure]
) -> Answers:
    """Answer the batch. On that fault, halve it until only the rows that cause it are rejected."""
    try:
        return answer(batch)
    except fault as failure:
        if len(batch) == 1:
            return Answers([rejected(failure)])
    middle = len(batch) // 2
    first, second = (isolating(answer, half, fault) for half in (batch[:middle], batch[middle:]))
    return Answers(
        first.predictions + second.predictions,
        first.tokens + second.tokens,
        first.positions + second.positions,
    )
