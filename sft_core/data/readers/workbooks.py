"""Excel workbooks. A cell is the text that it shows, as it would be in a CSV saved from Excel."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple
from xml.parsers import expat

from sft_core.base.errors import BadInput, Unusable, listing
from sft_core.data.readers.cell_text import in_fonts, shown_date, shown_number, shown_text
from sft_core.data.readers.records import (
    HEADER_WITHIN_LINES,
    Header,
    OpenFile,
    Record,
    is_empty,
    likeliest_header,
)
from sft_core.data.values import ShownNumber, Unshown

# A workbook keeps all its texts in one part, which has to be held in memory.
MAX_PART_BYTES = 1 << 30
_ESCAPE = re.compile("_x(00[01][0-9A-F])_")  # How a workbook stores a control character.
_UNCOMPUTED = Unshown("a formula that was saved without its result")


class _Merged(NamedTuple):
    """A range of merged cells. Rows and columns count from 1, and the last ones are in it."""

    top: int
    left: int
    bottom: int
    right: int


class _SheetRow(NamedTuple):
    line: int
    cells: list[Any]
    """Each cell of a merged range has the range's value."""
    unspread: list[Any]
    """The same, but a merged value is only in the first of its columns."""


def read_workbook(file: OpenFile) -> Iterator[Record]:
    book = _Workbook(file)
    header = _header(book, file)
    width = len(header.names)
    named = [index for index, name in enumerate(header.names) if name.strip()]
    for line, *both in book.rows(header.within) if header.names else ():
        # A sheet has no ragged rows, and a note beside the table is not part of it.
        cells, unspread = ((each + [""] * width)[:width] for each in both)
        if line <= header.line or is_empty(cells):
            continue
        is_spread = sum(not is_empty([cells[index]]) for index in named) > 1
        if is_spread and sum(not is_empty([cell]) for cell in unspread) == 1:
            yield Record(line, Unusable("the row is one merged cell, as a heading is"))
        else:
            yield Record(line, header.record(cells))


