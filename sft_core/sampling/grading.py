"""Grading a source's samples, as cached work. It writes JSON Lines, read like any other data."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from statistics import fmean

import pandas as pd
import pyarrow as pa

from sft_core.base.frozen import Frozen
from sft_core.data.pinning import FilePin, Side
from sft_core.data.problem_table import read_problem_table
from sft_core.data.tables import TableWriter, count_rows
from sft_core.grading.grader import Grader, grading_version
from sft_core.operations.meter import Meter
from sft_core.sampling.solutions import (
    AnswerFinder,
    Attempted,
    RowShape,
    Solution,
    graded,
    pass_rate,
)
from sft_core.sampling.solver import read_markup, read_samples
from sft_core.sampling.tally import Tally
from sft_core.store import Figures, Output, Part, Work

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
    version = grading_version("sampling/grading.py", "sampling/solutions.py", "sampling/tally.py")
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
    shape, tally = settings.rows, Tally(settings.generators, settings.rows.keep)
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
