"""Cells that keep how their file wrote them, and the words that spell true and false."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

_TRUTH = {
    **dict.fromkeys(("false", "0", "0.0", "no", "incorrect", "wrong"), 0),
    **dict.fromkeys(("true", "1", "1.0", "yes", "correct", "right"), 1),
}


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

    def __new__(cls, index: int, names: Sequence[str] = ()) -> "ClassIndex":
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


class ShownNumber(str):
    """A workbook's number, as the text that its cell shows."""

    value: float

    def __new__(cls, text: str, value: float = 0) -> "ShownNumber":
        cell = super().__new__(cls, text)
        cell.value = value
        return cell


def truth_of(text: str) -> int | None:
    return _TRUTH.get(text.strip().casefold())
