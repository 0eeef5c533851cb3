"""`RowReader`: turns one record into an `Example`, as the settings of its `Source` say."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from sft_core.base.errors import BadInput, Unusable, excerpt, listing
from sft_core.base.first_error import CLEAN
from sft_core.config.settings.model import checked_template_options
from sft_core.data import formats, reasoning
from sft_core.data.example import Example, with_think_tags
from sft_core.data.formats import RowFormat
from sft_core.data.formats.cells import Cells, as_structure, as_text, plain_name
from sft_core.data.formats.flat import read_graded
from sft_core.data.formats.pairs import with_rejected
from sft_core.data.formats.steps import read_first_error, step_number, with_critique
from sft_core.data.labels import LabelExpression
from sft_core.data.source import Source
from sft_core.data.values import Unshown, loosely, truth_of

FILTERED = "left out by data.where"

UNKNOWN_GROUP = "\0unknown"
COMPUTED_LABEL = "data.label"
"""The name of the column that a row is given, with the value of that expression."""

VERDICT = re.compile(r"\s*([*_\"']*)(yes|no)\b", re.IGNORECASE)
_LABEL_ROLES = ("label", "step_labels", "first_error", "final_answer_correct", "critique")
_OPTIONS = "chat_template_kwargs"
_MEDIA = {"images", "videos", "audios", "image", "video", "audio"}
_MEDIA_FILE = re.compile(r"\.(png|jpe?g|gif|webp|bmp|mp[34]|mov|avi|wav|flac|ogg)\W*$", re.I)


class Filtered(Unusable):
    """`data.where` leaves the row out. It is not counted among those that are set aside."""


class RowReader:
    """Reads records in the one row format that fits their columns."""

    def __init__(self, source: Source, file: str, found: list[str]) -> None:
        """`found` are the columns, and `file` is what messages call their owner."""
        self._source, self._file, self._has_minus_one = source, file, False
        computed = [COMPUTED_LABEL] if source.label else []
        if computed and not fitting(source, [*found, *computed]):
            for row_format, _ in fitting(source.but(label=None), found):
                raise BadInput(
                    f"data.label is set, but {file} has rows of {row_format}, which take no label. "
                    "To grade them, name their question and solution in data.columns."
                )
        named = named_columns(source)
        self._format, self.columns = formats.recognize(file, found, named, computed, source.steps)
        present = set(map(plain_name, found))
        if source.pairs and "rejected" not in self.columns and {"chosen", "rejected"} <= present:
            named = source.columns | {"chosen": "chosen"}  # And not a `response` beside them.
            self._format, self.columns = formats.recognize(file, found, named)
        self._reads_pairs = bool(source.pairs) and self.columns.get("rejected") in present
        if source.pairs and not (self._reads_pairs or source.is_scored_only):
            raise BadInput(
                f"Preference pairs need a chosen and a rejected answer, and {file} has the columns "
                f"{listing(found)}. Name them in data.columns.chosen and data.columns.rejected, or "
                "make pairs from prompts, with data.sample.keep=pairs."
            )

        def column_for(key: str, name: str) -> str | None:
            if plain_name(name) in present:
                return plain_name(name)
            if name in self.columns or (source.for_earlier_model and key != "data.where"):
                return self.columns.get(name)
            raise BadInput(f"{key} names {name!r}, but {file} has the columns {listing(found)}.")

        where = {str(column_for("data.where", name)): each for name, each in source.where.items()}
        self._filter = Filter(where)
        self._group_by = [column_for("data.group_by", name) for name in source.group_by]
        variables = _prompt_variables(source, self._format)
        self._variables = {name: column_for("data.prompt_template", name) for name in variables}
        self.used = {*where, *filter(None, (*self._group_by, *self._variables.values()))}
        """The plain names of the columns that any row so far has made use of."""
        self.label = None
        if source.label:
            self.label = LabelExpression(source.label, found, self.columns | source.columns)
            self.used.update(self.label.columns.values())

    def check_prompt_lacks_label(self) -> None:
        """A verifier whose prompt shows the label would learn to copy it, and pass the gate."""
        sources = set(self.label.columns.values()) if self.label else set()
        telling = {*map(self.columns.get, _LABEL_ROLES), *(sources if len(sources) == 1 else ())}
        judged = {self.columns.get("question"), self.columns.get("solution"), None}
        for name, column in self._variables.items():
            if column in telling - judged:
                raise BadInput(
                    f"data.prompt_template uses {name!r}, from which the label comes, so each "
                    "prompt would give its own answer away. Take it out of the template."
                )
            if column and column == self.columns.get("steps"):
                raise BadInput(f"data.prompt_template uses {name!r}. Call the steps `solution`.")

    def learn_first_errors(self, records: Iterable[Mapping[str, Any]]) -> None:
        """What a blank means, and whether a `label` is a place at all, takes the whole column.
        For another format, `records` is not read."""
        if self._format.read is not read_first_error:
            return
        column, values = self.columns["first_error"], set()
        for record in records:
            for cell in (record[name] for name in record if plain_name(name) == column):
                with suppress(Unusable):
                    values.add(step_number(cell))
        self._has_minus_one, reading = str(CLEAN) in values, self._source.steps
        assert reading
        is_named = column == "first_error" or "first_error" in self._source.columns
        if not is_named and all(truth_of(value) is not None for value in values - {""}):
            if reading.labels == "any" and not any(map(str.isdigit, values)):
                named = named_columns(self._source) | {"label": column}
                found = list(self.columns.values())
                self._format, self.columns = formats.recognize(
                    self._file, found, named, (), reading
                )
                return
            raise BadInput(
                f"Nothing says whether `{column}` in {self._file} is a verdict or the first wrong "
                "step. Name it as data.columns.label, or as data.columns.first_error."
            )
        if reading.first_step is None:
            raise BadInput(
                f"Nothing says whether `{column}` in {self._file} counts steps from 0, as "
                "ProcessBench does, or from 1. Set data.first_step to 0 or 1."
            )

    def kept(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record under its columns' plain names, if it passes `data.where`."""
        row = {plain_name(name): value for name, value in record.items()}
        if len(row) < len(record):
            names = list(map(plain_name, record))
            for column in (*self.columns.values(), *self.used):
                if names.count(column) > 1:
                    raise Unusable(f"two columns have one name, but for case or spaces: {column}")
        self._filter.check(row)
        return row

    def read(self, row: dict[str, Any], answer: str | None = None) -> Example:
        """`row` is as `kept` gives it. `answer` stands in for the one that it may lack."""
        if self.label:
            row = row | {COMPUTED_LABEL: self.label(row)}
        reading = self._source.steps
        cells = Cells(row, self.columns, answer, self.used, reading, self._has_minus_one)
        example = self._format.read(cells)
        if reading and reading.critiques:
            example = with_critique(example, cells)
        if self._reads_pairs:
            example = with_rejected(example, cells)
        elif example.kind == "graded":
            example = example.but(fields=self._fields(example, row))
        elif self._source.verdict and example.label is None:
            example = _with_verdict(example)
        refuse_media(row, self.used)
        if options := row.get(_OPTIONS):
            self.used.add(_OPTIONS)
            example = example.but(template_options=_template_options(options))
        return self._grouped(example, row) if self._group_by else example

    def _grouped(self, example: Example, row: dict[str, Any]) -> Example:
        if None in self._group_by:
            return example.but(group=UNKNOWN_GROUP)
        values = [as_text(row.get(str(name)), "group") for name in self._group_by]
        if group := group_text(values):
            return example.but(group=group)
        if self._source.for_earlier_model:  # That model's run set the row aside, so never saw it.
            return example
        raise Unusable("the column of data.group_by is empty")

    def _fields(self, example: Example, row: dict[str, Any]) -> dict[str, Any]:
        fields = dict(example.fields)
        if self._source.strip_thinking and not example.steps:
            fields["solution"] = _without_thinking(fields["solution"])
        for name, column in self._variables.items():
            if column and name not in fields:
                value = row.get(column)
                fields[name] = value if isinstance(value, list | dict) else as_text(value, name)
        return fields


