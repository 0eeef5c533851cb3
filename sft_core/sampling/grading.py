"""Grading samples, and the rows that they become.

A *solution* is a sample with its final answer and its outcome. The cached work writes them as JSON
Lines, which are read like any other data.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from sft_core.base.frozen import Frozen
from sft_core.config.settings.data import Keep, SampleSettings
from sft_core.data.example import with_think_tags
from sft_core.data.pinning import FilePin, Pin, Side
from sft_core.data.problems import Problem, read_problem_table
from sft_core.data.reasoning import Markup, split
from sft_core.data.source import Source
from sft_core.data.tables import TableWriter, count_rows
from sft_core.grading.answers import stated_answer
from sft_core.grading.grader import OUTCOMES, Grader, Outcome, grading_version
from sft_core.metrics.classification import auroc
from sft_core.operations.progress import Meter
from sft_core.reports.sections import without_middle
from sft_core.sampling.solver import read_markup, read_samples
from sft_core.store import Output, Part, Stats, Work
from sft_core.store.samples import Sample
from sft_core.text.chat_template import CLOSE_THINK

UNUSED, EXAMPLES = "unused.jsonl", "examples.json"

_FILES: dict[Side, str] = {"train": "solutions.jsonl", "holdout": "validation.jsonl"}
_RESULTS = "results.parquet"
_RESULT_SCHEMA = pa.schema(
    {"question": "uint64", "group": "uint64", "is_readable": "bool"}
    | dict.fromkeys(("pass_rate", "ungradable", "cut_off", "mean_tokens"), "float64")
)
# Enough to keep every grading process busy, and few enough to fit in memory at any length.
_PROBLEMS_AT_ONCE = 128
_PASS_RATES = ("none right", "up to 25%", "up to 50%", "up to 75%", "below 100%", "all right")
_EXAMPLES_OF_AN_OUTCOME = 2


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


class GradeSettings(Frozen):
    generators: tuple[str, ...]
    samples: int
    rows: RowShape
    stops_after_reasoning: bool


class LengthSpread(Stats):
    p10: int
    median: int
    p90: int
    mean: float


class Shortcuts(Stats):
    """The AUROC of a verifier that saw only a solution's length, or only its generator. Nothing is
    set if the solutions to train on lack a label."""

    length: float = 0.5
    generator: float = 0.5
    rarer_label: int = 0
    """How many solutions have it."""


class GradeStats(Stats):
    problems: int
    mixed_problems: int
    """Those with both a right and a wrong solution."""
    samples: int
    right: int
    wrong: int
    cut_off: int
    no_answer: int
    ungradable: int
    by_generator: dict[str, dict[Outcome, int]]
    pass_rates: dict[str, int]
    """How many problems are in each range."""
    tokens: dict[str, LengthSpread]
    """Of the right solutions, and of the wrong ones."""
    shortcuts: Shortcuts

    def count(self, outcome: Outcome) -> int:
        return getattr(self, outcome)


def grade_samples_work(
    problems: Part,
    samples: Mapping[str, Part],
    per_problem: int,
    rows: RowShape,
    stops_after_reasoning: bool = False,
) -> Work:
    """`samples` has each generator's, by its name. Each wrote `per_problem` for every problem."""
    settings = GradeSettings(
        generators=tuple(samples),
        samples=per_problem,
        rows=rows,
        stops_after_reasoning=stops_after_reasoning,
    )
    inputs = {"problems": problems} | {f"samples_{n}": p for n, p in enumerate(samples.values())}
    version = grading_version("sampling/grading.py")
    return Work("grade", version, _grade, settings, inputs, builds_on=lambda _earlier, _now: True)


def row_files(graded: Output) -> tuple[FilePin, ...]:
    """The files with the rows. There is a second if the problems have a validation split."""
    entries = {side: graded.manifest.files.get(name) for side, name in _FILES.items()}
    return tuple(
        FilePin(
            location=str(graded.folder / _FILES[side]), size=it.size, digest=it.digest, side=side
        )
        for side, it in entries.items()
        if it and it.size
    )


def problem_results(graded: Output) -> pd.DataFrame:
    """For each problem, its group, whether its reference can be read, and its samples' means."""
    return pd.read_parquet(graded.folder / _RESULTS).set_index("question")


def pass_rates(graded: Output) -> pd.DataFrame:
    """For each problem, its group and the share of its samples that are right."""
    return problem_results(graded)[["group", "pass_rate"]]


