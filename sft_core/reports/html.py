"""A report as one HTML file that needs nothing else. Every element comes from `_element`, which
escapes whatever is not itself an element."""

from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path
from typing import assert_never

from sft_core.reports.sections import (
    FIRST_ERROR,
    Bullets,
    CodeBlock,
    Commands,
    Examples,
    Footnote,
    Headline,
    Link,
    Paragraph,
    Plots,
    ScoredStep,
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

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# The UI's report.js sets these classes too, also on the pages that releases have stored.
_HEADER_CLASSES = {"good": "promoted", "warning": "refused", "info": "neutral"}
_VOID = ("meta", "img")
_INLINE = ("a", "code", "small", "strong", "summary", "td", "th")


class _Html(str):
    """Text that is markup already."""


def render(title: str, sections: Iterable[Section]) -> str:
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    page = _element(
        "html",
        _element("meta", charset="utf-8"),
        _element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _element("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        _element("title", title),
        _element("style", _Html(style)),
        *_sections(sections),
        lang="en",
    )
    return f"<!doctype html>\n{page}"


def _sections(sections: Iterable[Section]) -> Iterator[_Html]:
    for section in sections:
        match section:
            case Headline():
                yield _headline(section)
            case Paragraph(text):
                yield _element("p", *_text(text))
            case Footnote(text):
                yield _element("footer", _element("small", *_text(text)))
            case Table():
                if section.rows:
                    yield _table(section)
            case Bullets(items):
                yield _element("ul", *(_element("li", item) for item in items))
            case CodeBlock(text):
                yield _element("pre", text)
            case Examples(items):
                for index, (caption, text) in enumerate(items):
                    parts = _element("summary", caption), _element("pre", text)
                    yield _element("details", *parts, open=None if index else "")
            case ScoredSteps(caption, question, steps):
                inside = _element("p", question), _element("ol", *map(_step, steps))
                yield _element(
                    "details", _element("summary", caption), *inside, open="", class_="steps"
                )
            case Commands(by_purpose):
                for purpose, line in by_purpose.items():
                    label = _element("small", f"{purpose}:")
                    yield _element("p", label, " ", _element("code", line))
            case Plots(items):
                images = (_element("img", src=plot.url, alt=plot.description) for plot in items)
                yield _element("div", *images, class_="plots")
            case Titled(title, inside):
                yield _element("section", _element("h2", title), *_sections(inside))
            case SideBySide(left, right):
                columns = (_element("div", *_sections(column)) for column in (left, right))
                yield _element("div", *columns, class_="pair")
            case _:
                assert_never(section)


def _headline(headline: Headline) -> _Html:
    words = _element(
        "div",
        _element("small", headline.context),
        _element("h1", headline.title),
        _element("p", headline.reason),
    )
    figures = (
        _element(
            "div",
            _element("small", figure.subject),
            _element("div", figure.value, class_="figure"),
            _element("small", figure.metric),
        )
        for figure in headline.figures
    )
    return _element("header", words, *figures, class_=_HEADER_CLASSES[headline.tone])


def _step(step: ScoredStep) -> _Html:
    """From red at 0 to green at 1. The figure says the same without colour."""
    mark = _element("strong", FIRST_ERROR) if step.is_first_error else ""
    parts = _element("small", f"{step.score:.2f}"), _element("div", step.text, mark)
    return _element("li", *parts, style=f"background: hsl({130 * step.score:.0f} 75% 88%)")


def _table(table: Table) -> _Html:
    def cell(tag: str, text: Text, column: Span) -> _Html:
        name = str(column) if table.when_narrow == "cards" else None
        if isinstance(text, Verbatim):
            return _element(tag, text, class_="theirs", data_column=name)
        return _element(tag, *_text(text), data_column=name)

    rows = (
        _element("tr", *(cell(tag, *each) for each in zip(row, table.header, strict=True)))
        for tag, row in (("th", table.header), *(("td", row) for row in table.rows))
    )
    heading = _element("h2", table.title) if table.title else ""
    return _element("section", heading, _element("table", *rows), class_=table.when_narrow)


def _text(text: Text) -> Iterator[str]:
    return map(_span, spans_of(text))


def _span(span: Span) -> str:
    match span:
        case Verbatim():
            return _element("code", span)
        case Styled(text, bold=bold):
            return _element("strong", text) if bold else text
        case WithInterval(value, interval):
            return _joined(value, " ", _element("small", f"({interval})"))
        case Link(text, url):
            return _element("a", text, href=url)
    return span


def _element(tag: str, /, *children: str, **attributes: str | None) -> _Html:
    """`class_` and `data_column` stand for `class` and `data-column`. None leaves one out."""
    pairs = "".join(
        f' {name.strip("_").replace("_", "-")}="{escape(value)}"'
        for name, value in attributes.items()
        if value is not None
    )
    rest = "" if tag in _VOID else f"{_joined(*children)}</{tag}>"
    return _Html(f"<{tag}{pairs}>{rest}" + ("" if tag in _INLINE else "\n"))


def _joined(*children: str) -> _Html:
    return _Html("".join(each if isinstance(each, _Html) else escape(each) for each in children))