class Unanswered(NamedTuple):
    """The shape of rows that a model is to answer: the roles they lack, and a stand-in answer."""

    roles: tuple[str, ...] = ()
    answer: str | None = None

    def completed(self, source: Source, found: Iterable[str]) -> list[str]:
        """These columns, and those of the roles that are lacking."""
        named = named_columns(source)
        return list(dict.fromkeys([*found, *(named.get(role, role) for role in self.roles)]))

    def fits(self, source: Source, found: Iterable[str]) -> bool:
        """Whether rows of this shape with these columns are of one format, and of no other."""
        return len(fitting(source, self.completed(source, found))) == 1


class Filter:
    """`data.where`: which rows to keep."""

    def __init__(self, where: Mapping[str, Iterable[Any]]) -> None:
        """`where` has the values that each column may have, under the column's plain name."""
        self._allowed = {name: set(map(_comparable, allowed)) for name, allowed in where.items()}

    def check(self, row: Mapping[str, Any]) -> None:
        for name, allowed in self._allowed.items():
            # A `ClassLabel` also matches by its name, and a workbook's number by its value.
            cell = row.get(name)
            spellings = (cell, getattr(cell, "class_name", cell), getattr(cell, "value", cell))
            if allowed.isdisjoint(map(_comparable, spellings)):
                raise Filtered(FILTERED)


