"""Grading a source's samples, as cached work. It writes JSON Lines, read like any other data."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
import pyarrow as pa

from sft_core.base.frozen import Frozen
from sft_core.config.settings.data import Keep
from sft_core.data.pinning import FilePin, Side
from sft_core.data.problems import Problem, read_problem_table
from sft_core.data.tables import TableWriter, count_rows
from sft_core.grading.grader import OUTCOMES, Grader, grading_version
from sft_core.operations.progress import Meter
from sft_core.reports.sections import without_middle
from sft_core.sampling.solutions import (
    AnswerFinder,
    Attempted,
    RowShape,
    Solution,
    graded,
    pass_rate,
)
from sft_core.sampling.solver import read_markup, read_samples
from sft_core.store import Figures, Output, Part, Work

# JOINED: The figures on a source's graded samples. They are counted in passing, in constant
# JOINED: memory.

_PASS_RATES = ("none right", "up to 25%", "up to 50%", "up to 75%", "below 100%", "all right")
_EXAMPLES_OF_AN_OUTCOME = 2


class SampleStats:
    def __init__(self, generators: Sequence[str], keep: Keep) -> None:
        self._keep = keep
        self._outcomes = {name: Counter[str]() for name in generators}
        self._pass_rates = dict.fromkeys(_PASS_RATES, 0)
        self._mixed = 0
        self._lengths = {outcome: Counter[float]() for outcome in ("right", "wrong")}
        self._trainable = Counter[tuple[str, str, int]]()
        """The solutions of the problems that `keep` trains on, by outcome, generator and length."""
        self.examples: dict[str, list[dict[str, str | None]]] = {each: [] for each in OUTCOMES}

    def add(self, problem: Problem, solutions: Sequence[Solution]) -> None:
        rate, outcomes = pass_rate(solutions), {each.outcome: each for each in solutions}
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

    @property
    def figures(self) -> Figures:
        total = sum(self._outcomes.values(), Counter[str]())
        return {
            "problems": sum(self._pass_rates.values()),
            "mixed_problems": self._mixed,
            "samples": total.total(),
            **{outcome: total[outcome] for outcome in OUTCOMES},
            "by_generator": {
                name: {outcome: counts[outcome] for outcome in OUTCOMES}
                for name, counts in self._outcomes.items()
            },
            "pass_rates": self._pass_rates,
            "tokens": {outcome: _spread(each) for outcome, each in self._lengths.items() if each},
            "shortcuts": self._shortcuts(),
        }

    def _shortcuts(self) -> Figures:
        """The AUROC of a verifier that saw only a solution's length, or only its generator."""
        by_length = {outcome: Counter[float]() for outcome in self._lengths}
        by_name = {outcome: Counter[str]() for outcome in self._lengths}
        for (outcome, generator, tokens), count in self._trainable.items():
            by_length[outcome][tokens] += count
            by_name[outcome][generator] += count
        if not all(by_name.values()):
            return {}
        by_rate = {outcome: Counter[float]() for outcome in self._lengths}
        for outcome, counts in by_name.items():
            for name, count in counts.items():
                right, wrong = by_name["right"][name], by_name["wrong"][name]
                by_rate[outcome][right / (right + wrong)] += count
        return {
            "length": _auroc(**by_length),
            "generator": _auroc(**by_rate),
            "rarer_label": min(each.total() for each in by_name.values()),
        }


def _auroc(right: Counter[float], wrong: Counter[float]) -> float:
    """The chance that a right solution has the higher value, given how often each value occurs."""
    wins = below = 0.0
    for value in sorted(right | wrong):
        wins += right[value] * (below + wrong[value] / 2)
        below += wrong[value]
    return wins / (right.total() * wrong.total())


def _spread(lengths: Counter[float]) -> dict[str, float]:
    values = sorted(lengths)
    counts = [lengths[value] for value in values]
    places = np.searchsorted(np.cumsum(counts), np.array([0.1, 0.5, 0.9]) * sum(counts))
    deciles = {name: values[at] for name, at in zip(("p10", "median", "p90"), places, strict=True)}
    return deciles | {"mean": fmean(values, counts)}


UNUSED, EXAMPLES = "unused.jsonl", "examples.json"

_FILES: dict[Side, str] = {"train": "solutions.jsonl", "holdout": "validation.jsonl"}
_RESULTS = "results.parquet"
_RESULT_SCHEMA = pa.schema(
    {"question": "uint64", "group": "uint64", "is_readable": "bool"}
    | dict.fromkeys(("pass_rate", "ungradable", "cut_off", "mean_tokens"), "float64")
)


class GradeSettings(Frozen):
    generators: tuple[str, ...]
    samples: int
    rows: RowShape
    stops_after_reasoning: bool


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
    version = grading_version("sampling/grading.py", "sampling/solutions.py")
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


def _grade(
    settings: GradeSettings, output: Path, problems: Path, earlier: Sequence[Path], **samples: Path
) -> Figures:
    shape, tally = settings.rows, SampleStats(settings.generators, settings.rows.keep)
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
        for problem, solutions in graded(_attempted(settings, problems, samples), finder, grader):
            for solution in solutions:
                line = json.dumps(shape.row(problem, solution), ensure_ascii=False) + "\n"
                files[problem.side if shape.takes(solution) else "unused"].write(line)
            tally.add(problem, solutions)
            is_readable = grader.can_read(problem.answer)
            results.add((problem.hash, problem.group, is_readable, *_means(solutions)))
            meter.update(results.count)
        grader.save(output)
    meter.report(count)
    (output / EXAMPLES).write_text(json.dumps(tally.examples))
    return tally.figures


def _means(solutions: Sequence[Solution]) -> tuple[float, ...]:
    shares = (fmean(it.outcome == name for it in solutions) for name in ("ungradable", "cut_off"))
    return pass_rate(solutions), *shares, fmean(each.sample.tokens for each in solutions)


def _attempted(
    settings: GradeSettings, problems: Path, samples: Mapping[str, Path]
) -> Iterator[Attempted]:
    streams = dict(zip(settings.generators, map(read_samples, samples.values()), strict=True))
    for problem in read_problem_table(problems):
        yield (
            problem,
            {name: list(islice(each, settings.samples)) for name, each in streams.items()},
        )
