"""Graded solutions, and the rows that they become."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, Self

from sft_core.base.frozen import Frozen
from sft_core.config.settings.data import Keep, SampleSettings
from sft_core.data.example import with_think_tags
from sft_core.data.pinning import Pin
from sft_core.data.problems import Problem
from sft_core.data.reasoning import Markup, split
from sft_core.data.source import Source
from sft_core.grading.answers import stated_answer
from sft_core.grading.grader import Grader, Outcome
from sft_core.store.samples import Sample
from sft_core.text.chat_template import CLOSE_THINK

# Enough to keep every grading process busy, and few enough to fit in memory at any length.
_PROBLEMS_AT_ONCE = 128


class Solution(NamedTuple):
    generator: str
    sample: Sample
    """With any reasoning between think tags, which is how a verifier gets it in an RL job."""
    final_answer: str | None
    outcome: Outcome


Attempted = tuple[Problem, Mapping[str, Sequence[Sample]]]
"""A problem, and each generator's samples for it."""


class AnswerFinder(NamedTuple):
    markups: Mapping[str, Markup]
    """How each generator marks its reasoning."""
    stops_after_reasoning: bool = False
    """Whether a sample that ends in its reasoning has finished it. Its answer is then in there."""

    def solution(self, generator: str, sample: Sample) -> Solution:
        """One that was cut off has no answer: it may have been about to change its mind."""
        if sample.cut_off:
            return Solution(generator, sample, None, "cut_off")
        reasoning, answer, _ = split(sample.text, self.markups[generator])
        if answer not in ("", sample.text) and CLOSE_THINK not in sample.text.removesuffix(answer):
            turn = {"content": answer} | ({"reasoning": reasoning} if reasoning else {})
            sample = sample._replace(text=with_think_tags(turn)["content"])
        text = reasoning if self.stops_after_reasoning and not answer else answer
        return Solution(generator, sample, stated_answer(text), "ungradable")


def graded(
    problems: Iterable[Attempted], finder: AnswerFinder, grader: Grader
) -> Iterator[tuple[Problem, list[Solution]]]:
    waiting = iter(problems)
    while part := list(islice(waiting, _PROBLEMS_AT_ONCE)):
        found = [
            (problem, [finder.solution(name, it) for name, own in samples.items() for it in own])
            for problem, samples in part
        ]
        pairs = [(it.final_answer, problem.answer) for problem, own in found for it in own]
        outcomes = iter(grader.outcomes(pairs))
        for problem, solutions in found:
            yield problem, [_with_outcome(each, next(outcomes)) for each in solutions]


def pass_rate(solutions: Sequence[Solution]) -> float:
    """The share that are right, of all five outcomes."""
    return sum(each.outcome == "right" for each in solutions) / len(solutions)


def _with_outcome(solution: Solution, outcome: Outcome) -> Solution:
    return solution if solution.sample.cut_off else solution._replace(outcome=outcome)


class RowShape(Frozen):
    """What a solution's row looks like: a graded one, or with `keep: right` a chat row."""

    keep: Keep
    system: str = ""
    instruction: str = ""

    @classmethod
    def of(cls, settings: SampleSettings) -> Self:
        if settings.keep != "right":
            return cls(keep=settings.keep)
        return cls(keep="right", system=settings.system, instruction=settings.instruction)

    def takes(self, solution: Solution) -> bool:
        """Whether it becomes a row. The balance step then picks the rows to train on."""
        return solution.outcome in (("right",) if self.keep == "right" else ("right", "wrong"))

    def row(self, problem: Problem, solution: Solution) -> dict[str, Any]:
        row = {
            "question": problem.question,
            "answer": problem.answer,
            "solution": solution.sample.text,
            "final_answer": solution.final_answer,
            "outcome": solution.outcome,
            "generator": solution.generator,
            "sample": solution.sample.number,
            "tokens": solution.sample.tokens,
        }
        if self.takes(solution) and self.keep == "right":
            row |= {"prompt": problem.question + self.instruction, "system": self.system}
        elif self.takes(solution):
            row |= {"label": solution.outcome == "right"}
        return json.loads(problem.cells) | row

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
            columns=chat if self.keep == "right" else graded,
            label=None,
            where={},
            verdict=False,
        )
