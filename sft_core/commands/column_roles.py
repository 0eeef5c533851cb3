"""For `sft init`: where a file's rows are, and what its columns are for, as far as they show."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

import jmespath

from sft_core.base.errors import BadInput
from sft_core.config.recipe import FILL_IN
from sft_core.config.settings import DataSettings
from sft_core.data import formats
from sft_core.data.file_rows import SAMPLE_ROWS, FileRows
from sft_core.data.folders import SPLIT_WORDS
from sft_core.data.formats.cells import flattened, label_text, plain_name
from sft_core.data.parsers import format_of
from sft_core.data.pinning import fetch, pin_sources
from sft_core.data.row_reader import VERDICT
from sft_core.data.source import Source
from sft_core.data.steps import StepReading
from sft_core.data.tables import Row
from sft_core.data.values import truth_of

_ROWS = 10_000
_DEEPEST = 4

Kind = Literal["graded", "verdict", "statement", "plain", "stepwise"]

# In order of preference.
_ASKING = ("question", "problem", "prompt", "query", "instruction", "ask", "input")
_ANSWERING = ("solution", "steps", "response", "completion", "reply", "output", "answer")
_STATING = ("statement", "claim", "sentence", "text")
_JUDGING = re.compile(
    r"label|verdict|correct|grade\b|score|error|mistake|wrong|right|valid|rating|reward|judg|kto"
)
_LONGEST_LABEL = 30


class FirstRows(NamedTuple):
    settings: DataSettings
    """Where the rows are. It has `records` if that is needed to find them."""
    rows: list[dict[str, Any]]


class Reading(NamedTuple):
    """How a recipe should read a source."""

    sample: FirstRows
    kind: Kind
    columns: dict[str, str]
    """The roles that the recipe has to name. A column that cannot be known is `FILL_IN`."""
    possible_labels: dict[str, Counter[str]] | None = None
    """If the user has to say which rows are right: each column that may tell, with its values."""
    unused: tuple[str, ...] = ()
    first_errors: Counter[str] | None = None
    """If the rows give their first wrong step by its number: those numbers."""

    @property
    def has_critiques(self) -> bool:
        cells = (
            it for row in self.sample.rows for n, it in row.items() if plain_name(n) == "critique"
        )
        return self.kind in ("graded", "stepwise") and any(
            isinstance(it, str) and it for it in cells
        )


def sample_of(settings: DataSettings) -> FirstRows:
    """The first rows of a source, even if they are nested in a JSON file."""
    rows = _rows(settings)
    if not rows:
        raise BadInput(f"There are no readable rows in {settings.path[0]}.")
    may_wrap_rows = not formats.fitting(rows[0], {}) and (len(rows) == 1 or not _has_texts(rows))
    if may_wrap_rows and format_of(settings.path[0]) == "json":
        found = []
        for row in _rows(settings.but(records="{document: @}"))[:1]:
            start = "[]" if isinstance(row["document"], list) else ""
            found = [each for each in _nested(row["document"], start) if _has_texts(each[1])]
        if found:
            expression, rows = max(
                found, key=lambda each: ("train" in each[0].lower(), len(each[1]))
            )
            settings = settings.but(records=expression)
    return FirstRows(settings, rows[:_ROWS])


def step_reading_of(sample: FirstRows) -> Reading | None:
    """If most of the rows can be read as steps with labels."""
    own = dict.fromkeys(name for row in sample.rows for name in row)
    fits = formats.fitting(own, {}, step_source(sample.settings).steps)
    if len(fits) != 1 or not any(_has_steps(sample.settings.but(first_step=n)) for n in (0, 1)):
        return None
    column = fits[0][1].get("first_error")
    cells = [
        cell for row in sample.rows for name, cell in row.items() if plain_name(name) == column
    ]
    return Reading(
        sample, "stepwise", {}, first_errors=_values(cells, len(sample.rows)) if column else None
    )


def step_source(settings: DataSettings) -> Source:
    first, separator = settings.first_step or 0, settings.step_separator
    reading = StepReading(separator=separator, first_step=first, labels="each")
    return Source.of(settings, pin_sources(settings)).but(steps=reading)


def _has_steps(settings: DataSettings) -> bool:
    source = step_source(settings)
    with TemporaryDirectory() as scratch, suppress(BadInput):
        for pinned in fetch(source.pins, Path(scratch)):
            rows = list(islice(FileRows(source, pinned, 0), SAMPLE_ROWS))
            return 2 * sum(isinstance(row, Row) for row in rows) > len(rows)
    return False


def reading_of(sample: FirstRows, plain: bool) -> Reading:
    cells: dict[str, list[Any]] = {}
    for row in map(flattened, sample.rows):
        for name, cell in row.items():
            cells.setdefault(name, []).append(cell)
    own = dict.fromkeys(name for row in sample.rows for name in row)
    fits = formats.fitting(own, {})
    needs = fits[0][0].needs if len(fits) == 1 else ()
    if needs not in ((), ("prompt", "response")) and "label" not in needs:
        unread = [name for name in cells if plain_name(name) not in fits[0][1].values()]
        values = {name: _values(cells[name], len(sample.rows)) for name in unread}
        telling = {n: each for n, each in values.items() if _JUDGING.search(plain_name(n))}
        return Reading(sample, "plain", {}, None if plain else telling or None)

    asking, answering = _column(cells, _ASKING), _column(cells, _ANSWERING)
    stating = None if asking and answering else _column(cells, _STATING)
    others = [name for name in cells if name not in (asking, answering, stating)]
    values = {name: _values(cells[name], len(sample.rows)) for name in others}
    possible = {name: each for name, each in values.items() if not plain and _may_judge(name, each)}
    if not possible:
        is_verdict = answering and all(VERDICT.match(str(each)) for each in cells[answering])
        columns = {"prompt": asking or FILL_IN, "response": answering or FILL_IN}
        kind: Kind = "verdict" if is_verdict and not plain else "plain"
        is_known = needs == ("prompt", "response")
        return Reading(
            sample, kind, {} if is_known else columns, unused=() if is_known else tuple(others)
        )

    kind = "statement" if stating and not answering else "graded"
    if (
        answering
        and plain_name(answering).endswith("answer")
        and _has_longer(cells, answering, others)
    ):
        answering = None  # It may well be the right answer, and the other column the model's.
    columns = {"question": asking or FILL_IN, "solution": answering or FILL_IN}
    columns = {"statement": stating} if kind == "statement" and stating else columns
    # Only a column that is called `label`, and holds nothing but verdicts or choices, is no guess.
    labels = next((each for name, each in possible.items() if plain_name(name) == "label"), None)
    has_choices = kind == "statement" and "choices" in map(plain_name, own)
    is_known = labels is not None and (has_choices or _are_verdicts(labels))
    columns = {} if "label" in needs else columns
    return Reading(sample, kind, columns, None if is_known else possible)


def _rows(settings: DataSettings) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    source = Source.of(settings, pin_sources(settings))
    with TemporaryDirectory() as scratch:
        for index, pinned in enumerate(fetch(source.pins, Path(scratch))):
            records = FileRows(source, pinned, index).records()
            rows += [cells for _, cells in islice(records, _ROWS) if isinstance(cells, dict)]
            if len(rows) >= _ROWS:
                break
    return rows


def _nested(
    document: Any, path: str, depth: int = _DEEPEST
) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Each JMESPath expression below `path` that gives a list of objects, with those objects."""
    found = jmespath.search(path, document) if path else document
    objects = [
        each for each in (found if isinstance(found, list) else [found]) if isinstance(each, dict)
    ]
    if not objects:
        return
    if isinstance(found, list):
        yield path, objects
    first, start = objects[0], f"{path}." if path else ""
    inner = {key: value for key, value in first.items() if isinstance(value, dict | list)}
    steps = [_step(key, value) for key, value in islice(inner.items(), 20)]
    if len(inner) == len(first) > 1 and set(map(str.lower, first)).isdisjoint(SPLIT_WORDS):  # Ids.
        steps.insert(0, "*[]")
    for step in steps if depth else ():
        yield from _nested(document, start + step, depth - 1)


