"""`sft preview`: rows as the model sees them, by a run's own code, with none dropped or split."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from heapq import merge
from itertools import chain, tee, zip_longest
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tokenizers import Tokenizer

from sft_core.base.errors import Unusable
from sft_core.config.recipe import Resolved
from sft_core.config.settings.data import CRITIQUES, SampleSettings
from sft_core.data.example import Message
from sft_core.data.file_rows import FileRows, no_rows
from sft_core.data.formats.cells import plain_name
from sft_core.data.parsers.records import Record
from sft_core.data.pinning import fetch
from sft_core.data.problem_format import ProblemPrompt
from sft_core.data.problems import QUESTIONS, read_questions
from sft_core.data.row_reader import Filtered
from sft_core.data.row_stats import rejections
from sft_core.data.source import Source, errors_under, under
from sft_core.data.tables import NO_LABEL, Row, SetAside
from sft_core.grading.choice import grader_of
from sft_core.grading.grader import Grader
from sft_core.model.files import tokenizer_work
from sft_core.pipeline import pins
from sft_core.pipeline.lazy_steps import streamed, without_storing
from sft_core.pipeline.model_refs import ModelResolver
from sft_core.pipeline.steps.download import problem_tables
from sft_core.pipeline.steps.sample import solvers_of
from sft_core.sampling.critiques import checked, prompt_for
from sft_core.sampling.rows import RowShape, grade_solutions
from sft_core.sampling.solver import Solver, finder_for, stored_samples
from sft_core.store import Home
from sft_core.text.encoding import Masked
from sft_core.text.profile import load_tokenizer


class Previewed(NamedTuple):
    file: str
    row: int
    line: int | None
    label: int
    sequences: tuple[Masked, ...] = ()
    rejected: str | None = None
    rejected_answer: tuple[Masked, ...] = ()
    """For a preference pair. `sequences` have its chosen answer."""
    alternatives: tuple[Masked, ...] = ()
    """For a step verifier, the sequences that end in another step than the solution's own."""
    steps: Sequence[tuple[str, int | None]] = ()
    """For a step verifier, each with its label. One after the first wrong one has none."""
    asked: Solver | None = None
    """Set if this is a problem's prompt for that generator, as there are no sampled rows yet."""
    messages: Sequence[Message] = ()
    """That prompt, if it is for a chat API. It then has no `sequences`."""


