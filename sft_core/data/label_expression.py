"""`data.label`: the Jinja expression that gives a row's label."""

import pickle
import re
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from sft_core.base.errors import BadInput, Unusable, excerpt, listing
from sft_core.data.expressions import jinja
from sft_core.data.expressions.sandbox import FOR_A_ROW, Failed, OverLimit, sandboxed
from sft_core.data.formats.cells import plain_name, truth_of
from sft_core.data.values import ClassIndex, Spelled, Unshown

_WHOLE_ROW = "row"
_NUMBER = re.compile(r"[-+]?(\d{1,18}(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?")
_LONGEST_REMEMBERED = 500


class BadExpression(BadInput):
    """The expression can give no row of a file a label."""


class NoLabel(Unusable):
    """The expression fails on one row."""


class LabelExpression:
    def __init__(self, text: str, found: Sequence[str], roles: Mapping[str, str]) -> None:
        """`found` are a file's columns. A variable is one of them, or else a role."""
        self._text, self._names = text, {plain_name(name): name for name in found}
        self._must_be_filled = _variables_of(text)
        self.columns: dict[str, str] = {}
        """The plain name of each variable's column."""
        for name in self._must_be_filled:
            column = plain_name(name if plain_name(name) in self._names else roles.get(name, name))
            if column in self._names:
                self.columns[name] = column
            elif name != _WHOLE_ROW:
                raise BadExpression(
                    f"data.label uses {name!r}, but the columns are {listing(found)}."
                )

    def __call__(self, row: Mapping[str, Any]) -> str:
        variables = {name: _operand(row.get(column)) for name, column in self.columns.items()}
        for name, value in variables.items():
            if self._must_be_filled[name] and value == None:  # noqa: E711
                raise NoLabel(f"data.label compares a cell that is empty: {name}")
        if _WHOLE_ROW in self._must_be_filled and _WHOLE_ROW not in variables:
            cells = {name: cell for name, cell in row.items() if not isinstance(cell, Unshown)}
            variables[_WHOLE_ROW] = _operand({self._names.get(n, n): c for n, c in cells.items()})
        # Label columns have few distinct values, so most rows need no call to the sandbox.
        packed = pickle.dumps(variables)
        evaluate = _evaluate if len(packed) <= _LONGEST_REMEMBERED else _evaluate.__wrapped__
        try:
            return evaluate(self._text, packed)
        except Failed as error:
            raise NoLabel(f"data.label fails on this row: {str(error)[:200]}") from None


@cache
def _variables_of(text: str) -> dict[str, bool]:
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
def _evaluate(text: str, variables: bytes) -> str:
    try:
        return sandboxed(FOR_A_ROW, jinja.label, text, pickle.loads(variables))
    except OverLimit:
        raise _over_limit() from None


def _over_limit() -> BadExpression:
    return BadExpression(f"data.label may take {FOR_A_ROW} for a row, and needs more.")


def _operand(cell: Any) -> Any:
    """A cell as the expression sees it. `x == -1` must mean the same for a CSV as for JSON."""
    if isinstance(cell, dict):
        return {key: _operand(each) for key, each in cell.items()}
    if isinstance(cell, list):
        return list(map(_operand, cell))
    if isinstance(cell, ClassIndex):
        truth = truth_of(cell.class_name)  # `datasets` sorts the names, so `correct` is 0.
        return Spelled(cell.class_name, int(cell), truth if truth is None else bool(truth))
    if isinstance(cell, Unshown):
        if cell.value is None:
            raise NoLabel(f"data.label fails on this row: it has {cell!r}")
        return cell.value
    if isinstance(cell, float) and cell != cell:  # How pandas saves a missing number.
        return None
    return _spelled(cell) if type(cell) is str else cell


def _spelled(cell: str) -> str:
    if not (text := cell.strip()):
        return Spelled(cell, None)
    if _NUMBER.fullmatch(text):
        return Spelled(cell, int(text) if text.lstrip("+-").isdecimal() else float(text))
    return cell if (truth := truth_of(text)) is None else Spelled(cell, bool(truth))
