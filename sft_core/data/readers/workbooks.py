"""Excel workbooks. A cell is the text that it shows, as it would be in a CSV saved from Excel."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any

from sft_core.base.errors import BadInput, listing
from sft_core.data.readers.headers import HEADER_WITHIN_LINES, Header, is_empty, likeliest_header
from sft_core.data.readers.number_formats import shown_date, shown_number
from sft_core.data.readers.records import OpenFile, Record
from sft_core.data.values import ShownNumber, Unshown

# A workbook keeps all its texts in one part, which has to be held in memory.
MAX_PART_BYTES = 1 << 30
_ESCAPE = re.compile("_x(00[01][0-9A-F])_")  # How a workbook stores a control character.


def read_workbook(file: OpenFile) -> Iterator[Record]:
    book = _Workbook(file)
    header = _header(book, file)
    rows = enumerate(book.rows(header.within), start=1) if header.names else iter(())
    for line, cells in islice(rows, header.line, None):
        if not is_empty(cells):
            # A sheet has no ragged rows, and a note beside the table is not part of it.
            width = len(header.names)
            if not is_empty(cells := (cells + [""] * width)[:width]):
                yield Record(line, header.record(cells))


class _Workbook:
    def __init__(self, file: OpenFile) -> None:
        from openpyxl import load_workbook  # It takes a while to import.

        if max(part.file_size for part in zipfile.ZipFile(file.stream).infolist()) > MAX_PART_BYTES:
            raise BadInput(
                f"{file.name} unpacks to over {MAX_PART_BYTES >> 30} GB. Save it as CSV."
            )
        with warnings.catch_warnings(action="ignore"):  # Of charts and styles that it leaves out.
            self._values = load_workbook(file.stream, read_only=True, data_only=True)
            self._formulas = load_workbook(file.stream, read_only=True)
        self.sheets = [sheet.title for sheet in self._values.worksheets]
        self.visible = [name for name in self.sheets if self._values[name].sheet_state == "visible"]

    def rows(self, sheet: str) -> Iterator[list[Any]]:
        values, formulas = self._values[sheet], self._formulas[sheet]
        for each in (values, formulas):
            each.reset_dimensions()  # Many programs state a size that is too small.
        for row, written in zip(values.rows, formulas.rows, strict=True):
            yield list(map(_shown, row, written))


def _header(book: _Workbook, file: OpenFile) -> Header:
    if file.sheet and file.sheet not in book.sheets:
        sheets = listing(book.sheets)
        raise BadInput(f"data.config is {file.sheet!r}, but {file.name} has the sheets {sheets}.")
    candidates = []
    for sheet in [file.sheet] if file.sheet else book.visible:
        top = enumerate(islice(book.rows(sheet), HEADER_WITHIN_LINES), start=1)
        candidates += [Header(_names(row), line, sheet) for line, row in top if not is_empty(row)]
    if len(usable := dict.fromkeys(c.within for c in candidates if file.is_header(c.names))) > 1:
        raise BadInput(
            f"{file.name} has rows on the sheets {listing(usable)}. Name one with data.config, "
            "or each as one of data.sources."
        )
    return likeliest_header(candidates, file)


def _names(row: list[Any]) -> list[str]:
    names = list(map(str, row))
    while not names[-1].strip():
        names.pop()
    return names


def _shown(cell: Any, written: Any) -> str | Unshown:
    value = cell.value
    if value is None:
        is_uncomputed = written.data_type == "f" and cell.data_type != "str"
        return Unshown("a formula that was saved without its result") if is_uncomputed else ""
    if cell.data_type == "e":
        return Unshown(f"the error {value}")
    if isinstance(value, str):
        return (
            _ESCAPE.sub(lambda found: chr(int(found[1], 16)), value)
            .replace("\r\n", "\n")
            .replace("\r", "\n")
        )
    if isinstance(value, bool):
        return str(value).upper()
    is_number, style = isinstance(value, int | float), cell.number_format
    if (text := (shown_number if is_number else shown_date)(value, style)) is None:
        why = f"{value} in the format {style!r}; give the cell a fixed format, or make it text"
        return Unshown(why, value if is_number else None)
    return ShownNumber(text, value) if is_number else text
