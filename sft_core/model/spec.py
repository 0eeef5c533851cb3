"""How a model is to be loaded. Importable without torch."""

from sft_core.frozen import Frozen
from sft_core.settings import Attention, Precision


class Numerics(Frozen):
    """What changes a model's outputs, and so belongs in a key."""

    dtype: Precision
    quantize: str | None


class Runtime(Frozen):
    """What changes only how they are computed."""

    cuda: bool
    processes: int
    attention: Attention
    share_prefixes: bool
    micro_batch_size: int | None
    trust_remote_code: bool
