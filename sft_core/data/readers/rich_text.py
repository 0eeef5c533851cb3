"""The fonts in a workbook's cell that change what its text says: `10³` is not `103`.

Raised and lowered characters become Unicode's own. Struck-out text was withdrawn, or corrected in a
way that only a person can tell. Bold, italics, colours and sizes say nothing that is read.
"""

import re
from collections.abc import Sequence
from typing import Any

from sft_core.base.errors import excerpt
from sft_core.data.values import Unshown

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
