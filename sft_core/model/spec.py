"""How a model is to be loaded. Importable without torch."""

from pathlib import Path

from sft_core.base.frozen import Frozen
from sft_core.config.settings import Attention, Precision, Recipe
from sft_core.host.devices import Node, this_host, training_nodes
from sft_core.host.hardware import Device, precision_for, weakest_device
from sft_core.store.home import Home


class Numerics(Frozen):
    """What changes a model's outputs, and so belongs in a key."""

    dtype: Precision
    quantize: str | None

    @property
    def width(self) -> int:
        """The bytes of one value."""
        return 4 if self.dtype == "float32" else 2


class Runtime(Frozen):
    """What changes only how they are computed."""

    device: Device
    """The weakest of this host's that the run may be given."""
    nodes: tuple[Node, ...]
    home: Home
    """Whose locks guard the devices."""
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


class Split(Frozen):
    """Where a model lies that is too large for one device."""

    gpus: tuple[int, ...]
    cpu: int
    """The bytes of weights that each may hold."""
    folder: Path
    """For the rest."""


class ModelJob(Frozen):
    """What every worker that loads a finished model is told."""

    numerics: Numerics
    runtime: Runtime
    weights: Path
    adapter: Path | None = None
    tokenizer: Path
    shard: int = 0
    shards: int = 1
    split: Split | None = None


def bytes_of_weights(total: int, linear: int, numerics: Numerics, bits: int | None = None) -> int:
    """Of that many parameters. Only those in linear layers are quantized, with their scales."""
    bits = 4 if numerics.quantize else bits
    each = (bits + 0.13) / 8 if bits else numerics.width
    return round(linear * each + (total - linear) * numerics.width)


def numerics_for(recipe: Recipe) -> Numerics:
    return Numerics(dtype=precision_for(recipe), quantize=recipe.model.quantize)


def runtime_for(home: Home, recipe: Recipe, training: bool = False) -> Runtime:
    nodes = training_nodes(recipe.train) if training else (this_host(recipe.train),)
    return Runtime.taken_from(
        recipe.train,
        device=weakest_device(recipe.train, nodes[0].processes),
        nodes=nodes,
        hub_kernels=recipe.model.hub_kernels,
        home=home,
        attention=recipe.model.attention,
        trust_remote_code=recipe.model.trust_remote_code,
    )
