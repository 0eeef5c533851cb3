"""Scoring one model on the held-out rows: a cached piece of work, shared among the GPUs."""

import shutil
from pathlib import Path

import pandas as pd

from sft_core.frozen import Frozen
from sft_core.hardware import gpus, threads_for
from sft_core.model.spec import Numerics, Runtime
from sft_core.store.outputs import Figures
from sft_core.workers import Worker, run_workers

# Raise this when the same model and rows would get other scores.
VERSION = "1"
SCORES = "scores.parquet"


class ScoreSettings(Frozen):
    model: Numerics
    max_rows: int | None


class ScoreJob(Frozen):
    settings: ScoreSettings
    runtime: Runtime
    rows: Path
    weights: Path
    adapter: Path | None = None
    tokenizer: Path
    shard: int
    shards: int
    output: Path


def score(settings: ScoreSettings, output: Path, runtime: Runtime, **inputs: Path) -> Figures:
    """Each worker holds a whole model and takes a share of the groups; they never talk."""
    devices = [gpus()[rank].uuid if runtime.cuda else "" for rank in range(runtime.processes)]
    shards = output / "shards"
    shards.mkdir()
    jobs = [
        ScoreJob(
            settings=settings,
            runtime=runtime,
            shard=shard,
            shards=len(devices),
            output=shards / f"{shard}.parquet",
            **inputs,
        )
        for shard in range(len(devices))
    ]
    workers = [
        Worker(
            ["-m", "sft_core.validation.worker"],
            job,
            threads_for(len(devices)) | {"CUDA_VISIBLE_DEVICES": device},
        )
        for job, device in zip(jobs, devices, strict=True)
    ]
    figures = run_workers(workers, output.parent)[0]
    scores = pd.concat(pd.read_parquet(job.output) for job in jobs if job.output.exists())
    scores.sort_values(["group", "id"]).to_parquet(output / SCORES, index=False)
    shutil.rmtree(shards)
    return figures | {"rows": len(scores)}
