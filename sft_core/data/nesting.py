"""Dotted columns: `item.text` is the field `text` of the object in the column `item`."""

from collections.abc import Collection, Iterable
from typing import Any

from sft_core.base.errors import Unusable
from sft_core.data.formats.cells import as_structure, plain_name

_MISSING = object()


class DottedColumns:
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