class Preview:
    def __init__(self, home: Home, resolved: Resolved) -> None:
        self._home, self.recipe, pinned = home, resolved.recipe, pins.pin(resolved.recipe)
        generators = ModelResolver(home, resolved).pin_generators(pinned.model)
        self._pins = pinned.but(generators=generators)
        self.sources = pinned.data_source(self.recipe).members
        self._files: dict[str, list[FileRows]] = {}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._tokenizer_folder)

    def tokenizer_of(self, row: Previewed) -> Tokenizer:
        writer = row.asked.prompts.writer if row.asked else None
        return writer.tokenizer if writer else self.tokenizer

    def unused_columns(self, source: Source) -> list[str]:
        """The columns that no row read so far has used, and that no slice names."""
        sliced, files = set(map(plain_name, source.kept_columns)), self._files.get(source.name, [])
        unused = dict.fromkeys(name for file in files for name in file.unused_columns)
        return [name for name in unused if plain_name(name) not in sliced]

    def __iter__(self) -> Iterator[Previewed]:
        return chain.from_iterable(map(self.rows_of, self.sources))

    def rows_of(self, source: Source) -> Iterator[Previewed]:
        if source.name in self.recipe.data.sampling:
            return self._sampled(source)
        return self._as_seen(source, self._read(source))

    def _sampled(self, source: Source) -> Iterator[Previewed]:
        with without_storing(self._home) as do:
            problems = problem_tables(self.recipe, self._pins, do)[source.name]
            key = self.recipe.data.sample_key(source.name)
            solvers = list(solvers_of(self._home, self.recipe, self._pins, key, do))
            settings = self.recipe.data.sampling[source.name]
            grader = partial(grader_of, self._home, self.recipe.data, source.name)
            sampled = _SampledRows(source, settings, problems.folder, solvers, grader)
            self._files[source.name] = [sampled]
            unusable = (
                Previewed(it.file, it.row, it.line, NO_LABEL, rejected=it.reason)
                for it in rejections([problems])
            )
            yield from merge(
                self._rows_or_prompts(source, sampled), unusable, key=attrgetter("row")
            )

    def _rows_or_prompts(self, source: Source, sampled: "_SampledRows") -> Iterator[Previewed]:
        if first := next(rows := iter(sampled), None):
            yield from self._as_seen(source, chain([first], rows))
            return
        for number, solver, question in sampled.prompts():
            yield _as_prompt(Previewed("the problems", number, 0, NO_LABEL), solver, question)

    def _as_seen(self, source: Source, rows: Iterator[Row | SetAside]) -> Iterator[Previewed]:
        rows = chain([next(rows)], rows)  # Data that cannot be read costs no download.
        reading, files = source.steps, self._files[source.name]
        own, rows = tee(map(self._with_a_critique, rows) if self.recipe.data.critiques else rows)
        results = (result for _, result in streamed(self.recipe, self._tokenizer_folder, rows))
        for row, result in zip(own, results, strict=True):
            seen = Previewed(files[row.source].name, row.row, row.line, row.label)
            if isinstance(result, Unusable) or isinstance(row, SetAside):
                yield seen._replace(rejected=under(source.section, str(result)))
            elif reading and reading.critiques and not row.critique:
                yield self._without_a_critique(seen, row)
            else:
                yield seen._replace(
                    sequences=tuple(result.sequences[result.alternatives :]),
                    alternatives=tuple(result.sequences[: result.alternatives]),
                    rejected_answer=tuple(result.rejected),
                    steps=_labelled_steps(row) if result.by_step else (),
                )

    def _with_a_critique(self, row: Row | SetAside) -> Row | SetAside:
        """The first that a teacher has written of it, and that is kept."""
        if isinstance(row, SetAside) or row.critique:
            return row
        with suppress(Unusable):  # The template step will say why.
            asked = prompt_for(row, self.recipe.data.prompt_template)
            stored = ((it, own) for own in self._teachers for it in own.stored_for([asked]))
            found = (checked(row, it, own.markup) for samples, own in stored for it in samples)
            return next((each.row for each in found if each.outcome == "kept"), row)
        return row

    def _without_a_critique(self, seen: Previewed, row: Row) -> Previewed:
        if not self.recipe.data.critiques:
            return seen._replace(rejected="the row has no critique, so it can only be held out")
        asked = prompt_for(row, self.recipe.data.prompt_template)
        return _as_prompt(seen, self._teachers[0], asked)

    @cached_property
    def _teachers(self) -> list[Solver]:
        held = ExitStack()
        weakref.finalize(self, held.close)
        do = held.enter_context(without_storing(self._home))
        return list(solvers_of(self._home, self.recipe, self._pins, CRITIQUES, do))

    @cached_property
    def _tokenizer_folder(self) -> Path:
        work = tokenizer_work(self.recipe.model, self._pins.model, self._pins.chat_template)
        return work.do(self._home).folder / "tokenizer"

    def _read(self, source: Source) -> Iterator[Row | SetAside]:
        files = self._files[source.name] = []
        has_rows = has_kept_rows = False
        with TemporaryDirectory() as scratch, errors_under(source.section):
            for index, pinned in enumerate(fetch(source.pins, Path(scratch))):
                files.append(FileRows(source, pinned, index))
                for row in files[-1]:
                    has_rows = True
                    has_kept_rows |= isinstance(row, Row) or row.cause is not Filtered
                    yield row
            if not (has_kept_rows if source.section else has_rows):
                raise no_rows(source, {file.name: file.sample for file in files})


def _as_prompt(row: Previewed, solver: Solver, question: ProblemPrompt) -> Previewed:
    prompt = solver.prompts.prompt(question)
    sequences = () if prompt.messages else (Masked(prompt.ids, []),)
    return row._replace(asked=solver, messages=prompt.messages, sequences=sequences)


def _labelled_steps(row: Row) -> list[tuple[str, int | None]]:
    steps = row.example.steps
    labels = [1] * len(steps) if row.label else [1] * row.first_error + [0]
    return list(zip_longest(steps, labels))


class _SampledRows(FileRows):
    """The rows that a source's stored samples make. The samples are graded as they are read, so a
    few rows of a million come at once. A grader that stores its grades makes none for this."""

    def __init__(
        self,
        source: Source,
        settings: SampleSettings,
        problems: Path,
        solvers: list[Solver],
        new_grader: Callable[[], Grader],
    ) -> None:
        self._new_grader = new_grader
        self._row_shape, self._problems, self._solvers = RowShape.of(settings), problems, solvers
        super().__init__(self._row_shape.source(source, ()), ("the samples", problems, "train"), 0)

    @property
    def unused_columns(self) -> list[str]:
        return []

    def prompts(self) -> Iterator[tuple[int, Solver, ProblemPrompt]]:
        """Each problem's number and question, for each generator."""
        for number, question in enumerate(read_questions(self._problems / QUESTIONS), start=1):
            yield from ((number, solver, question) for solver in self._solvers)

    def records(self) -> Iterator[Record]:
        shape, attempted = self._row_shape, stored_samples(self._problems, self._solvers)
        with self._new_grader().open(stored_only=True) as grader:
            graded = grade_solutions(attempted, finder_for(self._solvers), grader)
            lines = (
                shape.line(problem, it) for problem, own in graded for it in own if shape.takes(it)
            )
            yield from (Record(0, row) for row in shape.rows(lines))
