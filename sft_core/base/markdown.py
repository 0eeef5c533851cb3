"""Markdown that shows a user's text literally. Unescaped, `<think>` would vanish as a tag."""

import re
from collections.abc import Iterable, Sequence


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max(3, _longest_ticks(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def code(text: str) -> str:
    text = " ".join(text.splitlines())
    if "\\|" in text:
        # In a table, a code span cannot hold `\|` in a way that renders the same in all parsers.
        entities = re.sub(r"[!-/:-@[-`{-~]", lambda found: f"&#{ord(found[0])};", text)
        return f"<code>{entities}</code>"
    ticks = "`" * (_longest_ticks(text) + 1)
    return f"{ticks} {text} {ticks}"


def escaped(text: str) -> str:
    """Escape Markdown in a sentence that quotes a user's names, but leave its code spans alone."""
    return re.sub(r"(`[^`]*`)|([\\*_~<>\[\]&])", lambda found: found[1] or f"\\{found[2]}", text)


def bullets(sentences: Iterable[str]) -> str:
    return "\n".join(f"- {escaped(each)}" for each in sentences)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