def grade_solutions(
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


def _grade(
    settings: GradeSettings, output: Path, problems: Path, earlier: Sequence[Path], **samples: Path
) -> GradeStats:
    shape, counts = settings.rows, _Counts(settings.generators, settings.rows.keep)
    meter = Meter("Grading the problems", count := count_rows(problems))
    markups = dict(zip(settings.generators, map(read_markup, samples.values()), strict=True))
    finder = AnswerFinder(markups, settings.stops_after_reasoning)
    with ExitStack() as stack:
        grader = stack.enter_context(Grader(earlier))
        results = stack.enter_context(TableWriter(output / _RESULTS, _RESULT_SCHEMA))
        files = {
            side: stack.enter_context((output / name).open("w", encoding="utf-8"))
            for side, name in (*_FILES.items(), ("unused", UNUSED))
        }
        for problem, solutions in grade_solutions(
            _attempted(settings, problems, samples), finder, grader
        ):
            for solution in solutions:
                line = json.dumps(shape.row(problem, solution), ensure_ascii=False) + "\n"
                files[problem.side if shape.takes(solution) else "unused"].write(line)
            counts.add(problem, solutions)
            is_readable = grader.can_read(problem.answer)
            results.add((problem.hash, problem.group, is_readable, *_means(solutions)))
            meter.update(results.count)
        grader.save(output)
    meter.report(count)
    (output / EXAMPLES).write_text(json.dumps(counts.examples))
    return counts.stats()


def _means(solutions: Sequence[Solution]) -> tuple[float, ...]:
    shares = (fmean(it.outcome == name for it in solutions) for name in ("ungradable", "cut_off"))
    return _pass_rate(solutions), *shares, fmean(each.sample.tokens for each in solutions)


def _attempted(
    settings: GradeSettings, problems: Path, samples: Mapping[str, Path]
) -> Iterator[Attempted]:
    streams = dict(zip(settings.generators, map(read_samples, samples.values()), strict=True))
    for problem in read_problem_table(problems):
        yield (
            problem,
            {name: list(islice(each, settings.samples)) for name, each in streams.items()},
        )


def _pass_rate(solutions: Sequence[Solution]) -> float:
    """The share that are right, of all five outcomes."""
    return sum(each.outcome == "right" for each in solutions) / len(solutions)


def _with_outcome(solution: Solution, outcome: Outcome) -> Solution:
    return solution if solution.sample.cut_off else solution._replace(outcome=outcome)


class _Counts:
    """Counts a source's graded samples in passing, in constant memory."""

    def __init__(self, generators: Sequence[str], keep: Keep) -> None:
        self._keep = keep
        self._outcomes = {name: Counter[Outcome]() for name in generators}
        self._pass_rates = dict.fromkeys(_PASS_RATES, 0)
        self._mixed = 0
        self._lengths = {outcome: Counter[int]() for outcome in ("right", "wrong")}
        self._trainable = Counter[tuple[str, str, int]]()
        """The solutions of the problems that `keep` trains on, by outcome, generator and length."""
        self.examples: dict[str, list[dict[str, str | None]]] = {each: [] for each in OUTCOMES}

    def add(self, problem: Problem, solutions: Sequence[Solution]) -> None:
        rate, outcomes = _pass_rate(solutions), {each.outcome: each for each in solutions}
        self._pass_rates[_PASS_RATES[-1 if rate == 1 else int(np.ceil(4 * rate))]] += 1
        self._mixed += (is_mixed := outcomes.keys() >= {"right", "wrong"})
        for generator, sample, _, outcome in solutions:
            self._outcomes[generator][outcome] += 1
            if outcome in self._lengths:
                self._lengths[outcome][sample.tokens] += 1
                if self._keep == "all" or (self._keep == "mixed" and is_mixed):
                    self._trainable[outcome, generator, sample.tokens] += 1
        for outcome, each in outcomes.items():
            if len(self.examples[outcome]) < _EXAMPLES_OF_AN_OUTCOME:
                example = {
                    "question": without_middle(problem.question, 400),
                    f"solution by {each.generator}": without_middle(each.sample.text, 600),
                    "its answer": each.final_answer,
                    "the reference": without_middle(problem.answer, 200),
                }
                self.examples[outcome].append(example)

    def stats(self) -> GradeStats:
        total = sum(self._outcomes.values(), Counter[Outcome]())
        return GradeStats(
            problems=sum(self._pass_rates.values()),
            mixed_problems=self._mixed,
            samples=total.total(),
            right=total["right"],
            wrong=total["wrong"],
            cut_off=total["cut_off"],
            no_answer=total["no_answer"],
            ungradable=total["ungradable"],
            by_generator={
                name: {outcome: counts[outcome] for outcome in OUTCOMES}
                for name, counts in self._outcomes.items()
            },
            pass_rates=self._pass_rates,
            tokens={outcome: _spread(each) for outcome, each in self._lengths.items() if each},
            shortcuts=self._shortcuts(),
        )

    def _shortcuts(self) -> Shortcuts:
        by_length = {outcome: Counter[float]() for outcome in self._lengths}
        by_name = {outcome: Counter[str]() for outcome in self._lengths}
        for (outcome, generator, tokens), count in self._trainable.items():
            by_length[outcome][tokens] += count
            by_name[outcome][generator] += count
        if not all(by_name.values()):
            return Shortcuts()
        by_rate = {outcome: Counter[float]() for outcome in self._lengths}
        for outcome, counts in by_name.items():
            for name, count in counts.items():
                right, wrong = by_name["right"][name], by_name["wrong"][name]
                by_rate[outcome][right / (right + wrong)] += count
        return Shortcuts(
            length=_auroc(**by_length),
            generator=_auroc(**by_rate),
            rarer_label=min(each.total() for each in by_name.values()),
        )


def _auroc(right: Counter[float], wrong: Counter[float]) -> float:
    """From how often each value occurs among the right solutions, and among the wrong ones."""
    values = list(right | wrong)
    return auroc(values, [right[each] for each in values], [wrong[each] for each in values])


def _spread(lengths: Counter[int]) -> LengthSpread:
    values = sorted(lengths)
    counts = [lengths[value] for value in values]
    places = np.searchsorted(np.cumsum(counts), np.array([0.1, 0.5, 0.9]) * sum(counts))
    p10, median, p90 = (values[at] for at in places)
    return LengthSpread(p10=p10, median=median, p90=p90, mean=fmean(values, counts))
