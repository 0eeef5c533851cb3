"""`data.label`: the Jinja expression that gives a row's label."""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

from sft_core.base.errors import BadInput, Unusable, excerpt, listing
from sft_core.data.expressions import jinja
from sft_core.data.expressions.operands import EMPTY, Expects
from sft_core.data.expressions.sandbox import FOR_A_ROW, Failed, OverLimit, sandboxed
from sft_core.data.formats.cells import as_structure, plain_name, truth_of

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
            return evaluate(self._text, packed)
        except Failed as error:
            if str(error) == EMPTY:
                advice = "if that has a meaning, test it with `is none`"
                raise Unusable(f"data.label needs a cell that is empty: {advice}") from None
            raise NoLabel(f"data.label fails on this row: {str(error)[:200]}") from None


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
def _evaluate(text: str, packed: bytes) -> str:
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
