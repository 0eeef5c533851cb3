"""`data.where`: which rows to keep."""

from collections.abc import Iterable, Mapping
from typing import Any

from sft_core.base.errors import Unusable
from sft_core.data.formats.cells import as_text
from sft_core.data.values import Unshown, loosely

FILTERED = "left out by data.where"


class Filter:
    def __init__(self, where: Mapping[str, Iterable[Any]]) -> None:
        """`where` has the values that each column may have, under the column's plain name."""
        self._allowed = {name: set(map(_comparable, allowed)) for name, allowed in where.items()}

    def check(self, row: Mapping[str, Any]) -> None:
        for name, allowed in self._allowed.items():
            # A `ClassLabel` also matches by its name, and a workbook's number by its value.
            cell = row.get(name)
            spellings = (cell, getattr(cell, "class_name", cell), getattr(cell, "value", cell))
            if allowed.isdisjoint(map(_comparable, spellings)):
                raise Unusable(FILTERED)


def _comparable(value: Any) -> str:
    """A value as text, so that `1` in a recipe matches a JSON number and a CSV cell alike."""
    is_odd = isinstance(value, list | dict | Unshown)
    return loosely(str(value) if is_odd else as_text(value, "value"))
