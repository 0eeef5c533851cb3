"""The process that holds an engine, and does one replica's share of each job that it is sent."""

import logging
from functools import partial

import numpy as np

from sft_core.host.workers import serve_job
from sft_core.inference.engine import Engine
from sft_core.inference.generation import GenerationJob, finished, save_finished
from sft_core.inference.merging import MergeJob
from sft_core.inference.scoring import ScoreJob
from sft_core.store import Figures
from sft_core.text.token_rows import TokenRows

log = logging.getLogger("sft_core.inference.worker")

Job = ScoreJob | GenerationJob | MergeJob
_GENERATION_BATCH = 16


def do_job(engine: Engine, job: Job) -> Figures:
    engine.use(job.model, job.device_map)
    if isinstance(job, ScoreJob):
        return _score(engine, job)
    if isinstance(job, GenerationJob):
        return _generate(engine, job)
    return {"logit_difference": engine.merge(job.output)}


def _score(engine: Engine, job: ScoreJob) -> Figures:
    rows = TokenRows(job.rows)
    examples = np.array_split(rows.stable_sample(job.max_rows), job.replicas)[job.replica].tolist()
    scores, figures = engine.score(rows, examples, None if job.replica else job.name, job.plain)
    if examples:
        scores.to_parquet(job.work / "shares" / f"{job.replica}.parquet")
    return figures


def _generate(engine: Engine, job: GenerationJob) -> Figures:
    by_length = sorted(range(len(job.prompts)), key=lambda index: len(job.prompts[index]))
    size = min(_GENERATION_BATCH, -(-len(by_length) // job.replicas))
    batches = [by_length[start : start + size] for start in range(0, len(by_length), size)]
    own, done = batches[job.replica :: job.replicas], finished(job.work)
    for number, batch in enumerate(own, start=1):
        if prompts := {index: job.prompts[index] for index in batch if index not in done}:
            save_finished(job.work, engine.generate(prompts, job.sampling))
        if job.replica == 0 and len(own) > 1:
            log.info(f"Generating: {number / len(own):.0%}")
    return {}


if __name__ == "__main__":
    serve_job(Job, partial(do_job, Engine()), resident=True)
