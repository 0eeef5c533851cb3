"""An adapter merged into its base, as cached work. Importable without torch."""

from pathlib import Path
from typing import Any

from sft_core.config.settings import Recipe
from sft_core.inference.replicas import run_sharded
from sft_core.model.spec import ModelJob, Numerics, Runtime, numerics_for, runtime_for
from sft_core.store.home import Home
from sft_core.store.models import Model
from sft_core.store.outputs import Do, Figures, Part, Work

_VERSION = "1"


class MergeJob(ModelJob):
    output: Path


def merged(home: Home, recipe: Recipe, model: Model, do: Do) -> Part:
    """The folder of a config and whole weights, with no tokenizer."""
    if not model.is_adapter:
        return model.parts["weights"]
    numerics = numerics_for(recipe).but(quantize=None)  # Four bits would round the update away.
    how = {"runtime": runtime_for(home, recipe), "tokenizer": model.tokenizer.path}
    return do(Work("merge", _VERSION, _merge, numerics, model.parts, how)).part("model")


def _merge(numerics: Numerics, output: Path, runtime: Runtime, **inputs: Any) -> Figures:
    job = MergeJob(numerics=numerics, runtime=runtime, output=output / "model", **inputs)
    return run_sharded("sft_core.inference.merge_worker", job, output.parent, most=1)
