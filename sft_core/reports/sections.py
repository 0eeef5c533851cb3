"""The sections of which every report is a list.

A section holds words and figures, and never markup. Each renderer escapes all the text that it is
given, so whoever builds a report may put a user's text anywhere in it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from sft_core.reports.plots import Plot

Tone = Literal["good", "warning", "bad", "info", "faint"]
FIRST_ERROR = "  ← labelled wrong"


class Verbatim(str):
    """A name, a value or a path, which Markdown shows as code. A plain `str` is prose."""


@dataclass(frozen=True)
class Styled:
    text: str
    tone: Tone | None = None
    """Its colour in a terminal."""
    bold: bool = False


@dataclass(frozen=True)
class WithInterval:
    """A figure with its interval in brackets, which a page sets in smaller type."""

    value: str
    interval: str

    def __str__(self) -> str:
        return f"{self.value} ({self.interval})"


@dataclass(frozen=True)
class Link:
    text: str
    url: str


Span = str | Styled | WithInterval | Link
Text = Span | tuple[Span, ...]


@dataclass(frozen=True)
class Paragraph:
    text: Text


@dataclass(frozen=True)
class Footnote:
    """The small print at the end of a page."""

    text: Text


@dataclass(frozen=True)
class KeyFigure:
    subject: str
    value: str
    metric: str


@dataclass(frozen=True)
class Headline:
    """The top of a page: the conclusion, its reason, and the figures on which it rests."""

    context: str
    title: str
    reason: str
    figures: Sequence[KeyFigure]
    tone: Literal["good", "warning", "info"]


@dataclass(frozen=True)
class Table:
    """A page or Markdown leaves out one without rows. A terminal leaves out the title."""

    title: str
    header: Sequence[Span]
    rows: Sequence[Sequence[Text]]
    when_narrow: Literal["squeezed", "name-above", "cards"] = "squeezed"
    """How a page fits it on a phone. `name-above` gives the first cell of a row its own line, and
    `cards` gives one to each cell after the third."""


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class CodeBlock:
    """Text whose lines and spaces are kept."""

    text: str
    language: str = "text"


@dataclass(frozen=True)
class Examples:
    """Long texts, each after its caption. A page folds all but the first away."""

    items: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class ScoredStep:
    text: str
    score: float
    """From 0 to 1."""
    is_first_error: bool
    """By the row's label."""


@dataclass(frozen=True)
class ScoredSteps:
    """A solution whose steps a page colours by their scores."""

    caption: str
    question: str
    steps: Sequence[ScoredStep]

    def as_text(self) -> Examples:
        lines = (f"{it.score:.2f}  {it.text}{FIRST_ERROR * it.is_first_error}" for it in self.steps)
        return Examples([(self.caption, "\n".join([self.question, "", *lines]))])


@dataclass(frozen=True)
class Commands:
    """Command lines that are ready to paste."""

    by_purpose: Mapping[str, str]


@dataclass(frozen=True)
class Plots:
    items: Sequence[Plot]


@dataclass(frozen=True)
class Titled:
    """Sections under a heading, whose level follows from how deep it is nested."""

    title: str
    sections: Sequence["Section"]


@dataclass(frozen=True)
class SideBySide:
    """Two columns on a wide page. Anywhere else, one follows the other."""

    left: Sequence["Section"]
    right: Sequence["Section"]


Section = (
    Headline
    | Paragraph
    | Footnote
    | Table
    | Bullets
    | CodeBlock
    | Examples
    | ScoredSteps
    | Commands
    | Plots
    | Titled
    | SideBySide
)


def spans_of(text: Text) -> tuple[Span, ...]:
    return text if isinstance(text, tuple) else (text,)


def without_middle(text: str, at_each_end: int, gap: str = " […] ") -> str:
    return text if len(text) <= 2 * at_each_end else text[:at_each_end] + gap + text[-at_each_end:]


def named_texts(parts: Iterable[tuple[str, object]], at_each_end: int = 600) -> str:
    """The parts of a row, each after its name, for `Examples`."""
    return "\n\n".join(f"{name}: {without_middle(str(text), at_each_end)}" for name, text in parts)
