"""Excel's number formats, as far as their result is the same on every screen.

Each function gives None for any other: fractions, exponents, conditions, and what depends on the
column's width or on the reader's country. Separators and month names are those of US English.
"""

import re
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

from sft_core.base.errors import excerpt
from sft_core.data.values import Unshown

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


def shown_number(value: float, style: str) -> str | None:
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


def shown_date(value: Any, style: str) -> str | None:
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


def shown_text(text: str, style: str) -> str:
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


# JOINED: The fonts in a workbook's cell that change what its text says: `10³` is not `103`.
# JOINED: Raised and lowered characters become Unicode's own. Struck-out text was withdrawn, or
# JOINED: corrected in a way that only a person can tell. Bold, italics, colours and sizes say
# JOINED: nothing that is read.

_SHIFTED = {
    "superscript": dict(zip("0123456789+-−=()ni", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾ⁿⁱ", strict=True)),
    "subscript": dict(zip("0123456789+-−=()nijkx", "₀₁₂₃₄₅₆₇₈₉₊₋₋₌₍₎ₙᵢⱼₖₓ", strict=True)),
}
# These read the same on the line as above it.
_UNCHANGED = re.compile(r"[\s®™©°*†‡'′]")
_ORDINAL = re.compile(r"(st|nd|rd|th)\W*")
# In these fonts a letter is drawn as something else: `a` as α, or `ü` as a tick.
_PICTURE_FONTS = re.compile(r"symbol|w(ing|eb)dings( \d)?|marlett", re.IGNORECASE)


def in_fonts(text: str | Sequence[Any], cells_font: Any) -> str | Unshown:
    """`text` may be openpyxl's list of runs, each a plain text or one with a font of its own."""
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
