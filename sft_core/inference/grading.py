"""Grading solutions with math-verify. It runs in a worker, because its timeout uses SIGALRM, which
Prefect uses too, and which works only in a main thread."""

from pathlib import Path

from sft_core.base.digests import source_version
from sft_core.base.frozen import Frozen
from sft_core.host.workers import Worker, run_workers
from sft_core.store import Figures, Part, Work


class GradingJob(Frozen):
    solutions: Path
    answers: Path
    output: Path


def grade_work(solutions: Part, answers: Part) -> Work:
    version = source_version(("inference/grading*.py",), ("math-verify",))
    return Work("grade", version, _grade, Frozen(), {"solutions": solutions, "answers": answers})


def _grade(_settings: Frozen, output: Path, solutions: Path, answers: Path) -> Figures:
    job = GradingJob(solutions=solutions, answers=answers, output=output)
    worker = Worker(["-m", "sft_core.inference.grading_worker"], job, {})
    return run_workers([worker], output.parent)[0]
