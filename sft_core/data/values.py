"""Cells that are more than their plain value, since they keep how their file wrote them."""

import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


class ExactFloat(float):
    """A JSON number that remembers its characters, so that 1.10 reaches the model as 1.10."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


JSON = json.JSONDecoder(parse_float=ExactFloat)


class ClassIndex(int):
    """A cell of a `ClassLabel` column: a position in the column's list of names."""

    names: Sequence[str]

    def __new__(cls, index: int, names: Sequence[str]) -> "ClassIndex":
        cell = super().__new__(cls, index)
        cell.names = names
        return cell

    @property
    def class_name(self) -> str:
        return self.names[self]


@dataclass(frozen=True, repr=False)
class Unshown:
    """A workbook's cell whose text cannot be known. A row that needs that text is set aside."""

    why: str
    value: float | None = None

    def __repr__(self) -> str:
        return self.why


def _on_numbers(operation: Callable[[Any, Any], Any], name: str) -> Callable[[Any, Any], Any]:
    def method(cell: "Spelled", other: Any) -> Any:
        if type(other) is str:
            return getattr(str(cell), f"__{name}__", lambda _: NotImplemented)(other)
        return operation(cell.value, other.value if isinstance(other, Spelled) else other)

    return method


class Spelled(str):
    """Text that spells a number, a truth or nothing. Beside a text it is that text, and in any
    other comparison or sum it is its value."""

    value: float | None
    _truth: bool

    def __new__(cls, text: str, value: float | None = None, truth: bool | None = None) -> "Spelled":
        cell = super().__new__(cls, text)
        cell.value, cell._truth = value, bool(value) if truth is None else truth
        return cell

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) if isinstance(other, str) else self.value == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        return self._truth

    def __float__(self) -> float:
        return float(self.value)  # type: ignore[arg-type]

    __hash__ = str.__hash__
    __lt__, __le__ = _on_numbers(operator.lt, "lt"), _on_numbers(operator.le, "le")
    __gt__, __ge__ = _on_numbers(operator.gt, "gt"), _on_numbers(operator.ge, "ge")
    __add__, __radd__ = _on_numbers(operator.add, "add"), _on_numbers(operator.add, "radd")
    __mul__, __rmul__ = _on_numbers(operator.mul, "mul"), _on_numbers(operator.mul, "rmul")
    __sub__, __mod__ = _on_numbers(operator.sub, "sub"), _on_numbers(operator.mod, "mod")
    __truediv__ = _on_numbers(operator.truediv, "truediv")
    __rsub__ = _on_numbers(lambda own, other: other - own, "rsub")
    __rtruediv__ = _on_numbers(lambda own, other: other / own, "rtruediv")
