"""`QueryReader`, which makes queries of a caller's rows, and the types that go to a model's process
and come back."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from sft_core.base.errors import BadInput, Failure, Transient, Unusable
from sft_core.config.settings import Recipe
from sft_core.data.example import Example
from sft_core.data.file_rows import FileRows, body_of, group_of
from sft_core.data.formats.cells import DottedColumns
from sft_core.data.parsers.records import within_limits
from sft_core.data.row_reader import RowReader, Unanswered
from sft_core.data.source import Source
from sft_core.data.tables import Row
from sft_core.model.spec import ModelSpec
from sft_core.objectives import objective_for, objective_of, step_reading
from sft_core.objectives.base import Prediction, SamplingOptions
from sft_core.store.models import Model, RowForm
from sft_core.store.trust import Calibration
from sft_core.text.rendering import OverLong

# The roles of training rows that a caller's have no use for.
_ANSWERS = ("chosen", "rejected", "step_labels", "first_error", "final_answer_correct", "critique")


class NoSolution(Unusable):
    """A completion has nothing in it that a verifier could judge."""


class Forfeit(Prediction):
    """The rejection of a row that has no solution, or is over a limit. It alone earns a 0."""


class PredictorSpec(NamedTuple):
    """A model's weights, and how it reads a row."""

    spec: ModelSpec
    recipe: Recipe
    form: RowForm
    held_out: list[list[int]]
    """The ids of a few rows that it was validated on, if its prompt has to be checked by them."""
    max_length: int | None
    """Of a row that earns a reward."""
    reserves_memory: bool
    calibration: Calibration | None = None


class Query(NamedTuple):
    """A row for the model to answer."""

    body: str
    """An `Example`, as JSON."""
    group: int
    """Rows of one group share a prefix, and go through the model together."""
    max_length: int | None = None
    max_new_tokens: int | None = None
    options: SamplingOptions | None = None
    """Set for a turn of a chat, whose prediction then has its `prompt_tokens` too."""
    stream: int | None = None
    """From `ModelService.listening`."""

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
    return [row._replace(max_new_tokens=limit) if isinstance(row, Query) else row for row in rows]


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


def answering_recipe(model: Model, now: Recipe) -> Recipe:
    """The model's own prompt settings, with today's for reading rows and for the devices."""
    own = objective_of(model).query_settings(model.form, model.recipe.data, now.data)
    data = own.but(
        format=now.data.format,
        encoding=now.data.encoding,
        path=now.data.path,
        config=now.data.config,
        records=now.data.records,
        columns={role: it for role, it in now.data.row_columns.items() if role not in _ANSWERS},
        label=None,
        train_on="choice" if own.train_on == "choice" else "response",
        where={},
        group_by=(),
        max_length=None,
        too_long="drop",
    )
    return model.scoring_recipe(now).but(data=data)


class QueryReader:
    """Makes queries of rows that are read as training data is, but need no label or response."""

    def __init__(self, recipe: Recipe, form: RowForm) -> None:
        steps = step_reading(recipe, recipe.data)
        steps = steps and steps.but(labels="none", critiques=False)
        self.source, self._form = Source.of(recipe.data).but(steps=steps), form
        self._dotted = DottedColumns(self.source.columns.values())
        self._reader_for = lru_cache(maxsize=64)(self._new_reader)
        self._objective = objective_for(recipe, form)
        self._shapes = self._objective.query_shapes(form)

    def of_file(self, file: Path) -> tuple[list[Asked], list[Any]]:
        """Each row's query, and its record. Raises `BadInput` if the file has no usable format."""
        if not file.is_file():
            raise BadInput(f"There is no file {file}.")
        rows = FileRows(self.source, (str(file), file, "train"), 0, shapes=self._shapes)
        records: dict[int, Any] = {}
        rows.on_record = records.__setitem__
        asked: list[Asked] = [
            self._checked(Query(row.body, row.group), records[row.row])
            if isinstance(row, Row)
            else rejected(row.reason)
            for row in rows
        ]
        return asked, [records.get(number) for number in range(1, len(asked) + 1)]

    def of_records(self, records: Iterable[Any]) -> Iterator[Asked]:
        """Each is read by its own keys, so that no row has any bearing on another."""
        for record in records:
            try:
                yield self._query(record)
            except (Unusable, BadInput) as reason:
                yield rejected(reason)

    def _query(self, record: Any) -> Asked:
        if isinstance(record, Mapping):
            record = {str(key): value for key, value in record.items()}
        if isinstance(cells := within_limits(record), Unusable):
            raise cells
        cells = self._dotted.added_to(cells)
        reader, shape = self._reader_for(tuple(cells))
        example = reader.read(reader.kept(cells), shape.answer)
        return self._checked(Query(body_of(example), group_of(example.group)), cells)

    def _checked(self, query: Query, record: Mapping[str, Any]) -> Asked:
        try:
            self._objective.check_record(query.example, record, self.source)
        except Unusable as reason:
            return rejected(reason)
        return query

    def _new_reader(self, keys: tuple[str, ...]) -> tuple[RowReader, Unanswered]:
        """A row may have the columns that `data.columns` names, or those of the roles."""
        for source in (self.source, self.source.but(columns={})):
            for shape in self._shapes:
                if shape.fits(source, keys):
                    return RowReader(source, "the row", shape.completed(source, keys)), shape
        # With the missing columns added, the reader says which of them is empty.
        shape = self._shapes[0]
        lacking = shape._replace(roles=(*self._objective.query_roles(self._form), *shape.roles))
        return RowReader(self.source, "the row", lacking.completed(self.source, keys)), shape
