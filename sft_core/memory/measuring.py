"""Measuring a model's footprint: on its real weights, or beforehand on the `meta` device."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from sft_core.memory.footprint import Activations, ParameterCounts, Shape
from sft_core.model.layers import blocks, linear_layers, parameter_count, shape_of
from sft_core.model.paths import ModelPath
from sft_core.text.token_rows import Tokens

# Kernels pad to multiples of 32 or 64, and padding in a probe would be taken for a trend.
_UNIT = {"tree": 32, "plain": 64}


def count_weights(model: Any, adapted: list[str]) -> ParameterCounts:
    """Count a model's parameters before it has an adapter. `adapted` names the LoRA's layers."""
    shapes = {name: shape_of(layer.weight) for name, layer in linear_layers(model).items()}
    tables = [model.get_input_embeddings(), model.get_output_embeddings()]
    stored = getattr(model.config, "quantization_config", None)
    return ParameterCounts(
        total=parameter_count(*model.parameters()),
        linear=sum(rows * columns for rows, columns in shapes.values()),
        stored_bits=stored and _bits(stored if isinstance(stored, dict) else stored.to_dict()),
        largest_block=max(parameter_count(*e.parameters()) for e in (*blocks(model), *tables)),
        output=parameter_count(tables[1].weight),
        vocabulary=model.config.get_text_config().vocab_size,
        for_each_rank=sum(sum(shapes[name]) for name in adapted),
    )


def measure_activations(path: ModelPath) -> Activations:
    """Fit the bytes that autograd saves, a linear function of `Shape`, to a few tiny passes."""
    limit = getattr(path.model.config.get_text_config(), "max_position_embeddings", None)
    probes = list(_probes(path.name, min(_UNIT[path.name], (limit or 1024) // 3)))
    path.model.train()
    with torch.random.fork_rng([path.device] if path.device.type == "cuda" else []):
        saved = [_saved_bytes(path, sequences) for sequences in probes]
    shapes = [Shape.of(path.name, sequences) for sequences in probes]
    rates = np.linalg.lstsq(np.array(shapes, float), np.array(saved, float))[0]
    total, checkpointed, layer = rates.T.round(2).tolist()
    return Activations(
        path=path.name, everything=total, checkpointed=checkpointed, largest_layer=layer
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


def _bits(quantization: dict[str, Any]) -> int | None:
    """The bits of each quantized weight, or None for MXFP4, which is dequantized as it loads."""
    if "mxfp4" in (method := str(quantization.get("quant_method")).lower()):
        return None
    is_eight = quantization.get("load_in_8bit") or "fp8" in method
    return quantization.get("bits") or (8 if is_eight else 4)
