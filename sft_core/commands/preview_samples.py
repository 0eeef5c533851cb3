"""For `sft preview`: the rows that a source's stored samples make, or else its prompts."""

from collections.abc import Iterator
from pathlib import Path

from sft_core.config.settings.sampling import SampleSettings
from sft_core.data.problem_table import PROBLEMS, QUESTIONS, read_problem_table, read_questions
from sft_core.data.readers.records import Record
from sft_core.data.reading import FileRows
from sft_core.data.source import Source
from sft_core.grading.grader import Grader
from sft_core.sampling.solutions import AnswerFinder, Attempted, RowShape, graded
from sft_core.sampling.solver import Solver


class SampledRows(FileRows):
    """Grades the samples as they are read, so a few rows of a million come at once."""

    def __init__(
        self, source: Source, settings: SampleSettings, problems: Path, solvers: list[Solver]
    ) -> None:
        self._shape, self._problems, self._solvers = RowShape.of(settings), problems, solvers
        super().__init__(self._shape.source(source, ()), ("the samples", problems, "train"), 0)

    @property
    def unused_columns(self) -> list[str]:
        return []

    def prompts(self) -> Iterator[tuple[int, Solver, str]]:
        """Each problem's number, with what each generator is given for it."""
        for number, question in enumerate(read_questions(self._problems / QUESTIONS), start=1):
            yield from ((number, solver, solver.prompt(question)) for solver in self._solvers)

    def _records(self) -> Iterator[Record]:
        finder = AnswerFinder({each.generator.name: each.markup for each in self._solvers})
        with Grader() as grader:
            for problem, solutions in graded(self._attempted(), finder, grader):
                for solution in filter(self._shape.takes, solutions):
                    yield Record(0, self._shape.row(problem, solution))

    def _attempted(self) -> Iterator[Attempted]:
        names = [solver.generator.name for solver in self._solvers]
        stored = (solver.stored(self._problems / QUESTIONS) for solver in self._solvers)
        problems = read_problem_table(self._problems / PROBLEMS)
        for problem, *samples in zip(problems, *stored, strict=True):
            yield problem, dict(zip(names, samples, strict=True))
