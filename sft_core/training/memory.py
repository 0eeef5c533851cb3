"""How many tokens a forward pass can hold. It rests on sizes, never on what happens to be free,
so a resumed run deals its batches as the first attempt did."""

from typing import Any

import psutil
import torch

from sft_core.model.paths import ModelPath
from sft_core.model.self_check import probe
from sft_core.text.token_rows import TokenRows, Tokens

# Past these a larger micro-batch is no faster, and only takes more memory.
ENOUGH_TOKENS = {"cuda": 16384, "cpu": 2048}

_USABLE = {"cuda": 0.85, "cpu": 0.5}
_WORKSPACE = {"cuda": 4 << 30, "cpu": 1 << 30}


def token_capacity(path: ModelPath, rows: TokenRows, ranks: int, zero_stage: int) -> int:
    """The most tokens whose activations fit without checkpointing."""
    kind = path.device.type
    if kind == "cuda":
        memory = torch.cuda.get_device_properties(path.device).total_memory
    else:
        memory = psutil.virtual_memory().total // ranks
    room = memory * _USABLE[kind] - _WORKSPACE[kind] - _state_bytes(path.model, ranks, zero_stage)
    short, long = (_saved_bytes(path, rows, length) for length in (16, 48))
    # The backward pass needs some more beside what was saved: up to two copies of the logits.
    logits = 8 * path.model.config.get_text_config().vocab_size if path.name == "plain" else 0
    return max(1, int(room / (1.1 * (long - short) / 32 + logits)))


def parameter_count(parameter: Any) -> int:
    """Whole, also where ZeRO-3 has spread it over the ranks."""
    return getattr(parameter, "ds_numel", parameter.numel())


def _state_bytes(model: Any, ranks: int, zero_stage: int) -> float:
    weights = sum(parameter_count(each) * each.element_size() for each in model.parameters())
    trained = sum(parameter_count(each) for each in model.parameters() if each.requires_grad)
    # For each trained weight: its gradient; then, in fp32, a master copy, gradient and two moments.
    gradients, optimizer = 4 * trained, 16 * trained
    return sum(
        size / (ranks if zero_stage >= sharded_from else 1)
        for size, sharded_from in ((optimizer, 1), (gradients, 2), (weights, 3))
    )


def _saved_bytes(path: ModelPath, rows: TokenRows, length: int) -> int:
    """What autograd keeps for a row of this length, the weights aside."""
    sizes: list[int] = []
    seen: dict[int, torch.Tensor] = {}

    def note(tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        is_weight = isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)
        if not is_weight and storage.data_ptr() not in seen:
            seen[storage.data_ptr()] = tensor.detach()  # Held, so that the address is not reused.
            sizes.append(storage.nbytes())

    path.model.train()
    devices = [path.device] if path.device.type == "cuda" else []
    with (
        torch.random.fork_rng(devices),
        torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing),
    ):
        path.summed_loss([Tokens.spanning(probe(rows, length), [(1, length)])])
    return sum(sizes)
