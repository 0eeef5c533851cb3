"""The last check before an upload: the exported folder, loaded afresh, is the validated model."""

from pathlib import Path
from typing import Any

import pandas as pd

from sft_core.base.documents import Document
from sft_core.base.frozen import Frozen
from sft_core.config.settings import Recipe
from sft_core.inference.replicas import run_sharded
from sft_core.model.spec import ModelJob, Numerics, Runtime, numerics_for, runtime_for
from sft_core.store.home import Home
from sft_core.store.models import Model
from sft_core.store.outputs import Figures, Part, Work
from sft_core.text.token_rows import TokenRows

REFERENCE_LOSSES = "witnesses.json"

_VERSION = "1"
_COUNT = 4


class ReferenceLoss(Frozen):
    ids: list[list[int]]
    targets: list[list[int]]
    """For each of the row's sequences."""
    loss: float


class ReferenceLosses(Document):
    numerics: Numerics
    rows: tuple[ReferenceLoss, ...]


class ReloadJob(ModelJob):
    witnesses: ReferenceLosses
    exported: Path


def reference_losses_of(recipe: Recipe, scores: pd.DataFrame, tokens: Path) -> ReferenceLosses:
    rows = TokenRows(tokens)
    place = {identity: index for index, identity in enumerate(rows.examples["id"].tolist())}
    chosen = [(rows.sequences(place[each]), loss) for each, loss in scores.loss[:_COUNT].items()]
    return ReferenceLosses(
        numerics=numerics_for(recipe),
        rows=tuple(
            ReferenceLoss(
                ids=[each.ids.tolist() for each in sequences],
                targets=[each.targets.tolist() for each in sequences],
                loss=loss,
            )
            for sequences, loss in chosen
        ),
    )


def reload_check(home: Home, recipe: Recipe, model: Model, exported: Part, witnesses: Part) -> Work:
    inputs = {"exported": exported, "witnesses": witnesses, "tokenizer": model.tokenizer}
    how = {"runtime": runtime_for(home, recipe)}
    return Work("reload", _VERSION, _reload, Frozen(), inputs | model.parts, how)


def _reload(
    _settings: Frozen, output: Path, witnesses: Path, runtime: Runtime, **inputs: Any
) -> Figures:
    known = ReferenceLosses.load(witnesses)
    job = ReloadJob(numerics=known.numerics, runtime=runtime, witnesses=known, **inputs)
    return run_sharded("sft_core.release.reload_worker", job, output.parent, most=1)