def _step(key: str, value: Any) -> str:
    name = key if key.isascii() and key.isidentifier() else json.dumps(key)
    return name + "[]" * isinstance(value, list)


def _has_texts(rows: list[dict[str, Any]]) -> bool:
    """Whether these could be rows: they have a format, or two columns of which one is text."""
    cells = flattened(rows[0]).values()
    is_turn = "role" in rows[0] or "from" in rows[0]
    has_text = len(cells) > 1 and any(isinstance(cell, str) for cell in cells)
    return bool(formats.fitting(rows[0], {})) or (has_text and not is_turn)


def _column(cells: dict[str, list[Any]], names: tuple[str, ...]) -> str | None:
    """The column that has the first of these names, or whose object has it: `question.text`."""
    for wanted in names:
        for place in (-1, 0):
            found = [name for name in cells if plain_name(name.split(".")[place]) == wanted]
            if len(found) == 1:
                return found[0]
    return None


def _has_longer(cells: dict[str, list[Any]], column: str, others: list[str]) -> bool:
    size = {name: sum(len(str(cell)) for cell in cells[name]) for name in (column, *others)}
    return any(
        isinstance(cells[name][0], str | list) and size[name] > size[column] for name in others
    )


def _values(cells: list[Any], rows: int) -> Counter[str]:
    texts = (
        label_text(cell) if isinstance(cell, int | float | None) else str(cell) for cell in cells
    )
    return +(Counter(text.strip() for text in texts) + Counter({"": rows - len(cells)}))


def _are_verdicts(values: Counter[str]) -> bool:
    return all(truth_of(value) is not None for value in values if value) and any(values)


def _may_judge(name: str, values: Counter[str]) -> bool:
    if "label" in plain_name(name):
        return True
    if max(map(len, values)) > _LONGEST_LABEL:
        return False
    has_few_values = 2 <= len(values) <= 3 and values.total() >= 10
    is_suspect = _JUDGING.search(plain_name(name)) or "-1" in values
    return bool(is_suspect or has_few_values or (_are_verdicts(values) and values.total() > 2))