class _Workbook:
    def __init__(self, file: OpenFile) -> None:
        from openpyxl import load_workbook  # It takes a while to import.

        parts = zipfile.ZipFile(file.stream)
        if max(part.file_size for part in parts.infolist()) > MAX_PART_BYTES:
            raise BadInput(
                f"{file.name} unpacks to over {MAX_PART_BYTES >> 30} GB. Save it as CSV."
            )
        with warnings.catch_warnings(action="ignore"):  # Of charts and styles that it leaves out.
            self._book = load_workbook(file.stream, read_only=True, rich_text=True)
        self.sheets = [sheet.title for sheet in self._book.worksheets]
        self.visible = [name for name in self.sheets if self._book[name].sheet_state == "visible"]
        # A program that cannot compute formulas, such as XlsxWriter, saves 0 for each result.
        books = (parts.read(name) for name in parts.namelist() if name.endswith("workbook.xml"))
        self._is_uncomputed = any(b'fullCalcOnLoad="1"' in each for each in books)
        self._merged = cache(self._merged_in)

    def rows(self, sheet: str) -> Iterator[_SheetRow]:
        """The rows that have a cell of their own, and not only a part of those above."""
        ahead = sorted(self._merged(sheet), reverse=True)
        values: dict[_Merged, Any] = {}
        for line, own in self._cells(sheet):
            values = {each: value for each, value in values.items() if each.bottom >= line}
            while ahead and ahead[-1].top <= line:
                if (merged := ahead.pop()).top == line:
                    values[merged] = own.get(merged.left, "")
            cells, unspread = dict(own), dict(own)
            for merged, value in values.items():
                columns = range(merged.left, merged.right + 1)
                cells |= dict.fromkeys(columns, value)
                unspread |= dict.fromkeys(columns, "") | {merged.left: value}
                own |= dict.fromkeys(columns if merged.top < line else (), "")
            if not is_empty(list(own.values())):
                columns = range(1, max(cells) + 1)
                both = ([each.get(column, "") for column in columns] for each in (cells, unspread))
                yield _SheetRow(line, *both)

    def _cells(self, name: str) -> Iterator[tuple[int, dict[int, Any]]]:
        """What each cell shows, by its column. openpyxl's own way to stream a sheet has no place
        for merged cells, and drops the fonts of a text that is stored in its cell."""
        from openpyxl.cell.read_only import ReadOnlyCell
        from openpyxl.worksheet._reader import WorkSheetParser

        book, sheet = self._book, self._book[name]
        dates = (book.epoch, book._date_formats, book._timedelta_formats)
        with sheet._get_source() as one, sheet._get_source() as other:
            values = WorkSheetParser(one, sheet._shared_strings, True, *dates, rich_text=True)
            formulas = WorkSheetParser(other, sheet._shared_strings, False, *dates)
            for (line, row), (_, written) in zip(values.parse(), formulas.parse(), strict=True):
                shown = (
                    _UNCOMPUTED
                    if formula["data_type"] == "f" and self._lacks_result(cell)
                    else _shown(ReadOnlyCell(sheet, **cell))
                    for cell, formula in zip(row, written, strict=True)
                )
                yield line, dict(zip((cell["column"] for cell in row), shown, strict=True))

    def _lacks_result(self, cell: dict[str, Any]) -> bool:
        if cell["value"] is None:
            return cell["data_type"] != "str"
        return self._is_uncomputed and cell["data_type"] == "n" and cell["value"] == 0

    def _merged_in(self, sheet: str) -> list[_Merged]:
        """A sheet lists them after its last row, so they take a pass of their own."""
        from openpyxl.utils import range_boundaries

        def note(tag: str, attributes: dict[str, str]) -> None:
            if tag.endswith("mergeCell"):
                left, top, right, bottom = range_boundaries(attributes["ref"])
                found.append(_Merged(top or 1, left or 1, bottom or 1 << 20, right or 1 << 14))

        found: list[_Merged] = []
        parser = expat.ParserCreate()
        parser.StartElementHandler = note
        with self._book[sheet]._get_source() as source:
            parser.ParseFile(source)
        return found


def _header(book: _Workbook, file: OpenFile) -> Header:
    if file.sheet and file.sheet not in book.sheets:
        sheets = listing(book.sheets)
        raise BadInput(f"data.config is {file.sheet!r}, but {file.name} has the sheets {sheets}.")
    candidates = []
    for sheet in [file.sheet] if file.sheet else book.visible:
        top = takewhile(lambda row: row.line <= HEADER_WITHIN_LINES, book.rows(sheet))
        candidates += [Header(_names(row.unspread), row.line, sheet) for row in top]
    if len(usable := dict.fromkeys(c.within for c in candidates if file.is_header(c.names))) > 1:
        raise BadInput(
            f"{file.name} has rows on the sheets {listing(usable)}. Name one with data.config, "
            "or each as one of data.sources."
        )
    return likeliest_header(candidates, file)


def _names(row: list[Any]) -> list[str]:
    names = list(map(str, row))
    while names and not names[-1].strip():
        names.pop()
    return names


def _shown(cell: Any) -> str | Unshown:
    if (value := cell.value) is None:
        return ""
    if cell.data_type == "e":
        return Unshown(f"the error {value}")
    is_number, style = isinstance(value, int | float), cell.number_format
    if isinstance(value, str | list | tuple):  # A text, or its runs in several fonts.
        if isinstance(text := in_fonts(value, cell.font), Unshown):
            return text
        text = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)
        return shown_text(text.replace("\r\n", "\n").replace("\r", "\n"), style)
    if isinstance(value, bool):
        return in_fonts(str(value).upper(), cell.font)
    if (plain := (shown_number if is_number else shown_date)(value, style)) is None:
        why = f"{value} in the format {style!r}; give the cell a fixed format, or make it text"
        marked = in_fonts(str(value), cell.font)
        return marked if isinstance(marked, Unshown) else Unshown(why, value if is_number else None)
    shown = in_fonts(plain, cell.font)
    return ShownNumber(plain, value) if is_number and shown == plain else shown
