"""`Solution`: the text that a verifier judges in a row, and the row with another text in its place.

It is a graded row's `solution`, or what a ready-made prompt has between the words of its frame.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sft_core.base.digests import source_version
from sft_core.data.example import SOLUTION_HEADING, Example
from sft_core.data.file_rows import body_of
from sft_core.data.prompt_template import variables_of
from sft_core.data.tables import NO_LABEL, Row, read_rows
from sft_core.grading.answers import final_answer
from sft_core.objectives.ready_made import frame_of
from sft_core.store.models import PromptFrame

WRONG, RIGHT = 0, 1
NO_SOLUTIONS = (
    "sft cannot tell where the solution is in these prompts. Give the rows a `question` and a "
    "`solution` that data.prompt_template shows, or set that to the words of their ready-made "
    "prompts, with {{ question }} and {{ solution }} where those stand"
)

_ROWS_TO_LEARN_FROM = 1000
_ARITHMETIC = re.compile(r"[\w)}] ?(?:[-+*/×÷^]|\\times|\\cdot) ?[\w(\\].{0,80}=")
_WORDS_OF_WORK = 20
# Where more of the right solutions than this are bare answers, one more of those is right too.
_MOST_BARE = 0.05


def trust_version() -> str:
    """For the cache key of all work that finds solutions in rows."""
    sources = ("trust/*.py", "objectives/ready_made.py", "grading/*.py", "data/**/*.py")
    return source_version(sources, ("pyarrow", "pandas"))


class Layout(NamedTuple):
    """What the rows of one source have in common."""

    frame: PromptFrame | None
    rejection: str | None
    """The response to a wrong solution, if most of its ready-made ones have the same."""
    needs_work: bool = False
    """Whether its right solutions show their work, so that one without is wrong."""


@dataclass(frozen=True)
class Solution:
    row: Row
    example: Example
    layout: Layout
    question: str
    text: str

    @cached_property
    def answer(self) -> str | None:
        return self.example.final_answer or final_answer(self.text)

    def replaced_by(self, text: str, label: int) -> Row:
        """The row with this text in the solution's place, under its own label or as wrong."""
        example, (frame, rejection, _) = self.example.but(label=label), self.layout
        if frame and _is_ready_made(example):
            *context, asked, response = example.messages
            asked = asked | {"content": frame.around(self.question, text)}
            if label != self.row.label:
                response = {"role": "assistant", "content": rejection or example.choices[WRONG]}
            example = example.but(messages=[*context, asked, response])
        else:
            copies = dict.fromkeys(_copies_of_solution(example), text)
            example = example.but(fields=example.fields | copies, final_answer=None)
        body = body_of(example)
        return self.row._replace(id=example.identity(), label=label, body=body, copies=1)


class SolutionFinder:
    """It learns each source's `Layout` from its first rows in a table."""

    def __init__(self, table: Path, prompt_template: str) -> None:
        self._template = prompt_template
        samples: dict[int, list[Row]] = defaultdict(list)
        for row in read_rows(table):
            if row.label != NO_LABEL and len(samples[row.member]) < _ROWS_TO_LEARN_FROM:
                samples[row.member].append(row)
        layouts = {member: self._layout_of(rows) for member, rows in samples.items()}
        self.layouts = {member: layout for member, layout in layouts.items() if layout}
        """Of the sources in which it finds any."""

    def in_row(self, row: Row) -> Solution | None:
        layout = self.layouts.get(row.member)
        return self._in_row(row, layout) if layout and row.label != NO_LABEL else None

    def _layout_of(self, rows: list[Row]) -> Layout | None:
        prompts = [it for it in (row.example for row in rows) if _is_ready_made(it)]
        said = Counter(it.messages[-1]["content"] for it in prompts if it.label == WRONG)
        layout = Layout(
            frame=frame_of(prompts, self._template) if prompts else None,
            rejection=next(
                (text for text, count in said.items() if count > said.total() / 2), None
            ),
        )
        if not (found := [it for row in rows if (it := self._in_row(row, layout))]):
            return None
        work = [shows_work(each.text) for each in found if each.row.label == RIGHT]
        return layout._replace(needs_work=work.count(False) < _MOST_BARE * len(work))

    def _in_row(self, row: Row, layout: Layout) -> Solution | None:
        example, parts = row.example, None
        if example.kind == "graded":
            if set(variables_of(self._template)).intersection(_copies_of_solution(example)):
                parts = example.fields["question"], example.fields["solution"]
        elif layout.frame and _is_ready_made(example):
            parts = _parts(layout.frame, example.messages[-2]["content"])
        return Solution(row, example, layout, *parts) if parts else None


def shows_work(solution: str) -> bool:
    """Whether it has an equation, or more words than it takes to state an answer."""
    words = solution.split(maxsplit=_WORDS_OF_WORK)
    return len(words) > _WORDS_OF_WORK or bool(_ARITHMETIC.search(solution))


def _is_ready_made(example: Example) -> bool:
    return example.kind not in ("graded", "statement")


def _copies_of_solution(example: Example) -> list[str]:
    """A template may take the solution from its column, under that column's own name."""
    solution = example.fields["solution"]
    return [n for n, value in example.fields.items() if value == solution and n != "question"]


def _parts(frame: PromptFrame, prompt: str) -> tuple[str, str] | None:
    """The question and the solution, if the prompt has this frame."""
    inside = prompt.removeprefix(frame.before).removesuffix(frame.after)
    split = inside.rpartition if SOLUTION_HEADING in frame.between else inside.partition
    question, _, text = split(frame.between) if frame.between else ("", "", "")
    return (question, text) if text.strip() and frame.around(question, text) == prompt else None
