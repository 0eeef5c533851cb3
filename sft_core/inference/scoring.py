"""Scoring tokenized rows with one model, on all of this host's devices. Needs no torch."""

import shutil
from pathlib import Path
from typing import Literal

import pandas as pd

from sft_core.base.frozen import Frozen
from sft_core.inference.pool import EngineJob, EnginePool
from sft_core.model.spec import Numerics
from sft_core.store import Figures, Part, Work

# Raise this when the same model and rows would get other scores.
VERSION = "1"
SCORES = "scores.parquet"


class ScoreSettings(Frozen):
    model: Numerics
    max_rows: int | None
    verdicts: Literal["float32"] | None = None
    """Set for a half-precision model, whose verdicts the first release scored in that precision."""


class ScoreJob(EngineJob):
    rows: Path
    max_rows: int | None = None
    name: str = "the model"
    """What progress messages call the model."""
    plain: bool = False
    """Use transformers' own forward pass, as someone who downloads the model will."""


def score(
    engines: EnginePool, job: ScoreJob, max_replicas: int | None = None
) -> tuple[pd.DataFrame, Figures]:
    """A table with a row for each example, by id, and figures on how it was computed.

    Its columns are `group`, `label`, `loss`, `tokens`, `bytes`, and in `choices` the
    log-likelihood of each choice.
    """
    shutil.rmtree(shares := job.work / "shares", ignore_errors=True)
    shares.mkdir()
    figures = engines.run(job, max_replicas)
    scores = pd.concat(map(pd.read_parquet, shares.iterdir())).sort_values(["group", "id"])
    return scores.set_index("id"), figures | {"rows": len(scores)}


def score_work(engines: EnginePool, job: ScoreJob, inputs: dict[str, Part]) -> Work:
    """`inputs` are the job's rows and weights, which make up the cache key."""

    def save_scores(_settings: ScoreSettings, output: Path, **_inputs: Path) -> Figures:
        scores, figures = score(engines, job.but(work=output.parent))
        scores.reset_index().to_parquet(output / SCORES, index=False)
        return figures

    settings = ScoreSettings(model=job.model.numerics, max_rows=job.max_rows)
    if job.model.numerics.dtype != "float32":
        settings = settings.but(verdicts="float32")
    return Work("score", VERSION, save_scores, settings, inputs, before_waiting=engines.close)
