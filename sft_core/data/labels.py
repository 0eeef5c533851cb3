"""A row's label: the expression `data.label`, and checks for mistakes that no single row can show.

In a column of scores, or of the positions of first errors, 0 and 1 look like verdicts (wrong and
right) but are not. So the first suspicious row triggers a pass over the whole column.
"""

import pickle
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

from sft_core.base.errors import BadInput, Unusable, excerpt, listing
from sft_core.data import jinja
from sft_core.data.example import Example
from sft_core.data.formats.cells import NotALabel, as_structure, label_text, plain_name
from sft_core.data.jinja import Expects
from sft_core.data.values import ClassIndex, truth_of
from sft_core.host.sandbox import FOR_A_ROW, Failed, OverLimit, sandboxed

# The share of rows whose label may be a stray number: the same one in all, or several.
_TOLERATED_IF_SAME, _TOLERATED_IF_VARIED = 0.05, 0.01
_SHOWN = 6

_WHOLE_ROW = "row"
_LONGEST_REMEMBERED = 500
_BLANK = -1


class BadExpression(BadInput):
    """The expression can give no row of a file a label."""


class UnknownColumn(BadExpression):
    """The expression uses a column that none of the given ones is."""


class NoLabel(Unusable):
    """The expression fails on one row."""


class LabelExpression:
    """`data.label`, the Jinja expression that gives each row of one file its label."""

    def __init__(self, text: str, found: Sequence[str], roles: Mapping[str, str]) -> None:
        """`found` are a file's columns. A variable is one of them, or else a role."""
        self._text, self._names = text, {plain_name(name): name for name in found}
        self._expects = dict(_variables_of(text))
        self.columns: dict[str, str] = {}
        """The plain name of each variable's column."""
        for name in self._expects:
            column = plain_name(name if plain_name(name) in self._names else roles.get(name, name))
            if column in self._names:
                self.columns[name] = column
            elif name != _WHOLE_ROW:
                raise UnknownColumn(
                    f"data.label uses {name!r}, but the columns are {listing(found)}."
                )

    def learn_from(self, records: Iterable[Mapping[str, Any]]) -> None:
        """Note how a file says yes and no, in the columns that are asked whether they are true.
        If there are none, `records` is not read."""
        asked = {name: it for name, it in self.columns.items() if self._expects[name].truth}
        says: dict[str, set[int | None]] = {column: set() for column in asked.values()}
        for record in records if asked else ():
            row = {plain_name(name): cell for name, cell in record.items()}
            for column, found in says.items():
                text = "" if (cell := row.get(column)) is None else str(cell).strip()
                found.add(truth_of(text) if text else _BLANK)
        for name, column in asked.items():
            false, true, blank = (each in says[column] for each in (0, 1, _BLANK))
            self._expects[name] = self._expects[name]._replace(false=false, true=true, blank=blank)

    def __call__(self, row: Mapping[str, Any]) -> str:
        cells = {name: _parsed(row.get(column)) for name, column in self.columns.items()}
        if _WHOLE_ROW in self._expects and _WHOLE_ROW not in cells:
            cells[_WHOLE_ROW] = {self._names.get(n, n): _parsed(cell) for n, cell in row.items()}
        # Label columns have few distinct values, so most rows need no call to the sandbox.
        packed = pickle.dumps((cells, self._expects))
        evaluate = _evaluate if len(packed) <= _LONGEST_REMEMBERED else _evaluate.__wrapped__
        try:
            label = evaluate(self._text, packed)
        except Failed as error:
            raise NoLabel(f"data.label fails on this row: {str(error)[:200]}") from None
        if label is None:
            advice = "if that has a meaning, test it with `is none`"
            raise Unusable(f"data.label needs a cell that is empty: {advice}")
        return label


@cache
def _variables_of(text: str) -> dict[str, Expects]:
    try:
        return sandboxed(FOR_A_ROW, jinja.expression_variables, text)
    except OverLimit:
        raise _over_limit() from None
    except Failed as error:
        hint = " Write it without braces." if "{{" in text else ""
        raise BadExpression(
            f"data.label is no expression: {excerpt(text)}: {error}.{hint}"
        ) from None


@lru_cache(maxsize=4096)
def _evaluate(text: str, packed: bytes) -> str | None:
    try:
        return sandboxed(FOR_A_ROW, jinja.label, text, *pickle.loads(packed))
    except OverLimit:
        raise _over_limit() from None


def _over_limit() -> BadExpression:
    return BadExpression(f"data.label may take {FOR_A_ROW} for a row, and needs more.")


