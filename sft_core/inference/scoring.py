"""Scoring one model on the held-out rows: a cached piece of work, shared among the GPUs."""

import shutil
from pathlib import Path
from typing import Any

import pandas as pd

from sft_core.base.frozen import Frozen
from sft_core.inference.replicas import run_sharded
from sft_core.model.spec import ModelJob, Numerics, Runtime
from sft_core.store.outputs import Figures

# Raise this when the same model and rows would get other scores.
VERSION = "1"
SCORES = "scores.parquet"


class ScoreSettings(Frozen):
    model: Numerics
    max_rows: int | None


class ScoreJob(ModelJob):
    rows: Path
    max_rows: int | None
    output: Path


def score(settings: ScoreSettings, output: Path, runtime: Runtime, **inputs: Any) -> Figures:
    shards = output / "shards"
    shards.mkdir()
    job = ScoreJob(
        numerics=settings.model,
        runtime=runtime,
        max_rows=settings.max_rows,
        output=shards,
        **inputs,
    )
    figures = run_sharded("sft_core.inference.scoring_worker", job, output.parent)
    scores = pd.concat(map(pd.read_parquet, shards.iterdir()))
    scores.sort_values(["group", "id"]).to_parquet(output / SCORES, index=False)
    shutil.rmtree(shards)
    return figures | {"rows": len(scores)}


def read_scores(output: Path) -> pd.DataFrame:
    return pd.read_parquet(output / SCORES).set_index("id")
