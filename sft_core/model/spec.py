"""How a model is to be loaded. Importable without torch."""

from pathlib import Path

from sft_core.devices import Node, this_host, training_nodes
from sft_core.frozen import Frozen
from sft_core.hardware import gpus, precision_for
from sft_core.settings import Attention, Precision, Recipe
from sft_core.store.home import Home


class Numerics(Frozen):
    """What changes a model's outputs, and so belongs in a key."""

    dtype: Precision
    quantize: str | None


class Runtime(Frozen):
    """What changes only how they are computed."""

    cuda: bool
    nodes: tuple[Node, ...]
    home: Home
    """Whose locks guard the devices."""
    stall_minutes: float | None
    attention: Attention
    share_prefixes: bool
    micro_batch_size: int | None
    trust_remote_code: bool

    @property
    def processes(self) -> int:
        return sum(node.processes for node in self.nodes)


class ModelJob(Frozen):
    """What every worker that loads a finished model is told."""

    numerics: Numerics
    runtime: Runtime
    weights: Path
    adapter: Path | None = None
    tokenizer: Path
    shard: int = 0
    shards: int = 1


def numerics_for(recipe: Recipe) -> Numerics:
    return Numerics(dtype=precision_for(recipe), quantize=recipe.model.quantize)


def runtime_for(home: Home, recipe: Recipe, training: bool = False) -> Runtime:
    return Runtime.taken_from(
        recipe.train,
        cuda=bool(gpus()),
        nodes=training_nodes(recipe.train) if training else (this_host(recipe.train),),
        home=home,
        attention=recipe.model.attention,
        trust_remote_code=recipe.model.trust_remote_code,
    )
