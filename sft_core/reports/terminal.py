"""A report in a terminal. All text goes to rich as `Text`, so it is never read as markup."""

import re
from collections.abc import Iterable
from typing import assert_never

import rich.table
import rich.text
from rich.console import Console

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
    spans_of,
)

_COLOURS = {"good": "green", "warning": "yellow", "bad": "red", "info": "cyan", "faint": "dim"}
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def render(sections: Iterable[Section], console: Console) -> None:
    def say(*lines: Text) -> None:
        for line in lines:
            console.print(_text(line), soft_wrap=True)

    for section in sections:
        match section:
            case Headline(context, title, reason, figures, tone):
                say(context, Styled(title, tone, bold=True), reason)
                say(*(f"{it.subject}: {it.value} {it.metric}" for it in figures))
            case Paragraph(text) | Footnote(text) | CodeBlock(text):
                say(text)
            case Table():
                console.print(_table(section), "")
            case Bullets(items):
                say(*(f"- {item}" for item in items))
            case Examples(items):
                say(*(f"{caption}\n{text}\n" for caption, text in items))
            case ScoredSteps():
                render([section.as_text()], console)
            case Commands(by_purpose):
                say(*(f"{purpose}: {line}" for purpose, line in by_purpose.items()))
            case Plots():
                pass
            case Titled(title, inside):
                say(Styled(title, bold=True))
                render(inside, console)
            case SideBySide(left, right):
                render((*left, *right), console)
            case _:
                assert_never(section)


def plain(text: str, style: str = "") -> rich.text.Text:
    """The text with control characters escaped, so that data cannot control the terminal."""
    return rich.text.Text(_UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text), style=style)


def _table(table: Table) -> rich.table.Table:
    columns = (rich.table.Column(_text(name), overflow="fold") for name in table.header)
    shown = rich.table.Table(*columns, box=None, padding=(0, 2, 0, 0), header_style="dim")
    for row in table.rows:
        shown.add_row(*map(_text, row))
    return shown


def _text(text: Text) -> rich.text.Text:
    return rich.text.Text.assemble(*map(_span, spans_of(text)))


def _span(span: Span) -> rich.text.Text:
    match span:
        case Styled(text, tone, bold):
            return plain(text, f"{'bold' if bold else ''} {_COLOURS[tone] if tone else ''}".strip())
        case Link(text, url):
            return plain(f"{text}: {url}")
    return plain(str(span))
