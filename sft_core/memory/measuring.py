"""Measuring a model's footprint: on its real weights, or beforehand on the `meta` device."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from sft_core.memory.budget import Activations, ParameterCounts, Rates, Shape
from sft_core.model.layers import (
    base_parameters,
    blocks,
    linear_layers,
    parameter_count,
    shape_of,
    tower_parameters,
)
from sft_core.model.paths import ModelPath
from sft_core.text.token_rows import Tokens

# Kernels pad to multiples of 32 or 64, and padding in a probe would be taken for a trend.
_UNIT = {"tree": 32, "plain": 64}
# FlashAttention's backward pass leaves room for this many more queries after each segment.
_FLASH_BLOCK = 128


def count_weights(model: Any, lora_rank: int) -> ParameterCounts:
    """Count the parameters of a model that has a LoRA of this rank, or has none."""
    shapes = {name: shape_of(layer.weight) for name, layer in linear_layers(model).items()}
    tables = [model.get_input_embeddings(), model.get_output_embeddings()]
    own = base_parameters(model)
    in_adapter = parameter_count(*model.parameters()) - parameter_count(*own)
    stored = getattr(model.config, "quantization_config", None)
    return ParameterCounts(
        total=parameter_count(*own),
        in_towers=parameter_count(*tower_parameters(model)),
        linear=sum(rows * columns for rows, columns in shapes.values()),
        stored_bits=stored and _bits(stored if isinstance(stored, dict) else stored.to_dict()),
        largest_block=max(parameter_count(*base_parameters(e)) for e in (*blocks(model), *tables)),
        tensors=Counter(map(parameter_count, own)),
        output=parameter_count(tables[1].weight),
        vocabulary=model.config.get_text_config().vocab_size,
        for_each_rank=in_adapter // (lora_rank or 1),
    )


def measure_activations(path: ModelPath) -> Activations:
    """Fit the bytes that autograd saves, a linear function of `Shape`, to a few tiny passes."""
    limit = getattr(path.model.config.get_text_config(), "max_position_embeddings", None)
    probes = list(_probes(path.name, min(_UNIT[path.name], (limit or 1024) // 3)))
    path.model.train()
    devices = [path.device] if path.device.type == "cuda" else []
    with torch.random.fork_rng(devices), _FlashCalls() as flash:
        saved = [_saved_bytes(path, sequences) for sequences in probes]
    # Autograd saves next to nothing for a segment, so that rate is left at 0.
    shapes = [Shape.of(path.name, sequences)._replace(segments=0) for sequences in probes]
    rates = np.linalg.lstsq(np.array(shapes, float), np.array(saved, float))[0]
    total, checkpointed, layer = rates.T.round(2).tolist()
    return Activations(
        path=path.name,
        everything=total,
        checkpointed=checkpointed,
        largest_layer=layer,
        flash_backward=max(flash.backward_rates, default=None),
    )


def _probes(path: str, unit: int) -> Iterator[list[Tokens]]:
    def row(*pieces: int, labels: int = 1) -> Tokens:
        ids = np.repeat([*pieces, 0], [*[unit] * len(pieces), 1])
        return Tokens.spanning(ids, [(len(ids) - labels, len(ids))])

    yield from ([row(1)], [row(1, labels=unit)], [row(1, 1)])
    if path == "plain":
        yield [row(1, 1, 1)]
    else:
        yield from ([row(1), row(1, 2)], [row(1, 1), row(1, 1, 2)])


def _saved_bytes(path: ModelPath, sequences: list[Tokens]) -> tuple[int, int, int]:
    """The bytes that a pass would save: in all, with checkpointing, and in the largest layer."""
    everything, checkpointed = _ByteCount(), _ByteCount()
    by_layer: list[_ByteCount] = []
    current = checkpointed

    def enter(_layer: Any, *inputs: Any) -> None:
        nonlocal current
        for each in tree_leaves(inputs):
            if isinstance(each, Tensor):
                checkpointed.add(each)
        by_layer.append(current := _ByteCount())

    def leave(*_: Any) -> None:
        nonlocal current
        current = checkpointed

    def note(tensor: Tensor) -> None:
        everything.add(tensor)
        current.add(tensor)

    with ExitStack() as hooks:
        for layer in blocks(path.model):
            hooks.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(leave))
        hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(note, lambda none: none))
        path.summed_loss(sequences)
    return everything.bytes, checkpointed.bytes, max((each.bytes for each in by_layer), default=0)


class _ByteCount:
    """Adds up the bytes of tensors, counting each storage once and leaving out the weights."""

    def __init__(self) -> None:
        self.bytes, self._seen = 0, WeakIdKeyDictionary()

    def add(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        is_weight = isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)
        if not is_weight and storage not in self._seen:
            self._seen[storage] = True
            self.bytes += storage.nbytes()


class _FlashCalls(TorchFunctionMode):
    """Notes what the backward pass of each variable-length FlashAttention call would allocate."""

    def __init__(self) -> None:
        super().__init__()
        self.backward_rates: set[Rates] = set()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if str(function).startswith("torch_attn._varlen_attn"):
            self.backward_rates.add(_flash_backward(*args[:2]))
        return function(*args, **(kwargs or {}))


def _flash_backward(query_THD: Tensor, key_KGD: Tensor) -> Rates:
    """The gradients and buffers of `mha_varlen_bwd`, in FlashAttention's flash_api.cpp. It adds up
    the queries' gradients in float32, and has those of a key and a value for every query head
    before it sums them by group."""
    (_, heads, size), groups, width = query_THD.shape, key_KGD.shape[1], query_THD.element_size()
    sums = heads * (size + -size % (32 if size <= 128 else 64) + 1) * 4
    query = sums + 2 * heads * size * width  # Its own gradient, and that of its output.
    key = 2 * (groups + (heads if groups < heads else 0)) * size * width
    return Shape(
        flat_tokens=query + key,
        branching_tokens=query,
        gathered_keys=key,
        passes=0,
        segments=_FLASH_BLOCK * sums,
    )


def _bits(quantization: dict[str, Any]) -> int | None:
    """The bits of each quantized weight, or None for MXFP4, which is dequantized as it loads."""
    if "mxfp4" in (method := str(quantization.get("quant_method")).lower()):
        return None
    is_eight = quantization.get("load_in_8bit") or "fp8" in method
    return quantization.get("bits") or (8 if is_eight else 4)
