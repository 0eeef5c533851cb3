"""The grade step's work. It writes the solutions as JSON Lines, which are read like any other data.

A *batch* is one generator's samples for one problem. The lines and outcomes of a batch that an
earlier output has graded are copied from there.
"""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import xxhash
from numpy.typing import NDArray

from sft_core.base.errors import BadInput
from sft_core.base.frozen import Frozen
from sft_core.config.settings.data import GraderKind
from sft_core.data.example import stable_hash
from sft_core.data.pinning import FilePin, Side
from sft_core.data.problem_format import Problem
from sft_core.data.problems import read_problem_table
from sft_core.data.reuse import NEW, Reuse
from sft_core.data.tables import TableReader, read_blocks, tuples_in
from sft_core.grading.comparer import grading_version
from sft_core.grading.grader import OUTCOMES, Grader, Outcome
from sft_core.operations.progress import Meter
from sft_core.reports.sections import without_middle
from sft_core.sampling.rows import (
    AnswerFinder,
    Attempted,
    Line,
    RowShape,
    Solution,
    grade_solutions,
)
from sft_core.sampling.solver import SAMPLE_TABLE, read_markup
from sft_core.sampling.stats import GradedSamples, GradeStats
from sft_core.store import Output, Part, Work
from sft_core.store.outputs import KeyParts
from sft_core.store.samples import Sample

log = logging.getLogger(__name__)

UNUSED, EXAMPLES = "unused.jsonl", "examples.json"

_FILES: dict[Side, str] = {"train": "solutions.jsonl", "holdout": "validation.jsonl"}
_PAIRS: dict[Side, str] = {"train": "pairs.jsonl", "holdout": "validation_pairs.jsonl"}
_SOURCES = ("sampling/grading.py", "sampling/rows.py", "sampling/stats.py", "data/reuse.py")
_LINE_FILES = (*_FILES.values(), UNUSED)
_RESULTS, _HASHES, _BATCHES = "results.parquet", "hashes.npy", "batches.npy"
_COPY_BYTES = 8 << 20
# On fewer new samples than this, a grader's faults may be those of one odd problem.
_ENOUGH_TO_BLAME = 64
_EXAMPLES_OF_AN_OUTCOME = 2


class GradeSettings(Frozen):
    generators: tuple[str, ...]
    samples: int
    rows: RowShape
    grader: tuple[GraderKind, str]
    """Its kind and its key."""
    stops_after_reasoning: bool
    with_agreement: bool


def grade_samples_work(
    problems: Part,
    samples: Mapping[str, Part],
    per_problem: int,
    grader: Grader,
    rows: RowShape | None = None,
    stops_after_reasoning: bool = False,
) -> Work:
    """`samples` has each generator's, by its name. Each wrote `per_problem` for every problem.
    Without `rows`, only the pass rates are wanted."""
    settings = GradeSettings(
        generators=tuple(samples),
        samples=per_problem,
        rows=rows or RowShape(keep="all"),
        grader=(grader.kind, grader.key),
        stops_after_reasoning=stops_after_reasoning,
        with_agreement=bool(rows),
    )
    inputs = {"problems": problems} | {f"samples_{n}": p for n, p in enumerate(samples.values())}
    work = Work("grade", grading_version(*_SOURCES), _grade, settings, inputs, {"grader": grader})
    return replace(work, builds_on=_has_same_grader, bank=grader.bank)


def _has_same_grader(earlier: KeyParts, now: KeyParts) -> bool:
    return earlier.settings["grader"] == now.settings["grader"]


def row_files(graded: Output) -> tuple[FilePin, ...]:
    """The files with the rows. There is a second if the problems have a validation split."""
    stored = graded.manifest.files
    names = _PAIRS if _PAIRS["train"] in stored else _FILES
    return tuple(
        FilePin(location=str(graded.folder / name), size=it.size, digest=it.digest, side=side)
        for side, name in names.items()
        if (it := stored.get(name)) and it.size
    )


def problem_results(graded: Output) -> pd.DataFrame:
    """For each problem, its group, whether its reference can be read, and its samples' means."""
    return pd.read_parquet(graded.folder / _RESULTS).set_index("question")


def pass_rates(graded: Output) -> pd.DataFrame:
    """For each problem, its group and the share of its samples that are right."""
    return problem_results(graded)[["group", "pass_rate"]]


