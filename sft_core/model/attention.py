"""Attention over a prefix tree (see tree.py), registered with transformers so no model is patched.

Tensor names end in their shape: T tokens in the tree, Q queries and K keys of a segment, H query
heads, G key heads, D the size of a head.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from sft_core.model import kernels
from sft_core.model.tree import Tree

NAME = "prefix_tree"

_BLOCK = 128

# Arguments by which a model asks for something other than plain softmax attention.
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "alibi")


class Unsupported(Exception):
    """This model cannot run on a tree, for the reason given."""


class Segments:
    """A tree's indices, copied to a device once for all of its layers."""

    def __init__(self, tree: Tree) -> None:
        offsets = tree.query_offsets, tree.key_offsets
        self._indices: list[np.ndarray] = [tree.keys, *(each.astype(np.int32) for each in offsets)]
        self._copies: dict[torch.device, list[Tensor]] = {}
        self.query_lengths: list[int] = np.diff(tree.query_offsets).tolist()
        self.key_lengths: list[int] = np.diff(tree.key_offsets).tolist()
        self.branches = len(tree.keys) > len(tree.ids)
        self.calls = 0

    def on(self, device: torch.device) -> list[Tensor]:
        """The tree's `keys`, `query_offsets` and `key_offsets`, as tensors on this device."""
        if device not in self._copies:
            self._copies[device] = [to_device(each, device) for each in self._indices]
        return self._copies[device]


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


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
    keys, *offsets = segments.on(query_THD.device)
    if segments.branches:
        key_TGD, value_TGD = key_TGD[keys], value_TGD[keys]
    scaling = scaling or query_THD.shape[-1] ** -0.5
    if _can_use_flash(query_THD, value_TGD) and not dropout:
        longest = max(segments.query_lengths), max(segments.key_lengths)
        flash = _flash_kernel()
        output_THD = flash(query_THD, key_TGD, value_TGD, *offsets, *longest, scale=scaling)
    else:
        output_THD = _segment_by_segment(query_THD, key_TGD, value_TGD, segments, scaling, dropout)
    return output_THD.unsqueeze(0), None


def _can_use_flash(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    suits = size == value.shape[-1] <= 256 and size % 8 == 0
    return suits and kernels.has_flash(query.device, query.dtype)


@cache
def _flash_kernel() -> Callable[..., Any]:
    """Torch's own variable-length FlashAttention, which needs no compiled flash-attn package."""
    from torch.nn.attention.varlen import varlen_attn

    # Torch 2.11 accepts grouped key heads as they are; later versions need `enable_gqa`.
    must_tell = "enable_gqa" in inspect.signature(varlen_attn).parameters
    grouped: dict[str, Any] = {"enable_gqa": True} if must_tell else {}
    return partial(varlen_attn, window_size=(-1, 0), **grouped)


def _segment_by_segment(
    query_THD: Tensor,
    key_TGD: Tensor,
    value_TGD: Tensor,
    segments: Segments,
    scaling: float,
    dropout: float,
) -> Tensor:
    """The fallback where FlashAttention does not run. R query heads share each key head."""
    on_gpu = kernels.capability(query_THD.device) is not None
    # On a CPU, SDPA takes twice as long over bfloat16 as plain matrix products do.
    by_blocks = not on_gpu and query_THD.dtype == torch.bfloat16 and not dropout
    attend = _Blockwise.apply if by_blocks else partial(_sdpa, dropout=dropout, on_gpu=on_gpu)
    query_GTRD = (query_THD * scaling).unflatten(1, (key_TGD.shape[1], -1)).transpose(0, 1)
    pieces = map(
        attend,
        query_GTRD.contiguous().split(segments.query_lengths, dim=1),
        key_TGD.transpose(0, 1).split(segments.key_lengths, dim=1),
        value_TGD.transpose(0, 1).split(segments.key_lengths, dim=1),
    )
    return torch.cat([piece_GQRD.transpose(0, 1) for piece_GQRD in pieces]).flatten(1, 2)


def _sdpa(query_GQRD: Tensor, key: Tensor, value: Tensor, dropout: float, on_gpu: bool) -> Tensor:
    """One segment through torch's SDPA. On a GPU the keys are repeated and the mask is symbolic,
    since with grouped heads or a mask tensor its memory would grow with the length squared."""
    (_, queries, repeats, _), keys = query_GQRD.shape, key.shape[1]
    key, value, mask = key.unsqueeze(1), value.unsqueeze(1), None
    if on_gpu:
        key, value = key.repeat(1, repeats, 1, 1), value.repeat(1, repeats, 1, 1)
    if queries != keys:
        mask = causal_lower_right(queries, keys) if on_gpu else _causal(queries, keys, query_GQRD)
    options: dict[str, Any] = {"is_causal": mask is None, "scale": 1, "enable_gqa": not on_gpu}
    query_GRQD = query_GQRD.transpose(1, 2)
    output_GRQD = scaled_dot_product_attention(query_GRQD, key, value, mask, dropout, **options)
    return output_GRQD.transpose(1, 2)


def _causal(queries: int, keys: int, like: Tensor) -> Tensor:
    """A causal mask to add to the scores, in which the last query lines up with the last key."""
    return like.new_full((queries, keys), float("-inf")).triu_(keys - queries + 1)


class _Blockwise(torch.autograd.Function):
    """Attention over a block of queries at a time. The backward pass recomputes the weights."""

    @staticmethod
    def blocks(
        query_GQRD: Tensor, key_GKD: Tensor, value_GKD: Tensor
    ) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
        """For each block: its slice, its queries, the keys and values they see, and the weights."""
        queries, past = query_GQRD.shape[1], key_GKD.shape[1] - query_GQRD.shape[1]
        for start in range(0, queries, _BLOCK):
            end = min(start + _BLOCK, queries)
            size = end - start
            query = query_GQRD[:, start:end].flatten(1, 2).contiguous()
            key, value = (each[:, : past + end].contiguous() for each in (key_GKD, value_GKD))
            scores = query.bmm(key.mT)
            scores.unflatten(1, (size, -1))[..., -size:].add_(_causal(size, size, scores)[:, None])
            yield slice(start, end), query, key, value, scores.softmax(-1)

    @staticmethod
    def forward(context: Any, query_GQRD: Tensor, key_GKD: Tensor, value_GKD: Tensor) -> Tensor:
        context.save_for_backward(query_GQRD, key_GKD, value_GKD)
        blocks = _Blockwise.blocks(query_GQRD, key_GKD, value_GKD)
        output = torch.cat([weights.bmm(value) for *_, value, weights in blocks], dim=1)
        return output.unflatten(1, query_GQRD.shape[1:3])

    @staticmethod
    def backward(context: Any, d_output_GQRD: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query_GQRD, key_GKD, value_GKD = context.saved_tensors
        d_key_GKD, d_value_GKD = torch.zeros_like(key_GKD), torch.zeros_like(value_GKD)
        d_queries = []
        for rows, query, key, value, weights in _Blockwise.blocks(query_GQRD, key_GKD, value_GKD):
            d_output = d_output_GQRD[:, rows].flatten(1, 2).contiguous()
            d_weights = d_output.bmm(value.mT)
            d_scores = torch._softmax_backward_data(d_weights, weights, -1, weights.dtype)
            d_queries.append(d_scores.bmm(key))
            d_key_GKD[:, : key.shape[1]].add_(query.mT.bmm(d_scores).mT)
            d_value_GKD[:, : key.shape[1]].add_(d_output.mT.bmm(weights).mT)
        return torch.cat(d_queries, dim=1).view_as(query_GQRD), d_key_GKD, d_value_GKD
