"""`RowSolution`: the text that a verifier judges in a row, and the row with another in its place.

It is a graded row's `solution`, or what a ready-made prompt has between the words of its frame.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from sft_core.base.digests import source_version
from sft_core.data.example import SOLUTION_HEADING, Example
from sft_core.data.file_rows import body_of
from sft_core.data.prompt_template import variables_of
from sft_core.data.tables import NO_LABEL, Row, rows_with
from sft_core.grading.answers import final_answer
from sft_core.objectives.ready_made import common_suffix, frame_of
from sft_core.store.models import PromptFrame

WRONG, RIGHT = 0, 1
NO_SOLUTIONS = (
    "sft cannot tell where the solution is in these prompts. Give the rows a `question` and a "
    "`solution` that data.prompt_template shows, or set that to the words of their ready-made "
    "prompts, with {{ question }} and {{ solution }} where those stand"
)

_ROWS_TO_LEARN_FROM = 1000
_ARITHMETIC = re.compile(r"[\w)}] ?(?:[-+*/×÷^]|\\times|\\cdot) ?[\w(\\].{0,80}=")
_CLOSING_QUESTION = re.compile(r" [^\W\d].*[?:]\s*\Z")
_WORDS_OF_WORK = 20
# Where more of the right solutions than this are bare answers, one more of those is right too.
_MOST_BARE = 0.05


def trust_version() -> str:
    """For the cache key of all work that finds solutions in rows."""
    sources = ("trust/*.py", "objectives/ready_made.py", "grading/*.py", "data/**/*.py")
    return source_version(sources, ("pyarrow", "pandas"))


class Conventions(NamedTuple):
    """What the rows of one source have in common."""

    frame: PromptFrame | None
    rejection: str | None
    """The response to a wrong solution, if most of its ready-made ones have the same."""
    needs_work: bool = False
    """Whether its right solutions show their work, so that one without is wrong."""


@dataclass(frozen=True)
class RowSolution:
    row: Row
    example: Example
    conventions: Conventions
    question: str
    text: str

    @cached_property
    def answer(self) -> str | None:
        return self.example.final_answer or final_answer(self.text)

    def replaced_by(self, text: str, label: int, **more: Any) -> Row:
        """The row with this text in the solution's place, under its own label or as wrong. What it
        said of that solution goes, unless `more` has other values for those fields."""
        example, (frame, rejection, _) = self.example.but(label=label), self.conventions
        if frame and _is_ready_made(example):
            *context, asked, response = example.messages
            asked = asked | {"content": frame.around(self.question, text)}
            if label != self.row.label:
                response = {"role": "assistant", "content": rejection or example.choices[WRONG]}
            example = example.but(messages=[*context, asked, response])
        else:
            copies = dict.fromkeys(_copies_of_solution(example), text)
            example = Example(
                kind="graded",
                fields=example.fields | copies,
                label=label,
                group=example.group,
                template_options=example.template_options,
                **more,
            )
        row = self.row._replace(id=example.identity(), label=label, body=body_of(example), copies=1)
        return row.with_keys_of(example)


class SolutionFinder:
    """It learns each source's `Conventions` from a sample of its rows in a table."""

    def __init__(self, table: Path, prompt_template: str) -> None:
        self._template = prompt_template
        keys = pd.read_parquet(table, columns=["id", "label", "member"]).sort_values("id")
        ids = keys[keys.label != NO_LABEL].groupby("member").id.head(_ROWS_TO_LEARN_FROM)
        samples: dict[int, list[Row]] = defaultdict(list)
        for row in rows_with(table, ids.tolist()):
            samples[row.member].append(row)
        found = {member: self._conventions_of(rows) for member, rows in samples.items()}
        self.by_member = {member: each for member, each in found.items() if each}
        """Of the sources in which it finds any."""

    def in_row(self, row: Row) -> RowSolution | None:
        conventions = self.by_member.get(row.member)
        return self._in_row(row, conventions) if conventions and row.label != NO_LABEL else None

    def _conventions_of(self, rows: list[Row]) -> Conventions | None:
        prompts = [it for it in (row.example for row in rows) if _is_ready_made(it)]
        said = Counter(it.messages[-1]["content"] for it in prompts if it.label == WRONG)
        usual = (text for text, count in said.items() if count > said.total() / 2)
        conventions = Conventions(self._frame_of(prompts), rejection=next(usual, None))
        if not (found := [it for row in rows if (it := self._in_row(row, conventions))]):
            return None
        work = [shows_work(each.text) for each in found if each.row.label == RIGHT]
        return conventions._replace(needs_work=work.count(False) < _MOST_BARE * len(work))

    def _frame_of(self, examples: list[Example]) -> PromptFrame | None:
        """A frame ends in whole lines. If a question follows each solution on its own line, a text
        without it would be told from the others by that alone."""
        if not (examples and (frame := frame_of(examples, self._template))):
            return None
        prompts = [each.messages[-2]["content"].removesuffix(frame.after) for each in examples]
        asked = _CLOSING_QUESTION.search(common_suffix(prompts))
        return frame.but(after=asked[0] + frame.after) if asked else frame

    def _in_row(self, row: Row, conventions: Conventions) -> RowSolution | None:
        example, parts = row.example, None
        if example.kind == "graded":
            if set(variables_of(self._template)).intersection(_copies_of_solution(example)):
                parts = example.fields["question"], example.fields["solution"]
        elif conventions.frame and _is_ready_made(example):
            parts = _parts(conventions.frame, example.messages[-2]["content"])
        return RowSolution(row, example, conventions, *parts) if parts else None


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
