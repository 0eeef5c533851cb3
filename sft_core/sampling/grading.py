"""Grading samples, and the rows that they become.

A *solution* is a sample with its final answer and its outcome. The cached work writes them as JSON
Lines, which are read like any other data. A *batch* is one generator's samples for one problem. The
lines and outcomes of a batch that an earlier output has graded are copied from there.
"""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import numpy as np
import pandas as pd
import xxhash
from numpy.typing import NDArray

from sft_core.base.frozen import Frozen
from sft_core.config.settings.data import Keep, SampleSettings
from sft_core.data.example import stable_hash, with_think_tags
from sft_core.data.pinning import FilePin, Pin, Side
from sft_core.data.problems import Problem, read_problem_table
from sft_core.data.reasoning import Markup, split
from sft_core.data.reuse import NEW, Reuse
from sft_core.data.source import Source
from sft_core.data.tables import TableReader, read_blocks, tuples_in
from sft_core.grading.answers import stated_answer
from sft_core.grading.grader import OUTCOMES, Grader, Outcome, grading_version
from sft_core.operations.progress import Meter
from sft_core.reports.sections import without_middle
from sft_core.sampling.solver import SAMPLE_TABLE, read_markup
from sft_core.sampling.stats import GradedSamples, GradeStats
from sft_core.store import Output, Part, Work
from sft_core.store.samples import Sample
from sft_core.text.chat_template import CLOSE_THINK

log = logging.getLogger(__name__)

UNUSED, EXAMPLES = "unused.jsonl", "examples.json"

_FILES: dict[Side, str] = {"train": "solutions.jsonl", "holdout": "validation.jsonl"}
_LINE_FILES = (*_FILES.values(), UNUSED)
_RESULTS, _HASHES, _BATCHES = "results.parquet", "hashes.npy", "batches.npy"
_COPY_BYTES = 8 << 20
# Enough to keep every grading process busy, and few enough to fit in memory at any length.
_PROBLEMS_AT_ONCE = 128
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
            by_line=True,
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
    version = grading_version("sampling/grading.py", "sampling/stats.py", "data/reuse.py")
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
    batches = _Batches(settings, problems, list(samples.values()))
    reuse = Reuse(batches.hashes, earlier, _HASHES)
    new = np.flatnonzero(reuse.is_new)
    meter = Meter("Grading the samples", total := batches.tokens.size)
    if reused := total - len(new) * settings.samples:
        log.info(f"{reused:,} of {total:,} samples were graded before, and are reused")
    with Grader(earlier) as grader, _BatchWriter(output, settings, len(reuse.hashes)) as writer:
        graded = grade_solutions(batches.attempted(new), batches.finder, grader)
        for run, index, start in reuse.stretches():
            if index != NEW:
                writer.copy(earlier[index], start, run.stop - run.start)
                continue
            for problem, solutions in islice(graded, run.stop - run.start):
                writer.add(problem, solutions, grader.can_read(problem.answer))
                meter.update(writer.count * settings.samples)
        grader.save(output, keeps_earlier=bool(reused))
    reuse.save(output)
    meter.report(total)

    outcomes = writer.batches["outcomes"].reshape(batches.tokens.shape)
    found = GradedSamples(settings.generators, outcomes, batches.tokens)
    results = pd.read_parquet(problems, columns=["hash", "group"]).assign(
        is_readable=writer.batches["is_readable"][:: len(settings.generators)],
        pass_rate=found.share("right"),
        ungradable=found.share("ungradable"),
        cut_off=found.share("cut_off"),
        mean_tokens=found.tokens.mean(axis=(1, 2)),
    )
    results.rename(columns={"hash": "question"}).to_parquet(output / _RESULTS, index=False)
    examples = {each: list(_examples(batches, found.are(each))) for each in OUTCOMES}
    (output / EXAMPLES).write_text(json.dumps(examples))
    return found.stats(settings.rows.keep)


class _Batches:
    """Those to grade, numbered problem by problem, and within one in the generators' order."""

    def __init__(self, settings: GradeSettings, problems: Path, samples: Sequence[Path]) -> None:
        self._settings, self._problems = settings, TableReader(problems)
        self._samples = [TableReader(folder / SAMPLE_TABLE) for folder in samples]
        markups = dict(zip(settings.generators, map(read_markup, samples), strict=True))
        self.finder = AnswerFinder(markups, settings.stops_after_reasoning)

        asked = np.fromiter(map(stable_hash, read_problem_table(problems)), np.uint64)
        shape, hashes, tokens = (len(asked), settings.samples), [], []
        for name, folder in zip(settings.generators, samples, strict=True):
            how = (
                settings.but(generators=(name,)).model_dump_json(),
                markups[name].model_dump_json(),
            )
            own, lengths = (each.reshape(shape) for each in _hashes_and_lengths(folder))
            digest = partial(xxhash.xxh3_64_intdigest, seed=stable_hash(how))
            hashes.append(np.fromiter(map(digest, np.column_stack([asked, own])), np.uint64))
            tokens.append(lengths)
        self.hashes = np.stack(hashes, axis=1).ravel()
        """For each batch, of all that its lines and outcomes depend on."""
        self.tokens: NDArray[Any] = np.stack(tokens, axis=1)

    def attempted(self, numbers: NDArray[np.intp]) -> Iterator[Attempted]:
        names, count = self._settings.generators, self._settings.samples
        problems, generators = np.divmod(numbers, len(names))
        streams = [
            _taken(table, (problems[generators == at, None] * count + np.arange(count)).ravel())
            for at, table in enumerate(self._samples)
        ]
        for problem, at in zip(_taken(self._problems, problems), generators, strict=True):
            yield Problem(*problem), {names[at]: [Sample(*it) for it in islice(streams[at], count)]}


