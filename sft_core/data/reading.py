"""From one file's records to examples, each with its place or the reason that it has none."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import JsonValue

from sft_core.data import formats
from sft_core.data.example import Example, stable_hash
from sft_core.data.formats.cells import Cells, as_text, plain_name
from sft_core.data.formats.graded import read_graded
from sft_core.data.readers import read_records
from sft_core.data.tables import NO_LABEL, Row
from sft_core.errors import BadInput, Unusable, excerpt
from sft_core.frozen import Frozen
from sft_core.settings import FileFormat, Role

FILTERED = "left out by data.where"

_SAMPLE_ROWS = 200
_VERDICT = re.compile(r"\s*([*_\"']*)(yes|no)\b", re.IGNORECASE)


class ReadSettings(Frozen):
    format: FileFormat | None
    encoding: str
    columns: dict[Role, str]
    where: dict[str, tuple[JsonValue, ...]]
    group_by: tuple[str, ...]
    verdict: bool
    strip_thinking: bool
    prompt_variables: tuple[str, ...]


class SetAside(NamedTuple):
    source: int
    row: int
    line: int
    reason: str
    label: int = NO_LABEL


class Unanswered(NamedTuple):
    """For rows that a model is to answer: the roles that they lack, and a stand-in answer."""

    roles: tuple[str, ...] = ()
    answer: str | None = None


def read_rows(
    settings: ReadSettings,
    path: Path,
    name: str,
    source: int,
    observe: Callable[[int, dict[str, Any]], None] | None = None,
    unanswered: Unanswered = Unanswered(),  # noqa: B008
) -> Iterator[Row | SetAside]:
    """Rows count from 1, and neither blank lines nor a header count. `observe` sees each record."""
    named: Mapping[Any, str] = settings.columns
    lacking = [named.get(role, role) for role in unanswered.roles]
    records = read_records(
        path,
        name,
        settings.format,
        settings.encoding,
        is_header=lambda columns: bool(formats.fitting([*columns, *lacking], named)),
    )
    sample = list(islice(records, _SAMPLE_ROWS))
    found = {key: None for _, cells in sample if isinstance(cells, dict) for key in cells}
    if sample and not found:
        raise BadInput(
            f"{name} has no readable row. Row 1: {sample[0].cells or 'it is empty'}. If the file "
            "is not what its name says, such as one JSON array, set data.format."
        )
    if not sample:
        return
    reader = _RowReader(settings, name, list(found | dict.fromkeys(lacking)))
    for number, (line, cells) in enumerate(chain(sample, records), start=1):
        try:
            if isinstance(cells, Unusable):
                raise cells
            if observe:
                observe(number, cells)
            yield _as_row(reader.read(cells, unanswered.answer), source, number, line)
        except Unusable as reason:
            yield SetAside(source, number, line, str(reason))


class _RowReader:
    def __init__(self, settings: ReadSettings, file: str, found: list[str]) -> None:
        self._settings = settings
        self._format, self._columns = formats.recognize(file, found, settings.columns)

        def column_for(key: str, name: str) -> str:
            if plain_name(name) in map(plain_name, found):
                return plain_name(name)
            if name in self._columns:
                return self._columns[name]
            listing = ", ".join(map(repr, found))
            raise BadInput(f"{key} names {name!r}, but {file} has the columns {listing}.")

        self._where = {
            column_for("data.where", name): set(map(_comparable, allowed))
            for name, allowed in settings.where.items()
        }
        self._group_by = [column_for("data.group_by", name) for name in settings.group_by]
        variables = settings.prompt_variables if self._format.read is read_graded else ()
        self._variables = {name: column_for("data.prompt_template", name) for name in variables}

    def read(self, record: dict[str, Any], answer: str | None) -> Example:
        row = self._by_plain_name(record)
        if any(_comparable(row.get(name)) not in allowed for name, allowed in self._where.items()):
            raise Unusable(FILTERED)
        example = self._format.read(Cells(row, self._columns, answer))
        if example.kind == "graded":
            example = example.but(fields=self._fields(example, row))
        elif self._settings.verdict and example.label is None:
            example = _with_verdict(example)
        if self._group_by:
            values = [as_text(row.get(name), "group") for name in self._group_by]
            if not any(value.strip() for value in values):
                raise Unusable("the column of data.group_by is empty")
            example = example.but(group="\0".join(values))
        return example

    def _by_plain_name(self, record: dict[str, Any]) -> dict[str, Any]:
        row = {plain_name(name): value for name, value in record.items()}
        if len(row) < len(record):
            names = list(map(plain_name, record))
            for column in self._columns.values():
                if names.count(column) > 1:
                    raise Unusable(f"two columns have one name, but for case or spaces: {column}")
        return row

    def _fields(self, example: Example, row: dict[str, Any]) -> dict[str, Any]:
        fields = dict(example.fields)
        if self._settings.strip_thinking:
            fields["solution"] = _without_thinking(fields["solution"])
        for name, column in self._variables.items():
            if name not in fields:
                value = row.get(column)
                fields[name] = value if isinstance(value, list | dict) else as_text(value, name)
        return fields


def _as_row(example: Example, source: int, number: int, line: int) -> Row:
    try:
        body = example.but(group="").model_dump_json(exclude_defaults=True)
    except ValueError:
        raise Unusable("the row holds a broken character, or bytes that are not text") from None
    if example.label is None:
        identity = stable_hash(body)
    else:
        choices = example.choices if example.kind == "statement" else None
        identity = stable_hash([example.messages[:-1], example.fields, choices])
    group = stable_hash(" ".join(example.group.split()))
    label = NO_LABEL if example.label is None else example.label
    return Row(source, number, line, identity, group, label, body)


def _with_verdict(example: Example) -> Example:
    response = example.messages[-1]["content"]
    if not (match := _VERDICT.match(response)):
        raise Unusable(
            f"the response does not start with Yes or No: {excerpt(response, 40)} "
            "(for free text, use the chat recipe)"
        )
    markup, word = match.groups()
    spell = str.upper if word.isupper() else str.lower if word.islower() else str.capitalize
    label = int(word.lower() == "yes")
    choices = [markup + spell("no"), markup + spell("yes")]
    choices[label] = markup + word
    return example.but(label=label, choices=choices)


def _without_thinking(solution: str) -> str:
    """R1's output has only the closing tag, since its prompt holds the opening one."""
    _, closed, answer = solution.rpartition("</think>")
    if "<think>" in answer or not answer.strip():
        raise Unusable("the solution is all thinking, which data.strip_thinking removes")
    return answer.lstrip() if closed else solution


def _comparable(value: Any) -> str:
    """`1` in a recipe matches both the number in JSON and the text in a CSV."""
    text = str(value) if isinstance(value, list | dict) else as_text(value, "value").strip()
    return text.lower() if text.lower() in ("true", "false") else text
