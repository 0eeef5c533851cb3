"""`Grader`: says whether solutions are right, for the rows of `sample` and for the pass rate.

Each kind is a module of this package, and choice.py picks one for a recipe.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Self, get_args

from sft_core.base.errors import BadInput
from sft_core.config.settings.data import GraderKind
from sft_core.data.problem_format import Problem
from sft_core.host.hardware import cores
from sft_core.operations.progress import Meter
from sft_core.store import Home, Stats
from sft_core.store.samples import BANK, Sample, SampleBank, opened_bank, prompt_key

Outcome = Literal["right", "wrong", "cut_off", "no_answer", "ungradable"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)

_MOST_PROCESSES = 16
_SECONDS_BETWEEN_SAVES = 0.5
# A new grader that hangs on this many solutions, and grades none, is not given the rest.
_MOST_HANGS = 32


class Attempt(NamedTuple):
    response: str
    """What a sample says after its reasoning. It is not empty."""
    problem: Problem


class Grade(NamedTuple):
    outcome: Outcome
    final_answer: str | None = None
    note: str = ""
    """Why, such as the test that failed, or the end of a judge's reply."""
    is_fault: bool = False
    """Whether the grader has failed. The sample is then ungradable, and that is not stored."""

    @classmethod
    def of_fault(cls, note: str) -> Self:
        return cls("ungradable", note=note, is_fault=True)


class Agreement(Stats):
    """A judge's verdicts beside what the data says, on the solutions that both decide."""

    solutions: int
    accepts_wrong: int
    rejects_right: int

    @property
    def share(self) -> float:
        return 1 - (self.accepts_wrong + self.rejects_right) / self.solutions


class Grader(ExitStack, ABC):
    """It holds nothing until it is opened: `with grader.open(): grader.grade(attempts)`."""

    kind: ClassVar[GraderKind]
    key: str = ""
    """A digest of all that decides its grades, besides sft's own code."""
    bank: str | None = None
    """The key of the bank that has them, if it stores them."""

    def check(self) -> None:
        """Raise now, before anything is sampled, if it could not grade."""

    def open(self, earlier: Sequence[Path] = (), stored_only: bool = False) -> Self:
        """`earlier` are outputs in which it has `save`d. With `stored_only`, a solution whose grade
        would have to be made and stored is ungradable."""
        return self

    @abstractmethod
    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]: ...

    def can_grade(self, problem: Problem) -> bool:
        """Whether any solution to it could be shown wrong."""
        return True

    def save(self, output: Path, keeps_earlier: bool) -> None:
        """Leave what would spare the next one some work."""

    def agreement(self, attempts: Iterable[Attempt]) -> dict[str, Agreement]:
        """For a grader that may err: with each thing in the data that also grades these."""
        return {}


class Ungraded(Grader):
    """`grader: none`: every finished sample is kept."""

    kind = "none"

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        return [Grade("right")] * len(attempts)


class StoringGrader(Grader):
    """Each grade goes into a bank as soon as it is made, and is never made again."""

    bank: str

    def __init__(self, home: Home, section: str) -> None:
        super().__init__()
        self._home, self._section = home, section

    @abstractmethod
    def _content(self, attempt: Attempt) -> str | Grade:
        """All of it that its grade depends on, or the grade if that takes no work."""

    @abstractmethod
    def _make(self, contents: Mapping[int, str], bank: SampleBank) -> dict[int, Grade]:
        """Store a grade under each key. Returns the faults, which are not stored."""

    @abstractmethod
    def _read(self, stored: Sample, attempt: Attempt) -> Grade: ...

    def open(self, earlier: Sequence[Path] = (), stored_only: bool = False) -> Self:
        file, self._stored_only = self._home.samples(self.bank) / BANK, stored_only
        if not stored_only:  # Or two runs would both pay for the solutions that they share.
            self.enter_context(self._home.lock(self.bank, "another run to finish grading"))
        is_empty = stored_only and not file.exists()
        self._bank = self.enter_context(opened_bank(None if is_empty else file))
        self._bank.check()
        return self

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        contents = list(map(self._content, attempts))
        missing = dict(self._missing(contents))
        if self._stored_only:
            unstored = dict.fromkeys(missing, Grade("ungradable"))
        else:
            unstored = self._make(missing, self._bank) if missing else {}

        def grade_of(content: str, attempt: Attempt) -> Grade:
            key = prompt_key(content)
            return unstored.get(key) or self._read(self._bank.first(key, 1)[0], attempt)

        pairs = zip(contents, attempts, strict=True)
        return [it if isinstance(it, Grade) else grade_of(it, attempt) for it, attempt in pairs]

    def count_missing(self, attempts: Iterable[Attempt]) -> int:
        """How many grades these would take."""
        return len({key for key, _ in self._missing(map(self._content, attempts))})

    def _missing(self, contents: Iterable[str | Grade]) -> Iterator[tuple[int, str]]:
        keyed = ((prompt_key(each), each) for each in contents if isinstance(each, str))
        return ((key, content) for key, content in keyed if self._bank.missing(key, (0,)))


class ProcessGrader(StoringGrader):
    """Grades each solution in a process on this host, one on each core."""

    _hangs = 0

    @abstractmethod
    def _run(self, content: str) -> Grade:
        """Called on several threads. It raises `TimeoutError` if the grader itself hangs."""

    def open(self, earlier: Sequence[Path] = (), stored_only: bool = False) -> Self:
        super().open(earlier, stored_only)
        self._threads = thread_for_each_core()
        self.callback(self._threads.shutdown, cancel_futures=True)
        return self

    def _make(self, contents: Mapping[int, str], bank: SampleBank) -> dict[int, Grade]:
        running = {self._threads.submit(self._run, it): key for key, it in contents.items()}
        meter, faults = Meter("Grading these solutions", len(contents)), dict[int, Grade]()
        while running:
            done = wait(running, _SECONDS_BETWEEN_SAVES).done
            grades = {running.pop(future): self._result(future, bank) for future in done}
            faults |= {key: it for key, it in grades.items() if it.is_fault}
            bank.add(
                Sample(key, 0, json.dumps([it.outcome, it.note]), 0, False)
                for key, it in grades.items()
                if not it.is_fault
            )
            meter.update(len(contents) - len(running))
        return faults

    def _result(self, future: Future[Grade], bank: SampleBank) -> Grade:
        try:
            return future.result()
        except TimeoutError as hang:
            self._hangs += 1
            if self._hangs >= _MOST_HANGS and not len(bank):
                raise BadInput(f"{self._section}.grader has graded nothing: {hang}") from None
            return Grade.of_fault(str(hang))

    def _read(self, stored: Sample, attempt: Attempt) -> Grade:
        outcome, note = json.loads(stored.text)
        return Grade(outcome, note=note)


def thread_for_each_core() -> ThreadPoolExecutor:
    """For threads that each wait for a process."""
    return ThreadPoolExecutor(min(cores(), _MOST_PROCESSES))
