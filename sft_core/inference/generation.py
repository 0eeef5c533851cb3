"""Generating text with one model, on all of this host's devices. Needs no torch."""

import json
from collections.abc import Iterable
from pathlib import Path

from sft_core.base.frozen import Frozen
from sft_core.base.locations import write_atomically
from sft_core.inference.pool import EngineJob, EnginePool


class Sampling(Frozen):
    max_tokens: int
    temperature: float = 0
    top_p: float = 1
    stop: tuple[str, ...] = ()


class Completion(Frozen):
    index: int
    text: str
    tokens: int
    cut_off: bool


class GenerationJob(EngineJob):
    sampling: Sampling
    prompts: list[list[int]]


def generate(engines: EnginePool, job: GenerationJob) -> list[Completion]:
    if len(finished(job.work)) < len(job.prompts):
        engines.run(job, max_replicas=len(job.prompts))
    return list(finished(job.work).values())


def save_finished(work: Path, completions: Iterable[Completion]) -> None:
    """Save a finished batch, so that a retry does not generate it again."""
    batch = [each.model_dump() for each in completions]
    write_atomically(work / f"completions-{batch[0]['index']}.json", json.dumps(batch))


def finished(work: Path) -> dict[int, Completion]:
    """The completions that have been saved so far, in the order of their prompts."""
    batches = (json.loads(file.read_bytes()) for file in work.glob("completions-*.json"))
    saved = {each["index"]: Completion(**each) for batch in batches for each in batch}
    return dict(sorted(saved.items()))