class _BatchWriter(ExitStack):
    """Writes the lines of each batch in turn, and in `_BATCHES` what it takes to copy them."""

    def __init__(self, output: Path, settings: GradeSettings, count: int) -> None:
        super().__init__()
        self._shape, self.count = settings.rows, 0
        self._files = {name: self.enter_context((output / name).open("wb")) for name in _LINE_FILES}
        fields = [("bytes", "<i8", (len(_LINE_FILES),)), ("outcomes", "i1", (settings.samples,))]
        self.batches = np.zeros(count, [*fields, ("is_readable", "?")])
        self._stored = cache(_stored_batches)
        self.callback(np.save, output / _BATCHES, self.batches)

    def add(self, problem: Problem, solutions: Sequence[Solution], is_readable: bool) -> None:
        sizes = dict.fromkeys(_LINE_FILES, 0)
        for solution in solutions:
            line = json.dumps(self._shape.row(problem, solution), ensure_ascii=False) + "\n"
            name = _FILES[cast(Side, problem.side)] if self._shape.takes(solution) else UNUSED
            sizes[name] += self._files[name].write(line.encode())
        outcomes = [OUTCOMES.index(each.outcome) for each in solutions]
        self.batches[self.count] = list(sizes.values()), outcomes, is_readable
        self.count += 1

    def copy(self, folder: Path, first: int, count: int) -> None:
        batches, starts = self._stored(folder)
        for name, start, end in zip(_LINE_FILES, *starts[[first, first + count]], strict=True):
            with (folder / name).open("rb") as lines:
                lines.seek(start)
                for at in range(start, end, _COPY_BYTES):
                    self._files[name].write(lines.read(min(_COPY_BYTES, end - at)))
        self.batches[self.count :][:count] = batches[first:][:count]
        self.count += count


def _stored_batches(folder: Path) -> tuple[NDArray, NDArray[np.int64]]:
    """With the place at which each starts in each file, and then the files' ends."""
    batches = np.load(folder / _BATCHES)
    return batches, np.pad(batches["bytes"].cumsum(axis=0), ((1, 0), (0, 0)))


def _hashes_and_lengths(samples: Path) -> tuple[NDArray[np.uint64], NDArray[np.int32]]:
    hashes, lengths = [np.empty(0, np.uint64)], [np.empty(0, np.int32)]
    for _, block in read_blocks(samples / SAMPLE_TABLE):
        lengths.append(block["tokens"].to_numpy())
        seeds = (2 * lengths[-1] + block["cut_off"].to_numpy()).tolist()
        texts = block["text"].cast("binary").to_pylist()
        hashes.append(np.fromiter(map(xxhash.xxh3_64_intdigest, texts, seeds), np.uint64))
    return np.concatenate(hashes), np.concatenate(lengths)


def _taken(table: TableReader, positions: NDArray[np.intp]) -> Iterator[tuple[Any, ...]]:
    return chain.from_iterable(map(tuples_in, table.take(positions)))


def _examples(batches: _Batches, has_outcome: NDArray[np.bool_]) -> Iterator[dict[str, str | None]]:
    """One each of the first problems that have such a sample."""
    for number in np.flatnonzero(has_outcome.any(axis=(1, 2)))[:_EXAMPLES_OF_AN_OUTCOME]:
        generator, place = np.argwhere(has_outcome[number])[-1]
        [(problem, own)] = batches.attempted(np.array([number * has_outcome.shape[1] + generator]))
        [(name, samples)] = own.items()
        solution = batches.finder.solution(name, samples[place])
        yield {
            "question": without_middle(problem.question, 400),
            f"solution by {name}": without_middle(solution.sample.text, 600),
            "its answer": solution.final_answer,
            "the reference": without_middle(problem.answer, 200),
        }


def _with_outcome(solution: Solution, outcome: Outcome) -> Solution:
    return solution if solution.sample.cut_off else solution._replace(outcome=outcome)
