"""A report as Markdown, for the Prefect UI and the model card. Unescaped, a user's `<think>` would
vanish as a tag."""

import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import assert_never

from sft_core.reports.sections import (
    Bullets,
    CodeBlock,
    Commands,
    Examples,
    Footnote,
    Headline,
    Link,
    Paragraph,
    Plots,
    ScoredSteps,
    Section,
    SideBySide,
    Span,
    Styled,
    Table,
    Text,
    Titled,
    Verbatim,
    WithInterval,
    spans_of,
)

# A sentence may name a command between single backticks, and those stay. Other markup is escaped.
_CODE_OR_MARKUP = re.compile(r"((?<!`)`[^`|]+`(?!`))|([\\`*_~<>\[\]&])")


def render(sections: Iterable[Section], level: int = 2) -> str:
    """`level` is that of the outermost headings."""
    return "\n\n".join(_blocks(sections, level))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of cells that are Markdown already."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def _blocks(sections: Iterable[Section], level: int) -> Iterator[str]:
    for section in sections:
        match section:
            case Headline(context, title, reason, figures):
                yield from (_heading(title, level), _prose(context), _prose(reason))
                yield from (_prose(f"{it.subject}: {it.value} {it.metric}") for it in figures)
            case Paragraph(text) | Footnote(text):
                yield _text(text)
            case Table(title, header, rows):
                if rows and title:
                    yield _heading(title, level)
                if rows:
                    yield table([*map(_span, header)], ([*map(_text, row)] for row in rows))
            case Bullets(items):
                yield "\n".join(f"- {_prose(item)}" for item in items)
            case CodeBlock(text, language):
                yield _fenced(text, language)
            case Examples(items):
                for caption, text in items:
                    yield from (_prose(caption), _fenced(text, "text"))
            case ScoredSteps():
                yield from _blocks([section.as_text()], level)
            case Commands(by_purpose):
                yield from (f"{_prose(why)}: {_code(line)}" for why, line in by_purpose.items())
            case Plots(items):
                # As HTML tags, since Markdown's own images cannot be told to fill the column.
                for plot in items:
                    yield f'<img src="{plot.url}" alt="{escape(plot.description)}" width="560">'
            case Titled(title, inside):
                yield _heading(title, level)
                yield from _blocks(inside, level + 1)
            case SideBySide(left, right):
                yield from _blocks((*left, *right), level)
            case _:
                assert_never(section)


def _heading(title: str, level: int) -> str:
    return f"{'#' * level} {_span(title)}"


def _text(text: Text) -> str:
    return "".join(map(_span, spans_of(text)))


def _span(span: Span) -> str:
    match span:
        case Verbatim():
            return _code(span)
        case Styled(text, bold=bold):
            return f"**{_prose(text)}**" if bold else _prose(text)
        case WithInterval():
            return _prose(str(span))
        case Link(text, url):
            return f"[{_prose(text)}]({url})"
    return _prose(span)


def _prose(text: str) -> str:
    one_line = re.sub(r"[\r\n]+", " ", text)
    return _CODE_OR_MARKUP.sub(lambda found: found[1] or f"\\{found[2]}", one_line)


def _code(text: str) -> str:
    text = " ".join(text.splitlines())
    if "\\|" in text:
        # In a table, a code span cannot hold `\|` in a way that renders the same in all parsers.
        entities = re.sub(r"[!-/:-@[-`{-~]", lambda found: f"&#{ord(found[0])};", text)
        return f"<code>{entities}</code>"
    ticks = "`" * (_longest_ticks(text) + 1)
    return f"{ticks} {text} {ticks}"


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, _longest_ticks(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
