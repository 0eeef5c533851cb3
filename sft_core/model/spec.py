"""How a model is to be loaded, and what the names in `lora.modules` ask of it.

Importable without torch, since a training's cache key has to say both.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self

from sft_core.base.frozen import Frozen
from sft_core.config.settings import Recipe
from sft_core.config.settings.model import Attention, Precision
from sft_core.host.devices import Node, this_host, training_nodes
from sft_core.host.hardware import Device, precision_for, weakest_device
from sft_core.store import Home
from sft_core.store.models import Model

PathName = Literal["tree", "plain"]
Extra = Literal["embeddings", "experts"]
"""What a LoRA may adapt besides linear layers."""

# How many logits the fast path holds at once: enough to keep a matrix product at full speed.
GPU_CHUNK_LOGITS, CPU_CHUNK_LOGITS = 1 << 27, 1 << 24
# The mean difference in a token's loss, as a share of the mean loss, that rounding can explain.
ROUNDING = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}

ALL_LINEAR, EXPERTS, EMBEDDINGS, OUTPUT_LAYER = "all-linear", "experts", "embed_tokens", "lm_head"

# What models call their input embeddings and their output layer.
_TABLE = re.compile(r"embed_(tokens|in|out)|(word_|tok_)?embeddings?|wte|lm_head")
# Most checkpoints have a linear layer for each of an expert's projections. transformers stacks the
# experts as it loads them, and joins the gate's projection to the up projection.
_STACKED_AS = {
    **dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj", "w1", "w3"), "gate_up_proj"),
    **dict.fromkeys(("down_proj", "w2"), "down_proj"),
}


class Numerics(Frozen):
    """Settings that change a model's outputs, and so belong in a cache key."""

    dtype: Precision
    quantize: str | None

    @property
    def width(self) -> int:
        """The bytes of one value."""
        return 4 if self.dtype == "float32" else 2


class Runtime(Frozen):
    """Where and how a model runs. This does not change its outputs, and is in no cache key."""

    device: Device
    """The weakest device on this host that the run may be given."""
    nodes: tuple[Node, ...]
    home: Home
    """SFT_HOME, which holds the locks on the devices."""
    stall_minutes: float | None
    attention: Attention
    share_prefixes: bool
    micro_batch_size: int | None
    trust_remote_code: bool
    hub_kernels: bool

    @property
    def cuda(self) -> bool:
        return self.device.capability is not None

    @property
    def processes(self) -> int:
        return sum(node.processes for node in self.nodes)


class DeviceMap(Frozen):
    """How to spread a model that is too large for one device over GPUs, CPU memory and disk."""

    gpus: tuple[int, ...]
    cpu: int
    """The most bytes of weights that each GPU, and the CPU, may hold."""
    folder: Path = Path()
    """Where on disk to offload the weights that fit in neither."""


class ModelSpec(Frozen):
    """A finished model's files, and how to load them for inference."""

    numerics: Numerics
    runtime: Runtime
    weights: Path
    adapter: Path | None = None
    tokenizer: Path

    @classmethod
    def of(cls, home: Home, recipe: Recipe, model: Model) -> Self:
        return cls(
            numerics=numerics_for(recipe),
            runtime=runtime_for(home, recipe),
            weights=model.parts["weights"].path,
            adapter=model.folder if model.is_adapter else None,
            tokenizer=model.tokenizer.path,
        )

    @property
    def gguf(self) -> Path | None:
        """Its file, if it is an export for llama.cpp."""
        return (
            None
            if (self.weights / "config.json").exists()
            else next(self.weights.glob("*.gguf"), None)
        )

    @property
    def load_key(self) -> tuple[Path, Numerics, Runtime]:
        """Models for which this is equal can share one load of their weights."""
        return self.weights, self.numerics, self.runtime


def bytes_of_weights(total: int, linear: int, numerics: Numerics, bits: int | None = None) -> int:
    """The size of `total` parameters, of which only the `linear` ones can be quantized."""
    bits = 4 if numerics.quantize else bits
    each = (bits + 0.13) / 8 if bits else numerics.width  # The 0.13 bits are for the scales.
    return round(linear * each + (total - linear) * numerics.width)


def numerics_for(recipe: Recipe) -> Numerics:
    return Numerics(dtype=precision_for(recipe), quantize=recipe.model.quantize)


def runtime_for(home: Home, recipe: Recipe, training: bool = False) -> Runtime:
    nodes = training_nodes(recipe.train) if training else (this_host(recipe.train),)
    return Runtime(
        stall_minutes=recipe.train.stall_minutes,
        share_prefixes=recipe.train.share_prefixes,
        micro_batch_size=recipe.train.micro_batch_size,
        device=weakest_device(recipe.train, nodes[0].processes),
        nodes=nodes,
        hub_kernels=recipe.model.hub_kernels,
        home=home,
        attention=recipe.model.attention,
        trust_remote_code=recipe.model.trust_remote_code,
    )


def names_table(name: str) -> bool:
    return bool(_TABLE.fullmatch(name.rpartition(".")[2]))


def names_stack(name: str, stack: str) -> bool:
    """Whether `name` asks for the stacked weights of the experts whose full name is `stack`."""
    place, _, own = name.rpartition(".")
    owner, _, kind = stack.rpartition(".")
    if own == EXPERTS:
        return not place or ends_in(owner, name)
    is_there = not place or ends_in(owner, place)
    return is_there and own in _STACKED_AS and kind in (own, _STACKED_AS[own])


def ends_in(name: str, end: str) -> bool:
    return f".{name}".endswith(f".{end}")


def extras_of(modules: Iterable[str], weights: Path) -> tuple[Extra, ...]:
    """What these names ask of the model in the folder `weights`, besides its linear layers."""
    ends = {name.rpartition(".")[2] for name in modules}
    tables: tuple[Extra, ...] = ("embeddings",) if any(map(names_table, ends)) else ()
    config = weights / "config.json"
    may_ask = ends & {EXPERTS, *_STACKED_AS} and config.exists()
    is_mixture = may_ask and _counts_experts(json.loads(config.read_bytes()))
    return (*tables, "experts") if is_mixture else tables


def _counts_experts(fields: dict[str, Any]) -> bool:
    """Whether a config.json, at any depth, gives the model several experts."""
    return any(
        _counts_experts(value)
        if isinstance(value, dict)
        else key.endswith("experts") and value not in (None, 0, 1)
        for key, value in fields.items()
    )
