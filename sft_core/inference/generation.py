"""Having a model write, on each of this host's devices. Importable without torch."""

import json
from collections.abc import Iterable
from pathlib import Path

from sft_core.base.frozen import Frozen
from sft_core.inference.replicas import run_sharded
from sft_core.model.spec import ModelJob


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


class GenerationJob(ModelJob):
    sampling: Sampling
    prompts: list[list[int]]
    work: Path


def generate(job: GenerationJob) -> list[Completion]:
    if len(finished(job.work)) < len(job.prompts):
        run_sharded("sft_core.inference.generation_worker", job, job.work, most=len(job.prompts))
    return in_order(job.work)


def note_finished(work: Path, completions: Iterable[Completion]) -> None:
    """Millions of tokens take hours, so each batch is kept for a retry to find."""
    batch = [each.model_dump() for each in completions]
    draft = work / f"completions-{batch[0]['index']}.part"
    draft.write_text(json.dumps(batch))
    draft.replace(draft.with_suffix(".json"))


def finished(work: Path) -> dict[int, Completion]:
    batches = (json.loads(file.read_bytes()) for file in work.glob("completions-*.json"))
    return {each["index"]: Completion(**each) for batch in batches for each in batch}


def in_order(work: Path) -> list[Completion]:
    return [completion for _, completion in sorted(finished(work).items())]
