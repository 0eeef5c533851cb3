"""From samples to rows. A *solution* is a sample with its grade."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import Any, NamedTuple, Self

from sft_core.base.frozen import Frozen
from sft_core.config.settings.data import Keep, SampleSettings
from sft_core.data.example import with_think_tags
from sft_core.data.pinning import Pin
from sft_core.data.problem_format import Problem
from sft_core.data.reasoning import CLOSE_THINK, Markup, split
from sft_core.data.source import Source
from sft_core.grading.grader import Attempt, Grade, Grader
from sft_core.store.samples import Sample

# Enough to keep every grading process or a judge busy, and few enough to fit in memory.
_SAMPLES_AT_ONCE = 2048

Attempted = tuple[Problem, Mapping[str, Sequence[Sample]]]
"""A problem, and each generator's samples for it."""
Line = dict[str, Any]
"""A row, as it is written to a file."""


class Solution(NamedTuple):
    generator: str
    sample: Sample
    """With any reasoning between think tags, which is how a verifier gets it in an RL job."""
    response: str
    """The part of it to grade."""
    grade: Grade


class AnswerFinder(NamedTuple):
    markups: Mapping[str, Markup]
    """How each generator marks its reasoning."""
    stops_after_reasoning: bool = False
    """Whether a sample that ends in its reasoning has finished it. Its answer is then in there."""

    def solution(self, generator: str, sample: Sample) -> Solution:
        """It is yet to be graded if it has a `response`. One that was cut off has none: it may have
        been about to change its mind."""
        if sample.cut_off:
            return Solution(generator, sample, "", Grade("cut_off"))
        reasoning, answer, _ = split(sample.text, self.markups[generator])
        if answer not in ("", sample.text) and CLOSE_THINK not in sample.text.removesuffix(answer):
            turn = {"content": answer} | ({"reasoning": reasoning} if reasoning else {})
            sample = sample._replace(text=with_think_tags(turn)["content"])
        text = reasoning if self.stops_after_reasoning and not answer else answer
        return Solution(generator, sample, text if text.strip() else "", Grade("no_answer"))

    def solutions(self, samples: Mapping[str, Sequence[Sample]]) -> list[Solution]:
        return [self.solution(name, each) for name, own in samples.items() for each in own]

    def attempts(self, problems: Iterable[Attempted]) -> Iterator[Attempt]:
        for problem, samples in problems:
            yield from (
                Attempt(it.response, problem) for it in self.solutions(samples) if it.response
            )


def grade_solutions(
    problems: Iterable[Attempted], finder: AnswerFinder, grader: Grader
) -> Iterator[tuple[Problem, list[Solution]]]:
    waiting = ((problem, finder.solutions(samples)) for problem, samples in problems)
    for first in waiting:
        part = [first, *islice(waiting, _SAMPLES_AT_ONCE // max(len(first[1]), 8))]
        attempts = [
            Attempt(it.response, problem) for problem, own in part for it in own if it.response
        ]
        grades = iter(grader.grade(attempts))
        for problem, own in part:
            yield problem, [it._replace(grade=next(grades)) if it.response else it for it in own]


class RowShape(Frozen):
    """What a solution's row looks like: a graded one, a chat row, or half of a preference pair."""

    keep: Keep
    system: str = ""
    instruction: str = ""

    @classmethod
    def of(cls, settings: SampleSettings) -> Self:
        shape = cls(keep=settings.keep)
        prompt = {"system": settings.system, "instruction": settings.instruction}
        return shape if shape.has_labels else shape.but(**prompt)

    @property
    def has_labels(self) -> bool:
        return self.keep in ("mixed", "all")

    def takes(self, solution: Solution) -> bool:
        """Whether it goes into a row. The balance step then picks the rows to train on."""
        outcome = solution.grade.outcome
        return outcome == "right" or (outcome == "wrong" and self.keep != "right")

    def line(self, problem: Problem, solution: Solution) -> Line:
        grade = solution.grade
        line = {
            "question": problem.asked.transcript if self.has_labels else problem.question,
            "answer": problem.answer,
            "solution": solution.sample.text,
            "final_answer": grade.final_answer,
            "outcome": grade.outcome,
            "generator": solution.generator,
            "sample": solution.sample.number,
            "tokens": solution.sample.tokens,
        }
        if self.takes(solution):
            is_right = grade.outcome == "right"
            line |= {"label": is_right} if self.has_labels else self._prompt(problem)
        if grade.note:
            line["grader_note"] = grade.note
        return json.loads(problem.cells) | line

    def rows(self, lines: Iterable[Line]) -> Iterable[Line]:
        """`lines` are those of the solutions that it takes, problem by problem."""
        return _pairs(lines) if self.keep == "pairs" else lines

    def source(self, problems: Source, pins: tuple[Pin, ...]) -> Source:
        """The source that reads those rows from files, in place of the problems."""
        graded = {name: name for name in ("question", "solution", "label", "final_answer")}
        chat = {"question": "question", "prompt": "prompt", "response": "solution"}
        return problems.but(
            pins=pins,
            format="jsonl",
            encoding="utf-8",
            sheet=None,
            records=None,
            columns=graded if self.has_labels else chat,
            label=None,
            where={},
            verdict=False,
            pairs=self.keep == "pairs" or None,
            by_line=True,
        )

    def _prompt(self, problem: Problem) -> Line:
        if not problem.turns:
            return {"prompt": problem.question + self.instruction, "system": self.system}
        # Answers that came with the prompt are not the generator's, and nothing has graded them.
        turns = problem.asked.messages(self.system, self.instruction)
        context = [it | {"weight": 0} if it["role"] == "assistant" else it for it in turns]
        return {"prompt": context, "system": ""}


def _pairs(lines: Iterable[Line]) -> Iterator[Line]:
    """A problem's first right solution with its first wrong one, and so on, whoever wrote them.
    None is used twice, and more samples mostly leave the earlier pairs as they are."""
    for _, own in groupby(lines, key=lambda line: line["prompt"]):
        distinct: dict[str, Line] = {}
        for line in sorted(own, key=lambda line: line["sample"]):
            distinct.setdefault(line["solution"].strip(), line)
        right = [line for line in distinct.values() if line["outcome"] == "right"]
        wrong = [line for line in distinct.values() if line["outcome"] == "wrong"]
        for chosen, rejected in zip(right, wrong, strict=False):
            yield chosen | {"rejected": rejected["solution"], "rejected_by": rejected["generator"]}
