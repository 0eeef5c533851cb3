"""Cells as a label expression sees them.

In a CSV every cell is text, so there `first_error == -1` would be false in all rows, and so it
would be for a cell that says `TBD`. Either would give wrong labels without a word. So a cell
compares as the value that it spells, and raises where a comparison makes no sense.
"""

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from jinja2 import StrictUndefined

from sft_core.data.values import ClassIndex, ShownNumber, Unshown, truth_of

EMPTY = "it uses a cell that is empty"

_NUMBER = re.compile(r"[-+]?(\d{1,18}(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?")
_SPELLINGS_OF_NONE = ("", "none", "null", "nan", "na", "n/a")
_WORDS = object()  # The value of a text that spells none.


class Expects(NamedTuple):
    """What the expression and the file show that a variable is meant to hold."""

    none: bool = False
    """It is tested for `none` or an empty text."""
    words: bool = False
    """It is compared with a text."""
    false: bool = False
    """Some rows have false or 0, so an empty cell is not how the file says no."""


def operand(cell: Any, expects: Expects) -> Any:
    if isinstance(cell, dict):
        return {key: operand(each, expects._replace(false=True)) for key, each in cell.items()}
    if isinstance(cell, list):
        return [operand(each, expects) for each in cell]
    if isinstance(cell, Unshown):
        return StrictUndefined(f"it uses {cell!r}") if cell.value is None else cell.value
    if isinstance(cell, ClassIndex):
        return Cell(cell.class_name, int(cell), expects)
    if isinstance(cell, ShownNumber):
        return Cell(cell, cell.value, expects)
    if isinstance(cell, bool):
        return Cell(str(cell).lower(), cell, expects)
    # NaN is how pandas saves a missing number.
    if cell is None or cell != cell or (isinstance(cell, str) and not cell.strip()):
        if expects.none:
            return Cell("", None, expects)
        return (StrictUndefined if expects.false else _Falsy)(EMPTY)
    return Cell(cell, _value_of(cell), expects) if isinstance(cell, str) else cell


def _value_of(cell: str) -> Any:
    text = cell.strip().replace("−", "-")
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    if text.lower() in _SPELLINGS_OF_NONE:
        return None
    return _WORDS if (truth := truth_of(text)) is None else bool(truth)


class _Falsy(StrictUndefined):
    """An empty cell that may be asked whether it is empty, as in `not error_note`, and no more."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


def _on_numbers(operation: Callable[..., Any], on_texts: str = "") -> Callable[..., Any]:
    def method(cell: "Cell", *others: Any) -> Any:
        operands = (cell, *others)
        if on_texts and any(isinstance(each, str) and not _is_number(each) for each in others):
            return getattr(str(cell), on_texts, lambda _: NotImplemented)(*others)
        return operation(*(each.number if isinstance(each, Cell) else each for each in operands))

    return method


def _is_number(cell: Any) -> bool:
    return isinstance(cell.value if isinstance(cell, Cell) else cell, int | float)


class Cell(str):
    """Beside a text it is its text, and beside a number or another cell it is its value."""

    value: Any
    _expects: Expects

    def __new__(cls, text: str, value: Any, expects: Expects) -> "Cell":
        cell = super().__new__(cls, text)
        cell.value, cell._expects = value, expects
        return cell

    @property
    def number(self) -> Any:
        return self.value if _is_number(self) else self._refuse("a number")

    def __eq__(self, other: object) -> bool:
        if other is None:
            return self.value is None
        if not (_is_number(self) and _is_number(other)):
            is_expected = self._expects.words or (self._expects.none and self.value is None)
            if isinstance(other, int | float) and not is_expected:
                self._refuse("a number")
            return str(self) == (str(other) if isinstance(other, str) else other)
        value = other.value if isinstance(other, Cell) else other
        if isinstance(self.value, bool) and value not in (0, 1) and not self._expects.words:
            self._refuse(f"to be compared with {value}")
        return self.value == value

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        # `datasets` sorts the names of a `ClassLabel`, so that `correct` has the value 0.
        return bool(self.value if (truth := truth_of(self)) is None else truth)

    def _refuse(self, what: str) -> NoReturn:
        raise ArithmeticError(f"{str(self)[:40]!r} is not {what}")  # Which `| int` lets through.

    __hash__ = str.__hash__
    __lt__, __le__ = _on_numbers(operator.lt, "__lt__"), _on_numbers(operator.le, "__le__")
    __gt__, __ge__ = _on_numbers(operator.gt, "__gt__"), _on_numbers(operator.ge, "__ge__")
    __add__, __radd__ = _on_numbers(operator.add, "__add__"), _on_numbers(operator.add, "__radd__")
    __mul__ = __rmul__ = _on_numbers(operator.mul)
    __sub__, __rsub__ = _on_numbers(operator.sub), _on_numbers(lambda own, other: other - own)
    __truediv__ = _on_numbers(operator.truediv)
    __rtruediv__ = _on_numbers(lambda own, other: other / own)
    __floordiv__, __mod__ = _on_numbers(operator.floordiv), _on_numbers(operator.mod)
    __pow__, __neg__ = _on_numbers(operator.pow), _on_numbers(operator.neg)
    __abs__, __round__, __float__ = _on_numbers(abs), _on_numbers(round), _on_numbers(float)
