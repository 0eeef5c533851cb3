"""Excel workbooks. A cell is the text that it shows, as it would be in a CSV saved from Excel.

Number formats are applied as far as their result is the same on every screen, with the separators
and month names of US English. The functions that apply them give None for any other: fractions,
exponents, conditions, and what depends on the column's width or on the reader's country.
"""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple
from xml.parsers import expat

from sft_core.base.errors import BadInput, Unusable, excerpt, listing
from sft_core.data.parsers.records import (
    HEADER_WITHIN_LINES,
    Header,
    OpenFile,
    Record,
    is_empty,
    likeliest_header,
)
from sft_core.data.values import ShownNumber, Unshown

# What a cell in the General format shows at most. Longer numbers are rounded to fit the column.
_GENERAL_WIDTH = 11
# Excel shows these built-in formats as the reader's own short date.
_LOCAL_DATES = ("mm-dd-yy", "m/d/yy h:mm")
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|am/pm|[#0][#0,.]*|\.[#0]+|([a-z])\1*|.', re.I)
_DIGITS = re.compile(r"(#[#,]*?)??([0,]*0|#)?(?:\.(0*)(#*))?")
_COLOUR = re.compile(r"\[(black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]", re.I)
_CURRENCY = re.compile(r"\[\$([^-\]]+)(-[\w-]+)?\]")
_ENGLISH = re.compile(r"\[\$-(0*[48]09|en-\w+)\]", re.I)
_DATE_PARTS = {
    "yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "mm": "%m", "m": "%-m", "dddd": "%A",
    "ddd": "%a", "dd": "%d", "d": "%-d", "hh": "%H", "h": "%-H", "ss": "%S", "s": "%-S",
    "am/pm": "%p",
}  # fmt: skip

_SHIFTED = {
    "superscript": dict(zip("0123456789+-−=()ni", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾ⁿⁱ", strict=True)),
    "subscript": dict(zip("0123456789+-−=()nijkx", "₀₁₂₃₄₅₆₇₈₉₊₋₋₌₍₎ₙᵢⱼₖₓ", strict=True)),
}
# These read the same on the line as above it.
_UNCHANGED = re.compile(r"[\s®™©°*†‡'′]")
_ORDINAL = re.compile(r"(st|nd|rd|th)\W*")
# In these fonts a letter is drawn as something else: `a` as α, or `ü` as a tick.
_PICTURE_FONTS = re.compile(r"symbol|w(ing|eb)dings( \d)?|marlett", re.IGNORECASE)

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
        if isinstance(text := _in_fonts(value, cell.font), Unshown):
            return text
        text = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)
        return _shown_text(text.replace("\r\n", "\n").replace("\r", "\n"), style)
    if isinstance(value, bool):
        return _in_fonts(str(value).upper(), cell.font)
    if (plain := (_shown_number if is_number else _shown_date)(value, style)) is None:
        why = f"{value} in the format {style!r}; give the cell a fixed format, or make it text"
        marked = _in_fonts(str(value), cell.font)
        return marked if isinstance(marked, Unshown) else Unshown(why, value if is_number else None)
    shown = _in_fonts(plain, cell.font)
    return ShownNumber(plain, value) if is_number and shown == plain else shown


def _in_fonts(text: str | Sequence[Any], cells_font: Any) -> str | Unshown:
    """The text as its fonts make it read: `10³` is not `103`. Bold, colours and sizes say nothing.

    Struck-out text was withdrawn, or corrected in a way that only a person can tell. `text` may be
    openpyxl's list of runs, each a plain text or one with a font of its own.
    """
    shown = ""
    for run in [text] if isinstance(text, str) else text:
        words, font = (run, cells_font) if isinstance(run, str) else (run.text, run.font)
        name = getattr(font, "rFont", None) or getattr(font, "name", None) or ""
        if not words.strip():
            shown += words
        elif font.strike:
            return Unshown(f"text with {excerpt(words, 30)} struck out; delete that, or restore it")
        elif _PICTURE_FONTS.fullmatch(name):
            return Unshown(f"text in the font {name}; type the symbols themselves")
        elif not (shifted := _SHIFTED.get(font.vertAlign)) or (
            shown[-1:].isdigit() and _ORDINAL.fullmatch(words)
        ):
            shown += words
        elif all(each in shifted or _UNCHANGED.match(each) for each in words):
            shown += "".join(shifted.get(each, each) for each in words)
        else:
            return Unshown(
                f"text with {excerpt(words, 30)} in {font.vertAlign}; write it with ^ or _"
            )
    return shown


def _shown_number(value: float, style: str) -> str | None:
    number = Decimal(f"{value:.15g}")  # Excel keeps 15 digits, so 0.1 + 0.2 is 0.3.
    if style.lower() in ("general", "@"):
        return f"{number:f}" if len(f"{abs(number):f}") <= _GENERAL_WIDTH else None
    sections = _sections(style)
    index = 1 if number < 0 else 2 if number == 0 else 0
    tokens = sections[index] if index < len(sections) and sections[index] != ["@"] else sections[0]
    number = abs(number) * 100 ** tokens.count("%")
    patterns = [token for token in tokens if token.lstrip(".")[:1] in ("#", "0")]
    if len(patterns) > 1 or any(_is_condition(token) for each in sections for token in each):
        return None
    digits = _digits(number, patterns[0]) if patterns else ""
    text = _joined([digits if token in patterns else _literal(token) for token in tokens])
    if text and value < 0 and tokens is sections[0]:
        return f"-{text}" if re.search("[1-9]", digits or "") else None
    return text or None


def _shown_date(value: Any, style: str) -> str | None:
    if style in _LOCAL_DATES or isinstance(value, timedelta):
        return None
    tokens = _sections(style)[0]
    parts = [token.lower() for token in tokens if token.lower() in _DATE_PARTS]
    has_day = any(part[0] in "yd" for part in parts)
    if not isinstance(value, date) and has_day:
        return None
    if isinstance(value, datetime | time) and value.microsecond:  # Programs round it differently.
        return None
    codes = iter(_code(parts, index) for index in range(len(parts)))
    return _joined([
        value.strftime(next(codes)) if token.lower() in _DATE_PARTS else _literal(token, "/,.")
        for token in tokens
    ])  # fmt: skip


def _shown_text(text: str, style: str) -> str:
    """A format such as `@" kg"` puts words around a text. Its padding is not part of the cell."""
    if "@" not in style or "@" not in (tokens := _sections(style)[-1]):
        return text
    words = [(_literal(token) or "") * (token[0] not in "_*") for token in tokens]
    if not "".join(words).strip():
        return text
    return "".join(
        text if token == "@" else word for token, word in zip(tokens, words, strict=True)
    )


def _sections(style: str) -> list[list[str]]:
    """A format's tokens, for positive numbers, negative numbers, zero and text."""
    sections: list[list[str]] = [[]]
    for token in (found[0] for found in _TOKEN.finditer(style)):
        sections.append([]) if token == ";" else sections[-1].append(token)
    return sections


def _is_condition(token: str) -> bool:
    return token[:2] in ("[<", "[>", "[=")


def _digits(number: Decimal, pattern: str) -> str | None:
    if not (found := _DIGITS.fullmatch(pattern)):
        return None
    whole_pattern, least, optional = pattern.partition(".")[0], found[3] or "", found[4] or ""
    rounded = _EXACT.quantize(number, Decimal(1).scaleb(-len(least + optional)))
    whole, _, fraction = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").zfill(whole_pattern.count("0"))
    if "," in whole_pattern:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    fraction = fraction.rstrip("0").ljust(len(least), "0")
    if "." in pattern and not fraction:  # Excel shows `5.`, and other programs `5`.
        return None
    return f"{whole}.{fraction}" if fraction else whole


def _code(parts: list[str], index: int) -> str:
    """The `strftime` code of a part. `m` is the minute after an hour or before a second."""
    part, before, after = parts[index], "".join(parts[:index])[-1:], "".join(parts[index + 1 :])[:1]
    if part in ("m", "mm") and (before == "h" or after == "s"):
        return _DATE_PARTS[part].replace("m", "M")
    return _DATE_PARTS[part].replace("H", "I") if "am/pm" in parts else _DATE_PARTS[part]


def _literal(token: str, also: str = "") -> str | None:
    if token[0] in '"\\':
        return token[1:-1] if token[0] == '"' else token[1:]
    if token[0] in "_*":  # Padding, and a character that is repeated to fill the cell.
        return " " if token[0] == "_" else "" if token == "* " else None
    if currency := _CURRENCY.fullmatch(token):
        return currency[1]
    if _COLOUR.fullmatch(token) or _ENGLISH.fullmatch(token):
        return ""
    return token if len(token) == 1 and token in f" $€£¥%+-():{also}" else None


def _joined(pieces: list[str | None]) -> str | None:
    return None if None in pieces else "".join(filter(None, pieces)).strip()
