"""Merging an adapter into its base model, as cached work. Needs no torch."""

from pathlib import Path

from sft_core.inference.pool import EngineJob, EnginePool
from sft_core.model.spec import ModelSpec, Numerics
from sft_core.store import Do, Figures, Part, Work
from sft_core.store.models import Model

_VERSION = "2"


class MergeJob(EngineJob):
    output: Path


def merged(engines: EnginePool, model: Model, spec: ModelSpec, do: Do) -> Part:
    """A folder with a config and the model's whole weights, but no tokenizer."""
    if not model.is_adapter:
        return model.parts["weights"]
    numerics = spec.numerics.but(quantize=None)  # Four bits would round the update away.
    unquantized = spec.but(numerics=numerics)

    def merge(_settings: Numerics, output: Path, **_weights: Path) -> Figures:
        job = MergeJob(model=unquantized, work=output.parent, output=output / "model")
        return engines.run(job, max_replicas=1)

    work = Work("merge", _VERSION, merge, numerics, model.parts, before_waiting=engines.close)
    return do(work).part("model")
