"""Markdown in which a user's text stays text: unfenced, `<think>` would vanish as a tag."""

import re
from collections.abc import Iterable, Sequence


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max(3, _longest_ticks(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def code(text: str) -> str:
    ticks = "`" * (_longest_ticks(text) + 1)
    return f"{ticks} {' '.join(text.splitlines())} {ticks}"


def escaped(text: str) -> str:
    """For a sentence of ours that has a user's names in it. What is between ticks stays code."""
    return re.sub(r"(`[^`]*`)|([\\*_<>\[\]&])", lambda found: found[1] or f"\\{found[2]}", text)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
