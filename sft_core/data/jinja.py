"""The calls into Jinja, for `data.prompt_template` and `data.label`.

Jinja evaluates constants as it parses, so even that needs the sandbox's limits. The sandbox's child
imports this module, so it must import nothing heavy.
"""

import operator
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, NoReturn

from jinja2 import StrictUndefined, Template, UndefinedError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sft_core.data.values import (
    ClassIndex,
    ShownNumber,
    Unshown,
    is_grade,
    loosely,
    spells_nothing,
    truth_of,
)
from sft_core.host.sandbox import OverLimit

_NUMBER = re.compile(r"[-+]?(\d{1,18}(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?")
_WORDS = object()  # The value of a text that spells none.

MAX_CHARACTERS = 8_000_000

PROMPTS = ImmutableSandboxedEnvironment(undefined=StrictUndefined)


def template_variables(template: str) -> list[str]:
    return sorted(meta.find_undeclared_variables(PROMPTS.parse(template)))


def render(template: str, fields: dict[str, Any]) -> str:
    pieces, length = [], 0
    for piece in _template(template).generate(fields):
        if (length := length + len(piece)) > MAX_CHARACTERS:
            raise OverLimit
        pieces.append(piece)
    return "".join(pieces)


def with_flat_globals(template: Template) -> Template:
    """Jinja copies a template's chain of globals twice for each rendering, which for a short
    template takes longer than the rendering does."""
    template.globals = dict(template.globals)
    return template


@cache
def _template(source: str) -> Template:
    return with_flat_globals(PROMPTS.from_string(source))


class Expects(NamedTuple):
    """What a label expression and the file show that a variable is meant to hold."""

    none: bool = False
    """It is tested for `none` or an empty text."""
    words: tuple[str, ...] = ()
    """The texts that it is compared with."""
    truth: bool = False
    """It is asked whether it is true, as in `not has_error`."""
    false: bool = True
    """Some rows have false or 0, so an empty cell is not how the file says no."""
    true: bool = False
    """Some have true or 1. If some have false too, other words are not how the file says yes."""
    blank: bool = False
    """Some are blank. If that is how the file says no, `N/A` says something else."""


def expression_variables(expression: str) -> dict[str, Expects]:
    _expression(expression)
    tree = _Labels().parse("{{ " + expression + " }}")
    beside: dict[str, list[Any]] = {node.name: [] for node in tree.find_all(nodes.Name)}
    for node in tree.find_all((nodes.Compare, nodes.Test)):
        keys = {id(each.arg) for each in node.find_all(nodes.Getitem)}
        constants = [each.value for each in node.find_all(nodes.Const) if id(each) not in keys]
        for variable in node.find_all(nodes.Name):
            beside[variable.name] += [None] if getattr(node, "name", "") == "none" else constants
    asked = {
        each.name
        for node in tree.find_all((nodes.Not, nodes.And, nodes.Or, nodes.CondExpr))
        for each in node.iter_child_nodes()
        if isinstance(each, nodes.Name)
    }
    return {
        name: Expects(
            none=None in constants or "" in constants,
            words=tuple(each for each in constants if each and isinstance(each, str)),
            truth=name in asked,
        )
        for name, constants in beside.items()
    }


def label(expression: str, cells: dict[str, Any], expects: dict[str, Expects]) -> str | None:
    """The expression's value as a label column would spell it. None if it needs an empty cell."""
    operands = {name: _operand(cells[name], expects[name]) for name in cells}
    try:
        value = _expression(expression)(operands)
        return "" if value is None else str(value)[:1000]
    except _EmptyCell:
        return None


@cache
def _expression(text: str) -> Callable[[dict[str, Any]], Any]:
    return _Labels().compile_expression(text, undefined_to_none=False)


class _Labels(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined)
        for name in ("none", "true", "false", "boolean", "integer", "float", "number", "sameas"):
            self.tests[name] = _on_the_value(self.tests[name])

    def getattr(self, owner: Any, name: str) -> Any:
        """A row's own key comes first, even if it is called `items` or `values`."""
        is_key = isinstance(owner, dict) and name in owner
        return owner[name] if is_key else super().getattr(owner, name)


