"""What goes to a model's process, and what comes back."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from sft_core.base.errors import BadInput, Failure, Transient, Unusable
from sft_core.config.settings import Recipe
from sft_core.data.example import Example
from sft_core.data.file_rows import FileRows, body_of, group_of
from sft_core.data.formats.cells import DottedColumns, plain_name
from sft_core.data.parsers.records import within_limits
from sft_core.data.row_reader import VERDICT, RowReader, Unanswered
from sft_core.data.source import Source
from sft_core.data.tables import Row
from sft_core.inference.interface import MAX_NEW_TOKENS
from sft_core.model.spec import ModelSpec
from sft_core.objectives.ready_made import GIVE_BOTH
from sft_core.store.models import Model, RowForm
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


# JOINED: From a caller's rows, in a file or in memory, to the queries that a model answers.

_ROLES = {
    "graded": ("question", "solution"),
    "statement": ("statement",),
    "text": ("text",),
    "conversation": ("messages",),
    "instruction": ("instruction",),
    "pair": ("prompt",),
}


def answering_recipe(model: Model, now: Recipe) -> Recipe:
    """The model's own prompt settings, with today's for reading rows and for the devices."""
    own, form = model.recipe.data, model.form
    # A model that was trained on ready-made prompts never used its recipe's template.
    prompt_template = now.data.prompt_template if form.verdicts else own.prompt_template
    data = own.but(
        format=now.data.format,
        encoding=now.data.encoding,
        path=now.data.path,
        config=now.data.config,
        records=now.data.records,
        columns=now.data.row_columns,
        prompt_template=prompt_template,
        label=None,
        verdict=form.is_verifier,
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
        self.source, self._form = Source.of(recipe.data), form
        self._dotted = DottedColumns(self.source.columns.values())
        self._reader_for = lru_cache(maxsize=64)(self._new_reader)
        self._shapes = _shapes_for(form)
        named = plain_name(self.source.columns.get("solution", "solution"))
        self._solution_columns = {named, "solution", "completion", "response", "output"}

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
        """A row with a `prompt` is read as a finished one, which its solution must be part of."""
        if not self._form.is_verifier or (example := query.example).kind in ("graded", "statement"):
            return query
        prompt = "".join(example.messages[-2]["content"].split())
        for name, cell in record.items():
            if plain_name(name) not in self._solution_columns:
                continue
            text = _last_words(cell)
            is_verdict = plain_name(name) != "solution" and VERDICT.match(text)
            if not is_verdict and "".join(text.split()) not in prompt:
                return rejected(f"the solution in `{name}` is not in the row's prompt. {GIVE_BOTH}")
        return query

    def _new_reader(self, keys: tuple[str, ...]) -> tuple[RowReader, Unanswered]:
        """A row may have the columns that `data.columns` names, or those of the roles."""
        for source in (self.source, self.source.but(columns={})):
            for shape in self._shapes:
                if shape.fits(source, keys):
                    return RowReader(source, "the row", shape.completed(source, keys)), shape
        # With the missing columns added, the reader says which of them is empty.
        shape = self._shapes[0]
        lacking = shape._replace(roles=(*_roles_for(self._form), *shape.roles))
        return RowReader(self.source, "the row", lacking.completed(self.source, keys)), shape


def _last_words(cell: Any) -> str:
    """A cell's text, its last step, or what the assistant says at the end of its turns."""
    last = cell[-1] if isinstance(cell, list) and cell else cell
    if isinstance(last, dict) and last.get("role") == "assistant":
        last = last.get("content")
    return last if isinstance(last, str) else ""


def _roles_for(form: RowForm) -> tuple[str, ...]:
    """What this model's rows usually have."""
    return _ROLES["graded" if form.frame else form.kind]


def _shapes_for(form: RowForm) -> list[Unanswered]:
    """What this model's rows may lack, in order of preference. A question and a solution win over
    a `prompt` where sft can write the model's prompt, as an RL dataset has a prompt of its own."""
    answer = (*form.verdicts, "No")[0]
    label = Unanswered(("label", "final_answer"), answer)
    response, nothing = Unanswered(("response", "output"), answer), Unanswered((), answer)
    if not form.labelled:
        return [nothing, response] if form.kind == "text" else [response, nothing]
    if not form.is_verifier:
        return [label]
    return [response, label] if form.verdicts and not form.frame else [label, response]
