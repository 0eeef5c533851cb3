"""Attention over a tree's segments, registered with transformers so that no model is patched.

Tensor names end in their shape: T tokens in the tree, Q queries and K keys of a segment, H query
heads, G key heads, D the size of a head.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sft_core.model.tree import Tree

NAME = "prefix_tree"

# Arguments by which a model asks for something other than plain softmax attention.
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "alibi")


class Unsupported(Exception):
    """This model cannot run on a tree, for the reason given."""


class Segments:
    """A tree's indices, on the device once for all layers."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self.query_lengths: list[int] = np.diff(tree.query_offsets).tolist()
        self.key_lengths: list[int] = np.diff(tree.key_offsets).tolist()
        self.query_offsets = to_device(tree.query_offsets.astype(np.int32), device)
        self.key_offsets = to_device(tree.key_offsets.astype(np.int32), device)
        self.keys = to_device(tree.keys, device) if len(tree.keys) > len(tree.ids) else None
        self.calls = 0
        self._masks: dict[tuple[int, int], Tensor] = {}

    def mask(self, queries: int, keys: int, like: Tensor) -> Tensor:
        """To be added to the scores: causal, aligned at the bottom right."""
        if (queries, keys) not in self._masks:
            blocked_QK = like.new_full((queries, keys), float("-inf"))
            self._masks[queries, keys] = blocked_QK.triu_(keys - queries + 1)
        return self._masks[queries, keys]


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def tree_attention(
    module: torch.nn.Module,
    query_1HTD: Tensor,
    key_1GTD: Tensor,
    value_1GTD: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    segments: Segments | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if segments is None or attention_mask is not None:
        raise Unsupported("the model builds its own attention mask")
    if asked := [name for name in _UNSUPPORTED if options.get(name) is not None]:
        raise Unsupported(f"the model's attention uses {asked[0]}")
    segments.calls += 1

    query_THD, key_TGD, value_TGD = (
        tensor.squeeze(0).transpose(0, 1) for tensor in (query_1HTD, key_1GTD, value_1GTD)
    )
    if segments.keys is not None:
        key_TGD, value_TGD = key_TGD[segments.keys], value_TGD[segments.keys]
    scaling = scaling or query_THD.shape[-1] ** -0.5
    if query_THD.is_cuda and _flash_takes(query_THD, value_TGD) and not dropout:
        output_THD = _flash_kernel()(
            query_THD, key_TGD, value_TGD, *flash_layout(segments), scaling
        )
    else:
        output_THD = _segment_by_segment(query_THD, key_TGD, value_TGD, segments, scaling, dropout)
    return output_THD.unsqueeze(0), None


def flash_layout(segments: Segments) -> tuple[Tensor, Tensor, int, int]:
    longest = max(segments.query_lengths), max(segments.key_lengths)
    return segments.query_offsets, segments.key_offsets, *longest


def _flash_takes(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    suits = query.dtype != torch.float32 and size == value.shape[-1] <= 256 and size % 8 == 0
    return suits and _has_flash_hardware()


@cache
def _has_flash_hardware() -> bool:
    return torch.cuda.get_device_capability() >= (8, 0)


@cache
def _flash_kernel() -> Callable[..., Tensor]:
    """Torch's own variable-length FlashAttention, so that nothing needs compiling."""
    from torch.nn.attention.varlen import varlen_attn

    # Torch 2.11 takes grouped key heads unasked; later versions want to be told.
    grouped = (
        {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
    )
    causal: Callable[..., Any] = partial(varlen_attn, window_size=(-1, 0), **grouped)
    return lambda *arguments: causal(*arguments[:-1], scale=arguments[-1])


def _segment_by_segment(
    query_THD: Tensor,
    key_TGD: Tensor,
    value_TGD: Tensor,
    segments: Segments,
    scaling: float,
    dropout: float,
) -> Tensor:
    outputs = []
    for query_QHD, key_KGD, value_KGD in zip(
        query_THD.split(segments.query_lengths),
        key_TGD.split(segments.key_lengths),
        value_TGD.split(segments.key_lengths),
        strict=True,
    ):
        queries, keys = len(query_QHD), len(key_KGD)
        output_1HQD = scaled_dot_product_attention(
            *(tensor.transpose(0, 1).unsqueeze(0) for tensor in (query_QHD, key_KGD, value_KGD)),
            attn_mask=None if queries == keys else segments.mask(queries, keys, query_QHD),
            is_causal=queries == keys,
            dropout_p=dropout,
            scale=scaling,
            enable_gqa=True,
        )
        outputs.append(output_1HQD.squeeze(0).transpose(0, 1))
    return torch.cat(outputs)