def _on_the_value(test: Any) -> Callable[..., bool]:
    def on_the_value(cell: Any, *arguments: Any) -> bool:
        if isinstance(cell, StrictUndefined):
            str(cell)  # Raises, since a misspelt key would otherwise pass as "not none".
        return test(cell.value if isinstance(cell, _Cell) else cell, *arguments)

    return on_the_value


def _operand(cell: Any, expects: Expects) -> Any:
    if isinstance(cell, dict):
        return {key: _operand(each, expects._replace(false=True)) for key, each in cell.items()}
    if isinstance(cell, list):
        return [_operand(each, expects) for each in cell]
    if isinstance(cell, Unshown):
        return StrictUndefined(f"it uses {cell!r}") if cell.value is None else cell.value
    if isinstance(cell, ShownNumber):
        return _Cell(cell, cell.value, expects)
    if isinstance(cell, bool):
        return _Cell(str(cell).lower(), cell, expects)
    # NaN is how pandas saves a missing number.
    text = "" if cell is None or cell != cell else getattr(cell, "class_name", cell)
    if not isinstance(text, str):
        is_number = isinstance(cell, int | float)
        return _Cell(str(cell), cell, expects) if is_number and expects.words else cell
    if not (is_grade(text) or loosely(text) in map(loosely, expects.words)):
        return _without_grade(text, expects)
    if isinstance(cell, ClassIndex):
        return _Class(text, cell, expects)
    return _Cell(text, _value_of(text), expects)


def _without_grade(text: str, expects: Expects) -> Any:
    if not spells_nothing(text):
        return StrictUndefined(f"it uses {text!r}, which is no grade")
    if expects.none:
        return _Cell("", None, expects)
    may_say_no = not (expects.false or (text.strip() and (expects.blank or expects.true)))
    return (_Falsy if may_say_no else StrictUndefined)(exc=_EmptyCell)


def _value_of(cell: str) -> Any:
    text = cell.strip().replace("−", "-")
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    if spells_nothing(text):
        return None
    return _WORDS if (truth := truth_of(text)) is None else bool(truth)


class _EmptyCell(UndefinedError):
    """An expression uses the value of a cell that has none."""


class _Falsy(StrictUndefined):
    """An empty cell that may be asked whether it is empty, as in `not error_note`, and no more."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


def _on_numbers(operation: Callable[..., Any], on_texts: str = "") -> Callable[..., Any]:
    def method(cell: "_Cell", *others: Any) -> Any:
        operands = (cell, *others)
        if on_texts and any(isinstance(each, str) and not _is_number(each) for each in others):
            return getattr(str(cell), on_texts, lambda _: NotImplemented)(*others)
        return operation(*(each.number if isinstance(each, _Cell) else each for each in operands))

    return method


def _is_number(cell: Any) -> bool:
    return isinstance(cell.value if isinstance(cell, _Cell) else cell, int | float)


class _Cell(str):
    """A cell as a label expression sees it: its text beside a text, and otherwise its value.

    In a CSV every cell is text, so `first_error == -1` would be false in all rows, as it would for
    a cell that says `TBD`. Either would give wrong labels without a word. So a cell compares as the
    value that it spells, and raises where a comparison makes no sense.
    """

    value: Any
    _expects: Expects

    def __new__(cls, text: str, value: Any, expects: Expects) -> "_Cell":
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
            return self._spells(other) if isinstance(other, str) else str(self) == other
        value = other.value if isinstance(other, _Cell) else other
        if isinstance(self.value, bool) and value not in (0, 1) and not self._expects.words:
            self._refuse(f"to be compared with {value}")
        return self.value == value

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        if self.value is _WORDS and self._expects.false and self._expects.true:
            self._refuse("true or false")
        return bool(self.value)

    def _spells(self, other: str) -> bool:
        """`Good ` is the expression's `'good'`, unless the expression tells the two apart."""
        if isinstance(other, _Cell):
            return self.strip() == other.strip()
        is_named = str(self) in self._expects.words
        return str(self) == other if is_named else loosely(self) == loosely(other)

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


class _Class(_Cell):
    """A `ClassLabel` is its name and its index, but only the name tells whether it is true."""

    def __bool__(self) -> bool:
        truth = truth_of(self.value.as_label) if self.value.has_verdicts else None
        return self._refuse("true or false") if truth is None else bool(truth)
