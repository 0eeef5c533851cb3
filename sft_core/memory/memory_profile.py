"""The survey: a model's memory footprint, found from its config alone. Importable without torch."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from sft_core.base.digests import digest_of, file_digest, source_version
from sft_core.base.errors import Crash, Transient
from sft_core.base.frozen import Frozen
from sft_core.config.settings import LoraSettings, Recipe
from sft_core.config.settings.model import Attention, Precision
from sft_core.host.hardware import visible_gpus_env
from sft_core.host.workers import Worker, run_workers
from sft_core.model.files import config_files
from sft_core.model.spec import PathName, numerics_for, runtime_for
from sft_core.model.tree import inputs_of, segment_lengths
from sft_core.store import Do, Home, Stats, Work
from sft_core.store.models import ModelPin
from sft_core.text.token_rows import Tokens

log = logging.getLogger(__name__)

# JOINED: A model's memory footprint: parameter counts and bytes per token. Importable without
# JOINED: torch.


class Shape(NamedTuple):
    """The sizes of a micro-batch. The memory of its activations is a linear function of them."""

    flat_tokens: int = 0
    """Positions computed, in a batch that shares no prefix."""
    branching_tokens: int = 0
    """Positions computed, in a batch that shares one. Keys and values are copied for each row."""
    gathered_keys: int = 0
    """How many such copies there are. A long prefix with many tails has far more than tokens."""
    scores: int = 0
    """Pairs of a query and a key on the plain path. Eager attention keeps a weight for each."""
    labels: int = 0
    passes: int = 1
    segments: int = 0
    """The runs of tokens without a fork that a tree consists of."""

    @property
    def tokens(self) -> int:
        return self.flat_tokens + self.branching_tokens

    def bytes_at(self, rates: Sequence[float]) -> int:
        return round(sum(rate * size for rate, size in zip(rates, self, strict=True)))

    @classmethod
    def of(cls, path: PathName, sequences: Sequence[Tokens]) -> Self:
        labels = sum(len(each.targets) for each in sequences)
        if path == "plain":
            width = max((len(inputs_of(each)) for each in sequences), default=0)
            rows = len(sequences)
            return cls(flat_tokens=rows * width, scores=rows * width**2, labels=labels)
        segments = segment_lengths(sequences)
        tokens, keys = sum(own for own, _ in segments), sum(seen for _, seen in segments)
        if keys == tokens:
            return cls(flat_tokens=tokens, labels=labels, segments=len(segments))
        return cls(
            branching_tokens=tokens, gathered_keys=keys, labels=labels, segments=len(segments)
        )


Rates = tuple[float, ...]
"""The bytes that one unit of each of a `Shape`'s sizes takes."""


class Activations(Frozen):
    """What autograd saves in a forward pass."""

    path: PathName
    everything: Rates
    checkpointed: Rates
    """With activation checkpointing: each layer's input, and what is saved outside the layers."""
    largest_layer: Rates
    flash_backward: Rates | None = None
    """What FlashAttention allocates in a layer's backward pass, if a tree runs on it."""

    def saved(self, shape: Shape, checkpointing: bool) -> int:
        return shape.bytes_at(self.checkpointed if checkpointing else self.everything)


class ParameterCounts(Frozen):
    """Counts of the base model's parameters."""

    total: int
    in_towers: int = 0
    """Those that text does not pass through, which are never trained."""
    linear: int
    """Those in linear layers, which quantization shrinks."""
    stored_bits: int | None = None
    """The bits of each linear weight, if the model's files are already quantized."""
    largest_block: int
    """Those in the largest layer or embedding table, which ZeRO-3 has to gather whole."""
    tensors: dict[int, int]
    """How many tensors there are of each size."""
    output: int
    vocabulary: int
    for_each_rank: int
    """The parameters that a LoRA of rank 1 on `lora.modules` would have."""


class Footprint(Frozen):
    weights: ParameterCounts
    activations: Activations | None
    """None for a model that cannot run without its real weights."""


_CODE = ("memory/*.py", "model/*.py")


class MemoryProfileSettings(Frozen):
    config: str
    """A digest of the model's config and code."""
    dtype: Precision
    attention: Attention
    trust_remote_code: bool
    capability: float | None
    lora: LoraSettings
    router_loss: float | None
    share_prefixes: bool
    longest: int | None
    """The limit on a row's length, which a chunk of attention must reach for the fast path."""


class MemoryProfileJob(Frozen):
    settings: MemoryProfileSettings
    folder: Path


class MemoryProfile(Stats):
    footprint: Footprint
    adapts: str | None
    """What the LoRA adapts, in words."""
    longest: int | None
    """The most tokens that the model takes."""


def profile_work(home: Home, recipe: Recipe, model: ModelPin) -> Work:
    """The survey as cached work."""
    files = config_files(model, recipe.model.trust_remote_code)
    settings = MemoryProfileSettings(
        config=digest_of({file.name: file_digest(file) for file in files}),
        dtype=numerics_for(recipe).dtype,
        attention=recipe.model.attention,
        trust_remote_code=recipe.model.trust_remote_code,
        capability=runtime_for(home, recipe, training=True).device.capability,
        lora=recipe.lora,
        router_loss=recipe.train.router_loss,
        share_prefixes=recipe.train.share_prefixes,
        longest=recipe.data.max_length,
    )
    code = source_version(_CODE, ("torch", "transformers", "peft"))
    return Work("survey", code, _survey, settings, how={"folder": files[0].parent})


def try_profile(home: Home, recipe: Recipe, model: ModelPin, do: Do) -> MemoryProfile | None:
    """Run the survey. None if the model cannot be built without weights; it may still train."""
    work = profile_work(home, recipe, model)
    try:
        return MemoryProfile.of(do(work))
    except (Crash, Transient) as fault:
        why = str(fault).partition("\n")[0]
        log.warning("The memory that this model needs is known only once it loads (%s)", why)
        return None


def _survey(settings: MemoryProfileSettings, output: Path, folder: Path) -> MemoryProfile:
    job = MemoryProfileJob(settings=settings, folder=folder)
    worker = Worker(["-m", "sft_core.memory.meta_model"], job, visible_gpus_env([]))
    return MemoryProfile(**run_workers([worker], output.parent)[0])
