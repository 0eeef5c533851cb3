"""The process that holds an engine, and does one replica's share of each job that it is sent."""

from functools import partial

import numpy as np

from sft_core.host.workers import serve_job
from sft_core.inference.benchmarking import BenchmarkJob
from sft_core.inference.engine import Engine
from sft_core.inference.generation import GenerationJob
from sft_core.inference.merging import MergeJob
from sft_core.inference.scoring import ScoreJob
from sft_core.store import Figures
from sft_core.store.samples import Sample, opened_bank
from sft_core.text.token_rows import TokenRows

Job = ScoreJob | GenerationJob | MergeJob | BenchmarkJob


def do_job(engine: Engine, job: Job) -> Figures:
    engine.use(job.model, job.device_map, job.is_export)
    if isinstance(job, ScoreJob):
        return _score(engine, job)
    if isinstance(job, GenerationJob):
        return _generate(engine, job)
    if isinstance(job, BenchmarkJob):
        from sft_core.inference.harness import run_benchmark  # lm-eval is optional.

        return run_benchmark(engine.model, job)
    return {"logit_difference": engine.merge(job.output)}


def _score(engine: Engine, job: ScoreJob) -> Figures:
    rows = TokenRows(job.rows)
    examples = np.array_split(rows.stable_sample(job.max_rows), job.replicas)[job.replica].tolist()
    scores, figures = engine.score(rows, examples, None if job.replica else job.name, job.plain)
    if examples:
        scores.to_parquet(job.work / "shares" / f"{job.replica}.parquet")
    return figures


def _generate(engine: Engine, job: GenerationJob) -> Figures:
    by_length, meter = sorted(job.prompts, key=lambda prompt: len(prompt.ids)), job.goal.meter()
    with opened_bank(job.bank_file) as bank:

        def save(samples: list[Sample]) -> None:
            bank.add(samples)
            if job.replica == 0:
                meter.update(len(bank) + job.goal.offset)

        engine.generate(by_length[job.replica :: job.replicas], job.sampling, save)
    return {}


if __name__ == "__main__":
    serve_job(Job, partial(do_job, Engine()), resident=True)
