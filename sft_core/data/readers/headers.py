"""The header of a table that a person made, which may have a title and empty rows above it."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from sft_core.base.errors import BadInput, Unusable
from sft_core.data.readers.records import OpenFile, within_limits

HEADER_WITHIN_LINES = 50


class Header(NamedTuple):
    names: list[str]
    line: int
    within: str
    """The separator under which that line has these names, or the sheet that it is on."""

    def record(self, cells: Sequence[Any]) -> dict[str, Any] | Unusable:
        if [str(cell).strip() for cell in cells] == [name.strip() for name in self.names]:
            return Unusable("the row repeats the header")
        named = [index for index, name in enumerate(self.names) if name.strip()]
        width = named[-1] + 1
        if len(cells) < width or not is_empty(cells[width:]):
            return Unusable(
                f"the row does not fit the header: {len(cells)} cells for {width} columns"
            )
        return within_limits({self.names[index]: cells[index] for index in named})


def is_empty(cells: Sequence[Any]) -> bool:
    return not any(str(cell).strip() for cell in cells)


def likeliest_header(candidates: Sequence[Header], file: OpenFile) -> Header:
    """The first row that names usable columns.

    Failing that, the first that looks like a header, so that the error can list what was found.
    """
    usable = (each for each in candidates if file.is_header(each.names))
    first = (each for each in candidates[:1] if file.may_be_header(each.names))
    wide = (each for each in candidates if sum(map(bool, each.names)) > 1)
    header = next(chain(usable, first, wide, candidates), Header([], 0, ","))
    if twice := {name for name in header.names if name.strip() and header.names.count(name) > 1}:
        raise BadInput(f"{file.name}, line {header.line}: two columns are called {min(twice)!r}.")
    return header
