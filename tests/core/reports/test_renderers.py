"""Whatever a user wrote stays text, in every kind of section and in each renderer."""

import io
import re
import subprocess
import sys
from html import unescape
from html.parser import HTMLParser
from typing import get_args

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.console import Console

from sft_core.reports import html, markdown, terminal
from sft_core.reports.plots import Plot
from sft_core.reports.sections import (
    Bullets,
    CodeBlock,
    Commands,
    Examples,
    Footnote,
    Headline,
    KeyFigure,
    Link,
    Paragraph,
    Plots,
    ScoredStep,
    ScoredSteps,
    Section,
    SideBySide,
    Styled,
    Table,
    Titled,
    Verbatim,
    WithInterval,
)

MARKUP = '<script>x</script><img src=x> "a" | **{{7*7}}** ``` <think> [red]b[/] [c](d) &amp;'
PARSER = MarkdownIt().enable("table")
texts = st.lists(
    st.sampled_from(["`", "```", "<think>", "|", "\\", "**", "\n", "[a](b)", "x"]), min_size=1
).map("".join)


def every_section(text):
    spans = (text, Verbatim(text), Styled(text, "bad", bold=True), WithInterval(text, text))
    sentence = tuple(part for span in (*spans, Link(text, "/here")) for part in (span, " "))
    return [
        Headline(text, text, text, [KeyFigure(text, text, text)], "good"),
        Paragraph(sentence[:-1]),
        Footnote(text),
        Table(text, spans, [spans], when_narrow="cards"),
        Bullets([text]),
        CodeBlock(text),
        Examples([(text, text)]),
        ScoredSteps(text, text, [ScoredStep(text, 0.5, True)]),
        Commands({text: text}),
        Plots([Plot(text, lambda axes: axes.set(title=text))]),
        Titled(Verbatim(text), [Paragraph(text)]),
        SideBySide([Paragraph(text)], [Paragraph(text)]),
    ]


class Parsed(HTMLParser):
    """The elements of a page with their attributes' names, and the text that it shows."""

    def __init__(self, page):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, *(name for name, _ in attrs)))

    def handle_data(self, data):
        self.text += data


def as_page(text):
    return html.render(text, every_section(text))


def as_markdown(text):
    return PARSER.render(markdown.render(every_section(text)))


def as_printed(text):
    console = Console(file=io.StringIO(), width=1000)
    terminal.render(every_section(text), console)
    return console.file.getvalue()


def test_these_tests_have_every_kind_of_section():
    assert {type(section) for section in every_section("")} == set(get_args(Section))


@pytest.mark.parametrize("rendered", [as_page, as_markdown])
def test_markup_adds_no_element_and_is_shown_as_it_was_written(rendered):
    harmless, marked_up = Parsed(rendered("WORD")), Parsed(rendered(MARKUP))

    assert marked_up.elements == harmless.elements
    assert marked_up.text == harmless.text.replace("WORD", MARKUP)
    assert harmless.text.count("WORD") > 30


def test_a_terminal_shows_markup_as_it_was_written_and_is_sent_no_control_character():
    harmless, marked_up = as_printed("WORD"), as_printed(MARKUP + "\x1b[2J")

    assert marked_up.split() == harmless.replace("WORD", MARKUP + r"\x1b[2J").split()
    assert harmless.count("WORD") > 30


@given(texts)
def test_a_code_block_stays_text(text):
    [block] = PARSER.parse(markdown.render([CodeBlock(text)]))

    assert (block.type, block.content) == ("fence", text + "\n")


@given(texts.filter(str.strip))
@example(r"x\|y")
def test_text_in_a_table_stays_text(text):
    table = markdown.render([Table("", ["h"], [[Verbatim(text)]])])
    [shown] = re.findall("<td><code>([^<]*)</code></td>", PARSER.render(table))

    assert unescape(shown).split() == text.split()
    # The UI's parser differs from this one: to it, two backslashes do not escape a bar.
    assert re.sub(r"\\[\\|]", "", table.splitlines()[-1]).count("|") == 2


@given(texts)
@example("``x` <think> ```")
def test_a_sentence_makes_no_element_but_code(text):
    shown = Parsed(PARSER.render(markdown.render([Paragraph(f"It is {text}")])))

    assert set(shown.elements) <= {("p",), ("code",)}


def test_building_a_report_loads_neither_matplotlib_nor_rich():
    code = (
        "import sys; from sft_core.reports import html, markdown, plots, sections;"
        "plots.loss_plot('Loss', [], plots.WIDE); print({'matplotlib', 'rich'} & set(sys.modules))"
    )

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