def named_columns(source: Source) -> dict[str, str]:
    """The column of each role that the recipe has named."""
    named = source.columns | ({"label": COMPUTED_LABEL} if source.label else {})
    if source.steps and "solution" in named:  # Either may be a list or a text.
        named.setdefault("steps", named.pop("solution"))
    return named


def fitting(source: Source, found: Collection[str]) -> list[tuple[RowFormat, dict[str, str]]]:
    """The formats that these columns could be in this source."""
    return formats.fitting(found, named_columns(source), source.steps)


def has_prompt_variables(source: Source, found: Collection[str]) -> bool:
    """Whether rows with these columns have all that `data.prompt_template` would need of them."""
    present = set(map(plain_name, found))
    return all(
        plain_name(name) in present or name in roles
        for row_format, roles in fitting(source, found)
        for name in _prompt_variables(source, row_format)
    )


def _prompt_variables(source: Source, row_format: RowFormat) -> tuple[str, ...]:
    if source.steps:  # These two are not always columns.
        return tuple(it for it in source.prompt_variables if it not in ("question", "solution"))
    return source.prompt_variables if row_format.read is read_graded else ()


def group_text(values: list[str]) -> str:
    """A row's group, from its cells in the columns of `data.group_by`. Empty if they all are."""
    return "\0".join(values) if any(value.strip() for value in values) else ""


def refuse_media(row: Mapping[str, Any], used: set[str]) -> None:
    for column in sorted(row.keys() & _MEDIA - used):
        if _is_media(row[column]):
            raise Unusable(f"the row has `{column}`, and sft trains on text alone")


def _comparable(value: Any) -> str:
    """A value as text, so that `1` in a recipe matches a JSON number and a CSV cell alike."""
    is_odd = isinstance(value, list | dict | Unshown)
    return loosely(str(value) if is_odd else as_text(value, "value"))


def _is_media(cell: Any) -> bool:
    """A text counts only if it names such a file, since an `image` may also be a container's."""
    if isinstance(cell, str):
        return bool(_MEDIA_FILE.search(cell[-20:]))
    return isinstance(cell, list | dict | bytes) and bool(cell)


def _template_options(cell: Any) -> dict[str, Any]:
    if not isinstance(options := as_structure(cell, _OPTIONS), dict):
        raise Unusable(f"the {_OPTIONS} are not an object: {excerpt(cell)}")
    try:
        return checked_template_options({k: v for k, v in options.items() if v is not None})
    except ValueError as error:
        raise Unusable(f"the {_OPTIONS} {error}") from None


def _with_verdict(example: Example) -> Example:
    response = with_think_tags(example.messages[-1])["content"]
    if example.kind == "text" or not (match := VERDICT.match(response)):
        raise Unusable(
            f"the response does not start with Yes or No: {excerpt(response, 40)} "
            "(for free text, use the chat recipe, or set data.verdict to false)"
        )
    markup, word = match.groups()
    spell = str.upper if word.isupper() else str.lower if word.islower() else str.capitalize
    label = int(word.lower() == "yes")
    choices = [markup + spell("no"), markup + spell("yes")]
    choices[label] = markup + word
    return example.but(label=label, choices=choices)


def _without_thinking(solution: str) -> str:
    if not (answer := reasoning.split(solution).answer).strip():
        raise Unusable("the solution is all thinking, which data.strip_thinking removes")
    return answer
