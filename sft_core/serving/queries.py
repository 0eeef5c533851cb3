"""What goes to a model's process, and what comes back."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from sft_core.base.errors import BadInput, Failure, Transient, Unusable
from sft_core.config.settings import Recipe
from sft_core.data.example import Example
from sft_core.inference.interface import MAX_NEW_TOKENS
from sft_core.model.spec import ModelSpec
from sft_core.store.models import RowForm
from sft_core.text.encoding import OverLong

Prediction = dict[str, Any]
"""A line of `sft predict`."""


class NoSolution(Unusable):
    """A completion has nothing in it that a verifier could judge."""


class Forfeit(Prediction):
    """The rejection of a row that has no solution, or is over a limit. It alone earns a 0."""


class Load(NamedTuple):
    """A model's weights, and how it reads a row."""

    spec: ModelSpec
    recipe: Recipe
    form: RowForm
    held_out: list[list[int]]
    """The ids of a few rows that it was validated on, if its prompt has to be checked by them."""
    max_length: int | None
    """Of a row that earns a reward."""
    reserves_memory: bool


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
    predictions: list[Prediction | Failure]
    """A failure is the machine's, on that row. It fails the call that the row came in."""
    tokens: int = 0
    """Of the prompts that were given a verdict."""
    positions: int = 0
    """How many positions the model computed for those. Fewer, where prefixes were shared."""


Asked = Query | Prediction
"""A row that cannot be read has its prediction at once: a rejection."""


def rejected(reason: object) -> Prediction:
    rejection = {"rejected": str(reason)}
    return Forfeit(rejection) if isinstance(reason, NoSolution | OverLong) else rejection


def numbered(predictions: list[Prediction]) -> list[Prediction]:
    return [{"row": number, **each} for number, each in enumerate(predictions, start=1)]


def with_max_new_tokens(rows: Iterable[Asked], limit: int | None) -> list[Asked]:
    tokens = limit or MAX_NEW_TOKENS
    return [row._replace(max_new_tokens=tokens) if isinstance(row, Query) else row for row in rows]


def bisect_failures(
    answer: Callable[[Sequence[Query]], Answers], batch: Sequence[Query], fault: type[Failure]
) -> Answers:
    """Answer the batch. On that fault, halve it until the rows that cause it are found, so that
    the callers of the other rows still get their answers."""
    try:
        return answer(batch)
    except fault as failure:
        if len(batch) == 1:
            is_the_rows = isinstance(failure, BadInput)
            # The traceback would hold on to the tensors.
            return Answers([rejected(failure) if is_the_rows else type(failure)(*failure.args)])
    middle = len(batch) // 2
    first = bisect_failures(answer, batch[:middle], fault)
    if middle > 1 and all(isinstance(each, Transient) for each in first.predictions):
        # The process dies on any row, and each further try would cost a load of the model.
        return Answers(first.predictions[:1] * len(batch))
    second = bisect_failures(answer, batch[middle:], fault)
    return Answers(
        first.predictions + second.predictions,
        first.tokens + second.tokens,
        first.positions + second.positions,
    )