def _parsed(cell: Any) -> Any:
    """A list or an object, which a CSV cell holds as text."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(Unusable):
            return as_structure(cell, "cell")
    return cell


def check_verdicts(file: str, column: str, records: Iterable[dict], read: Callable) -> None:
    """Refuse a column in which `read` finds too many stray numbers for them to be typos."""
    rows, strays = 0, Counter[float]()
    for record in records:
        try:
            read(record)
        except NotALabel as stray:
            if stray.number is not None:
                strays[stray.number] += 1
        except Unusable:
            continue
        rows += 1
    tolerated = rows * (_TOLERATED_IF_SAME if len(strays) == 1 else _TOLERATED_IF_VARIED)
    # A lone -1 is enough: it is how a column of positions marks a solution with no error.
    if rows > 1 and strays.total() > tolerated and (strays.total() > 1 or -1 in strays):
        values = ", ".join(f"{number:g}" for number, _ in strays.most_common(_SHOWN))
        raise BadInput(
            f"{file}: the label column {column!r} holds positions or scores, not verdicts. In "
            f"{strays.total():,} of {rows:,} rows it is a number such as {values}, so its 0 and 1 "
            "cannot be read as labels either. Say which rows are right with an expression, such as "
            f"--set {shlex.quote(f'data.label={column} == -1')}, or name a column of true and "
            "false with data.columns.label. If 0 and 1 do mean wrong and right, keep just those "
            f"rows: --set {shlex.quote(f'data.where.{column}=[0,1]')}"
        )


def check_class_names(file: str, column: str, cell: ClassIndex, has_choices: bool) -> None:
    """Refuse a `ClassLabel` that does not say which class is right. Its integers do not."""
    if cell.has_verdicts:
        return
    variable = column if column.isidentifier() else f"row[{column!r}]"
    options = [_set("data.label", f"{variable} == {name!r}") for name in cell.names[:_SHOWN]]
    advice = f"Say which class is right, with one of: {', or '.join(options)}"
    if has_choices:
        by_order = _set("data.label", f"{variable} + 0")
        advice = f"If they are in the order of the choices, say so: {by_order}"
    raise BadInput(
        f"{file}: the label column {column!r} has the classes {listing(cell.names)}, and sft "
        f"cannot tell what they mean. {advice}"
    )


def marks_as_bad(label: Any, example: Example) -> bool:
    """Whether the label may mark the answer as one not to imitate, as in a KTO preference dataset.
    If the answer agrees with the label, as in `No, it is not`, the label is just its class."""
    first_word = "".join(example.messages[-1]["content"].split()[:1]).strip("*_\"'.,:;!")
    if _is_unexplained(label):
        return first_word.casefold() != label.class_name.casefold()
    if isinstance(label, list | dict | bytes) or truth_of(label_text(label)) != 0:
        return False
    return truth_of(first_word) != 0


def check_not_kto(file: str, column: str, labels: Iterable[Any]) -> None:
    """Refuse a column of only true and false, since answers marked false would be trained too."""
    spellings: dict[int, set[str]] = {0: set(), 1: set()}
    for label in labels:
        if _is_unexplained(label):
            raise BadInput(
                f"{file}: the column {column!r} has the classes {listing(label.names)}, and may "
                "mark some answers as bad, as in a KTO dataset. Name the classes to train on, one "
                f"or both: {_set(f'data.where.{column}', '[CLASS]')}"
            )
        text = "?" if isinstance(label, list | dict | bytes) else label_text(label).strip()
        if (truth := truth_of(text)) is not None:
            spellings[truth].add(text)
        elif text:
            return

    def filter_option(values: set[str]) -> str:
        listed = ",".join(sorted(values))
        return _set(f"data.where.{column}", listed if len(values) == 1 else f"[{listed}]")

    good = spellings[1] or {"true"}
    raise BadInput(
        f"{file}: the column {column!r} marks some answers as bad, as in a KTO dataset, and they "
        f"would be trained too. To train on the good ones: {filter_option(good)}\n"
        f"If the column means something else, keep every row: {filter_option(good | spellings[0])}"
    )


def _is_unexplained(label: Any) -> bool:
    return isinstance(label, ClassIndex) and len(label.names) == 2 and not label.has_verdicts


def _set(key: str, value: str) -> str:
    """The option, in double quotes where single ones would need escaping."""
    text = f"{key}={value}"
    is_readable = "'" in text and set(text).isdisjoint('"$`\\!')
    return "--set " + (f'"{text}"' if is_readable else shlex.quote(text))