def _grade(
    settings: GradeSettings,
    output: Path,
    problems: Path,
    grader: Grader,
    earlier: Sequence[Path],
    **samples: Path,
) -> GradeStats:
    batches = _Batches(settings, problems, list(samples.values()))
    reuse = Reuse(batches.hashes, earlier, _HASHES)
    new = np.flatnonzero(reuse.is_new)
    meter = Meter("Grading the samples", total := batches.tokens.size)
    if reused := total - len(new) * settings.samples:
        log.info(f"{reused:,} of {total:,} samples were graded before, and are reused")
    faults = _Faults()
    with grader.open(earlier), _BatchWriter(output, settings, len(reuse.hashes)) as writer:
        graded = grade_solutions(batches.attempted(new), batches.finder, grader)
        for run, index, start in reuse.stretches():
            if index != NEW:
                writer.copy(earlier[index], start, run.stop - run.start)
                continue
            for problem, solutions in islice(graded, run.stop - run.start):
                writer.add(problem, solutions, grader.can_grade(problem))
                faults.add(solutions)
                faults.check(among=total)
                meter.update(writer.count * settings.samples)
        faults.check(among=faults.graded + reused * (faults.graded < _ENOUGH_TO_BLAME))
        grader.save(output, keeps_earlier=bool(reused))
        compared = np.arange(len(reuse.hashes) * settings.with_agreement)
        agreement = grader.agreement(batches.finder.attempts(batches.attempted(compared)))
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
    examples = {each: list(_examples(output, writer.batches, each)) for each in OUTCOMES}
    (output / EXAMPLES).write_text(json.dumps(examples))
    more: dict[str, Any] = {"agreement": agreement} if agreement else {}
    more |= {"grader": grader.kind} if grader.kind != "answer" else {}
    more |= {"pairs": _write_pairs(output, settings.rows)} if settings.rows.keep == "pairs" else {}
    return found.stats(settings.rows.keep).but(**more)


class _Faults:
    """How often the grader itself has failed."""

    def __init__(self) -> None:
        self.graded, self._count, self._first = 0, 0, ""

    def add(self, solutions: Sequence[Solution]) -> None:
        notes = [each.grade.note for each in solutions if each.grade.is_fault]
        self.graded += sum(bool(each.response) for each in solutions)
        self._count, self._first = self._count + len(notes), self._first or next(iter(notes), "")

    def check(self, among: int) -> None:
        if 2 * self._count > among:
            raise BadInput(
                f"The grader has failed on {self._count:,} of {self.graded:,} solutions. The "
                f"samples are kept. The first error is: {self._first}"
            )


def _write_pairs(output: Path, shape: RowShape) -> int:
    """They are made anew each time, as a pair may span the batches of two generators."""
    count = 0
    for side, name in _PAIRS.items():
        with (output / _FILES[side]).open("rb") as lines, (output / name).open("wb") as pairs:
            for pair in shape.rows(map(json.loads, lines)):
                pairs.write(_as_bytes(pair))
                count += 1
    return count


def _as_bytes(line: Line) -> bytes:
    return f"{json.dumps(line, ensure_ascii=False)}\n".encode()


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
                settings.but(generators=(name,), with_agreement=False).model_dump_json(),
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
            line = _as_bytes(self._shape.line(problem, solution))
            name = _FILES[cast(Side, problem.side)] if self._shape.takes(solution) else UNUSED
            sizes[name] += self._files[name].write(line)
        outcomes = [OUTCOMES.index(each.grade.outcome) for each in solutions]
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
    batches = np.load(folder / _BATCHES)
    return batches, _starts(batches)


def _starts(batches: NDArray) -> NDArray[np.int64]:
    """The place at which each starts in each file, and then the files' ends."""
    return np.pad(batches["bytes"].cumsum(axis=0), ((1, 0), (0, 0)))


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


def _examples(output: Path, batches: NDArray, outcome: Outcome) -> Iterator[dict[str, str | None]]:
    """One each of the first problems that have such a sample."""
    starts, shown = _starts(batches), set[str]()
    for number in np.flatnonzero((batches["outcomes"] == OUTCOMES.index(outcome)).any(axis=1)):
        lines: list[Line] = []
        for name, start, end in zip(_LINE_FILES, *starts[[number, number + 1]], strict=True):
            with (output / name).open("rb") as file:
                file.seek(start)
                lines += map(json.loads, file.read(end - start).splitlines())
        line = [each for each in lines if each["outcome"] == outcome][-1]
        if line["question"] in shown:
            continue
        shown.add(line["question"])
        yield {
            "question": without_middle(line["question"], 400),
            f"solution by {line['generator']}": without_middle(line["solution"], 600),
            "its answer": line["final_answer"],
            "the reference": without_middle(line["answer"], 200) or None,
            "the grader": line.get("grader_note"),
        }
        if len(shown) == _EXAMPLES_OF_AN_OUTCOME:
            return
