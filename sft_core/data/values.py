"""Cells that keep how their file wrote them, and the words that spell true, false and nothing.

The sandbox's child imports this module, so it must import nothing heavy.
"""

import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

_TRUTH = {
    **dict.fromkeys(("false", "0", "0.0", "no", "incorrect", "wrong"), 0),
    **dict.fromkeys(("true", "1", "1.0", "yes", "correct", "right"), 1),
}
_NOTHING = {"", "none", "null", "nil", "nan", "na", "n/a", "n.a.", "<na>", "\\n"}
# What people and spreadsheets write where a grade is still to come, or could not be given.
_NO_GRADE = re.compile(
    r"tb[acd]|to ?do|pending|skip(ped)?|maybe|\?+|not (sure|graded|checked|reviewed|available)"
    r"|un(known|sure|clear|certain|decided|graded|labell?ed|checked|rated|verified)"
    r"|#(n/a|name\?|(div/0|value|ref|num|null)!)"
)


class ExactFloat(float):
    """A JSON number that remembers its characters, so that 1.10 reaches the model as 1.10."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__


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

    @property
    def as_label(self) -> str:
        """Its name, since the order of the names says nothing: `datasets` sorts them, so `correct`
        is 0. Of two classes, the one beside `correct` is false, unless it stands for no grade."""
        name = self.class_name
        if re.fullmatch(rf"(label|class)[ _]?{int(self)}", name, re.IGNORECASE):
            return str(int(self))
        is_opposite = len(self.names) == 2 and truth_of(self.names[1 - self]) == 1
        is_unclear = truth_of(name) is not None or name.isdigit() or not is_grade(name)
        return "false" if is_opposite and not is_unclear else name

    @property
    def has_verdicts(self) -> bool:
        """Whether the column's names tell which class is right, and which is wrong."""
        labels = (ClassIndex(index, self.names).as_label for index in range(len(self.names)))
        return len({*map(truth_of, labels)} - {None}) == min(len(self.names), 2)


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


def loosely(text: str) -> str:
    """A word or a number in a cell, without what typing or pandas adds: `Good `, `3.0`."""
    text = unicodedata.normalize("NFC", text).strip().casefold()
    return text.removesuffix(".0") if re.fullmatch(r"-?\d+\.0", text) else text


def spells_nothing(text: str) -> bool:
    return text.strip().casefold() in _NOTHING


def is_grade(text: str) -> bool:
    """False for a text that holds the place of one, such as `N/A` or `TBD`."""
    return not (spells_nothing(text) or _NO_GRADE.fullmatch(loosely(text).replace("_", " ")))
