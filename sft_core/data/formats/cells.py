"""One row's cells, looked up by role and read as text, a label or a structure."""

import ast
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, time
from decimal import Decimal
from functools import lru_cache
from typing import Any

from sft_core.base.errors import Unusable, excerpt
from sft_core.data.parsers.records import parse_json, within_limits
from sft_core.data.steps import StepReading
from sft_core.data.values import ClassIndex, ShownNumber, Unshown, truth_of

_MISSING = object()


class NotALabel(Unusable):
    def __init__(self, reason: str, label: str) -> None:
        super().__init__(reason)
        self.number = float(label) if re.fullmatch(r"\s*-?\d*\.?\d+(e-?\d+)?\s*", label) else None


@dataclass(frozen=True)
class Cells:
    """What a row format reads its example from."""

    by_column: Mapping[str, Any]
    """The cells, by their columns' normalized names (`plain_name`)."""
    columns: Mapping[str, str]
    """The plain name of each role's column."""
    answer: str | None = None
    """Stands in for the response, and 0 for the label, in a row that is yet to be answered."""
    used: set[str] = field(default_factory=set)
    """Collects the columns that `get` has read. `peek` does not add to it."""
    reading: StepReading | None = None
    has_minus_one: bool = False
    """Whether any row of the file has -1 as its `first_error`."""

    def get(self, role: str) -> Any:
        self.used.add(self.columns.get(role, ""))
        return self.peek(role)

    def peek(self, role: str) -> Any:
        if self.answer and role in ("label", "response", "output"):
            return "0" if role == "label" else self.answer
        value = self.by_column.get(self.columns.get(role, ""))
        return None if isinstance(value, str) and not value.strip() else value

    def text(self, role: str, *, required: bool = True, called: str = "") -> str:
        """`called` is what a message calls the role."""
        value = self.get(role)
        if role == "solution" and isinstance(value, list):
            text = "\n".join(as_text(step, "solution's step") for step in value)
        elif role == "answer" and isinstance(value, ClassIndex):
            text = value.class_name
        else:
            text = label_text(value) if role == "label" else as_text(value, called or role)
        if required and not text.strip():
            raise Unusable(f"the {called or role} is empty")
        return text

    def items(self, role: str) -> Sequence[Any]:
        value = as_structure(self.get(role), role)
        if value is not None and not isinstance(value, list | tuple):
            raise Unusable(f"the {role} should be a list: {excerpt(value)}")
        return value or []

    def truth(self) -> int:
        if (label := truth_of(text := self.text("label"))) is None:
            shown = excerpt(getattr(self.get("label"), "class_name", self.get("label")))
            raise NotALabel(f"the label is neither true nor false: {shown}", text)
        return label


@lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """A column's normalized name: `Problem ID` and `PROBLEM-ID` both become `problem_id`."""
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, int | float | date | time) and value == value:
        return str(value)
    if value is None or isinstance(value, float):
        return ""
    if isinstance(value, Unshown):
        raise Unusable(f"the {what} cannot be read as the workbook shows it: it is {value!r}")
    raise Unusable(f"the {what} is not text: {excerpt(value)}")


def as_structure(value: Any, what: str) -> Any:
    """A list or an object, which a CSV cell holds as JSON or, from pandas, as Python."""
    if not isinstance(value, str):
        return value
    try:
        parsed = parse_json(value)
    except ValueError:
        try:
            # NumPy prints ['a' 'b'], which Python would read as one string.
            if re.fullmatch(r"""\[(\s*('[^']*'|"[^"]*")){2,}\s*\]""", value):
                raise ValueError from None
            parsed = ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise Unusable(f"the {what} cannot be read as JSON: {excerpt(value)}") from None
    if isinstance(fault := within_limits({what: parsed}), Unusable):
        raise fault
    return parsed


def label_text(value: Any) -> str:
    if isinstance(value, ShownNumber) and value in ("0", "1", "0.0", "1.0"):
        return f"{value.value:g}"  # A score of 0.6 may be shown as 1.
    return value.as_label if isinstance(value, ClassIndex) else as_text(value, "label")


class DottedColumns:
    """Columns such as `item.text`, which is the field `text` of the object in the column `item`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._paths = {name: name.split(".") for name in names if "." in name}
        self.roots = {plain_name(path[0]) for path in self._paths.values()}

    def possible_in(self, columns: Collection[str]) -> list[str]:
        present = set(map(plain_name, columns))
        return [name for name, path in self._paths.items() if plain_name(path[0]) in present]

    def added_to(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record, with a column for each path that leads somewhere in it. A column that really
        has a dot in its name stays as it is."""
        if not self._paths:
            return record
        own = set(map(plain_name, record))
        paths = {name: path for name, path in self._paths.items() if plain_name(name) not in own}
        cells = {name: _follow(record, path) for name, path in paths.items()}
        return record | {name: cell for name, cell in cells.items() if cell is not _MISSING}


def flattened(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The record with each field of a nested object as a dotted column."""
    flat: dict[str, Any] = {}
    for name, cell in record.items():
        is_nested = isinstance(cell, dict) and cell
        flat |= flattened(cell, f"{prefix}{name}.") if is_nested else {f"{prefix}{name}": cell}
    return flat


def _follow(value: Any, path: list[str]) -> Any:
    for key in path:
        try:
            value = as_structure(value, key)
        except Unusable:
            return _MISSING
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        if not isinstance(value, dict):
            return _MISSING
        alike = (cell for name, cell in value.items() if plain_name(str(name)) == plain_name(key))
        value = value[key] if key in value else next(alike, _MISSING)
    return value
