"""Grades solutions with math-verify, in a worker: it times itself out with SIGALRM, as Prefect
does, and only in a main thread."""

from pathlib import Path

from sft_core.base.frozen import Frozen
from sft_core.host.workers import Worker, run_workers
from sft_core.store.outputs import Figures


class GradingJob(Frozen):
    solutions: Path
    answers: Path
    output: Path


def grade(_settings: Frozen, output: Path, **inputs: Path) -> Figures:
    worker = Worker(
        ["-m", "sft_core.inference.grading_worker"], GradingJob(output=output, **inputs), {}
    )
    return run_workers([worker], output.parent)[0]
