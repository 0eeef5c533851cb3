"""Running a task of EleutherAI's `lm-eval` on one model, as cached work. Needs no torch."""

from pathlib import Path

from pydantic import JsonValue

from sft_core.base.errors import Failure
from sft_core.base.frozen import Document, Frozen
from sft_core.config.settings.validation import BenchmarkSettings
from sft_core.host.child import ChildDied, call_in_child
from sft_core.inference.pool import EngineJob, EnginePool
from sft_core.model.spec import Numerics
from sft_core.store import Figures, Part, Work

# Raise this when the same model and task would get other results.
VERSION = "2"
RESULTS = "results.json"


class TaskPin(Frozen):
    """A task as it was when the run began."""

    digest: str
    """Of its documents, its configuration and code, and the version of `lm-eval`."""
    metrics: dict[str, bool]
    """For each, whether it is a mean over documents. Only that can have an interval."""


class TaskMetric(Frozen):
    value: float
    higher_is_better: bool
    by_document: list[float] | None
    """Set if `value` is a mean of numbers from 0 to 1, for which there is an interval."""


class Results(Document):
    measures: dict[str, TaskMetric]


class BenchmarkJob(EngineJob):
    name: str
    """For messages."""
    who: str
    settings: BenchmarkSettings
    pin: TaskPin
    template_options: dict[str, JsonValue]
    output: Path = Path()


class _Key(Frozen):
    model: Numerics
    task: str
    settings: dict[str, JsonValue]
    template_options: dict[str, JsonValue]


def pin_tasks(benchmarks: dict[str, BenchmarkSettings]) -> dict[str, TaskPin]:
    """Fetch each task's data. The harness is loaded in a child, as it imports torch."""
    try:
        return call_in_child("sft_core.inference.harness:pin_tasks", benchmarks)
    except ChildDied as death:  # Trying again for minutes, as for a host that is down, is no use.
        raise Failure(f"validation.benchmarks: lm-eval cannot load the tasks. {death}") from None


def benchmark_work(engines: EnginePool, job: BenchmarkJob, inputs: dict[str, Part]) -> Work:
    """`inputs` are the model's tokenizer and weights."""

    def run(_key: _Key, output: Path, **_model: Path) -> Figures:
        return engines.run(job.but(work=output.parent, output=output), max_replicas=1)

    key = _Key(
        model=job.model.numerics,
        task=job.pin.digest,
        settings=job.settings.model_dump(mode="json", exclude={"task"}),
        template_options=job.template_options if job.settings.chat_template else {},
    )
    return Work("benchmark", VERSION, run, key, inputs, before_waiting=engines.close)
