"""Attention over a prefix tree (see tree.py), registered with transformers so no model is patched.

FlashAttention takes the whole tree in one call. Where it does not run, each segment goes through
SDPA or, if no fused kernel serves, through plain matrix products.

Tensor names end in their shape: T tokens in the tree, Q queries and K keys of a segment, H query
heads, G key heads, R query heads for each of those, D the size of a head.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from sft_core.model import kernels
from sft_core.model.tree import Tree

TREE_ATTENTION = "prefix_tree"

# FlashAttention takes heads whose size is a multiple of this.
_HEAD_MULTIPLE = 8
# A CPU's block should fit in its cache. A GPU's must be large enough to repay a dozen launches.
_QUERIES_ON_A_CPU, _QUERIES_ON_A_GPU = 128, 512


class Unsupported(Exception):
    """This model cannot run on a tree, for the reason given."""


class _Indices(NamedTuple):
    """As in `Tree`, on one device."""

    positions: Tensor
    keys: Tensor
    query_offsets: Tensor
    key_offsets: Tensor
    labelled: Tensor
    """The places that have a label, each once."""


class Segments:
    """A tree's indices, copied to a device once for all of its layers."""

    def __init__(self, tree: Tree) -> None:
        offsets = (each.astype(np.int32) for each in (tree.query_offsets, tree.key_offsets))
        labelled = np.unique(tree.label_places)
        self._arrays: list[np.ndarray] = [tree.positions, tree.keys, *offsets, labelled]
        self._copies: dict[torch.device, _Indices] = {}
        self.query_lengths: list[int] = np.diff(tree.query_offsets).tolist()
        self.key_lengths: list[int] = np.diff(tree.key_offsets).tolist()
        self.tokens, self.branches = len(tree.ids), len(tree.keys) > len(tree.ids)
        self.calls = 0

    def on(self, device: torch.device) -> _Indices:
        if device not in self._copies:
            self._copies[device] = _Indices(*(to_device(each, device) for each in self._arrays))
        return self._copies[device]

    def as_arguments(self, device: torch.device) -> dict[str, Any]:
        """For a model's forward pass. Falcon hands only the position ids down to its attention."""
        position_ids: Any = self.on(device).positions[None]
        position_ids.segments = self
        return {"position_ids": position_ids, "segments": self}

    @staticmethod
    def among(options: Mapping[str, Any]) -> "Segments | None":
        return options.get("segments") or getattr(options.get("position_ids"), "segments", None)


@dataclass(frozen=True)
class _Window:
    """Stands in for a sliding window's mask, so it reaches just the layers that the mask would."""

    size: int

    def __getitem__(self, _queries: Any) -> Self:
        """Gemma 4 slices its masks for the layers that share keys. A window is relative."""
        return self


class _ScoreRule(NamedTuple):
    """How a layer differs from plain causal attention."""

    window: int | None = None
    """How many keys a query sees, its own among them."""
    cap: float | None = None
    """Scores become `cap * tanh(score / cap)`."""


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def register_attention() -> None:
    AttentionInterface.register(TREE_ATTENTION, _tree_attention)
    AttentionMaskInterface.register(TREE_ATTENTION, _tree_mask)


def _tree_mask(
    config: Any, dtype: torch.dtype, device: torch.device, local_size: int | None = None, **_: Any
) -> Tensor | _Window | None:
    if getattr(config, "alibi", False):  # Falcon adds its bias to this.
        return torch.zeros(1, 1, 1, 1, dtype=dtype, device=device)
    return _Window(local_size) if local_size else None


def _tree_attention(
    module: torch.nn.Module,
    query_1HTD: Tensor,
    key_1GTD: Tensor,
    value_1GTD: Tensor,
    attention_mask: Tensor | _Window | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """`s_aux` is transformers' name for attention sinks."""
    bias = attention_mask if isinstance(attention_mask, Tensor) else None
    segments, (_, heads, tokens, size) = Segments.among(options), query_1HTD.shape
    if segments is None or (bias is not None and bias.shape != (1, heads, 1, tokens)):
        raise Unsupported("the model builds its own attention mask")
    # Any further tensor asks for a kind of attention that a tree does not have. A sparse one's
    # indices would pass the self-check, as they leave nothing out of a short row.
    if asked := [k for k, each in options.items() if torch.is_tensor(each) and k != "position_ids"]:
        raise Unsupported(f"the model's attention uses {asked[0]}")
    has_no_kernel = softcap or s_aux is not None
    if has_no_kernel and (dropout or getattr(module, "attention_dropout", 0)):
        raise Unsupported("the model's attention has dropout together with a cap or sinks")
    segments.calls += 1

    query_THD, key_TGD, value_TGD = (
        tensor.squeeze(0).transpose(0, 1) for tensor in (query_1HTD, key_1GTD, value_1GTD)
    )
    indices, scaling = segments.on(query_THD.device), scaling or size**-0.5
    if bias is not None:
        bias_TH = bias[0, :, 0].T[indices.positions]
        query_THD, key_TGD, value_TGD = _with_bias(query_THD * scaling, key_TGD, value_TGD, bias_TH)
        scaling = 1.0
    if segments.branches:
        key_TGD, value_TGD = (each.index_select(0, indices.keys) for each in (key_TGD, value_TGD))
    window = attention_mask.size if isinstance(attention_mask, _Window) else None
    if _can_use_flash(query_THD, value_TGD) and not (dropout or has_no_kernel):
        output_THD = _flash_kernel()(
            *(query_THD, key_TGD, value_TGD, indices.query_offsets, indices.key_offsets),
            *(max(segments.query_lengths), max(segments.key_lengths)),
            scale=scaling,
            window_size=(window - 1 if window else -1, 0),
        )
    else:
        tensors = query_THD * scaling, key_TGD, value_TGD, s_aux
        output_THD = _segment_by_segment(*tensors, segments, _ScoreRule(window, softcap), dropout)
    return output_THD[None, ..., : value_1GTD.shape[-1]], None


def _with_bias(
    query_THD: Tensor, key_TGD: Tensor, value_TGD: Tensor, bias_TH: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """ALiBi adds to each score a number that depends only on the head and the key's depth. Made
    one more dimension of the key, against a 1 in the query, it needs no kernel of its own."""
    repeats = query_THD.shape[1] // key_TGD.shape[1]
    key_THD, value_THD = (each.repeat_interleave(repeats, 1) for each in (key_TGD, value_TGD))
    extra = _HEAD_MULTIPLE - query_THD.shape[-1] % _HEAD_MULTIPLE
    key_THD = torch.cat([key_THD, pad(bias_TH[..., None].to(key_THD), (0, extra - 1))], dim=-1)
    return pad(query_THD, (0, extra), value=1), key_THD, pad(value_THD, (0, extra))


def _can_use_flash(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    suits = size == value.shape[-1] <= 256 and size % _HEAD_MULTIPLE == 0
    return suits and kernels.has_flash(query.device, query.dtype)


@cache
def _flash_kernel() -> Callable[..., Any]:
    """Torch's own variable-length FlashAttention, which needs no compiled flash-attn package."""
    from torch.nn.attention.varlen import varlen_attn

    # Torch 2.11 accepts grouped key heads as they are; later versions need `enable_gqa`.
    must_tell = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return partial(varlen_attn, enable_gqa=True) if must_tell else varlen_attn


def _segment_by_segment(
    query_THD: Tensor,
    key_TGD: Tensor,
    value_TGD: Tensor,
    sinks_H: Tensor | None,
    segments: Segments,
    how: _ScoreRule,
    dropout: float,
) -> Tensor:
    """The fallback where FlashAttention does not run. R query heads share each key head."""
    on_gpu, groups = kernels.capability(query_THD.device) is not None, (key_TGD.shape[1], -1)
    sinks_GR = None if sinks_H is None else sinks_H.unflatten(0, groups)
    # On a CPU, SDPA takes twice as long over bfloat16 as plain matrix products do.
    is_slow = not on_gpu and query_THD.dtype == torch.bfloat16

    def attend(query_GQRD: Tensor, key_GKD: Tensor, value_GKD: Tensor) -> Tensor:
        window = how.window if how.window and how.window < key_GKD.shape[1] else None
        if not dropout and (is_slow or window or how.cap or sinks_GR is not None):
            tensors = query_GQRD, key_GKD, value_GKD, sinks_GR
            return _Blockwise.apply(*tensors, _ScoreRule(window, how.cap))
        return _sdpa(query_GQRD, key_GKD, value_GKD, window, dropout, on_gpu)

    pieces = map(
        attend,
        query_THD.unflatten(1, groups).transpose(0, 1).split(segments.query_lengths, dim=1),
        key_TGD.transpose(0, 1).split(segments.key_lengths, dim=1),
        value_TGD.transpose(0, 1).split(segments.key_lengths, dim=1),
    )
    return torch.cat([piece_GQRD.transpose(0, 1) for piece_GQRD in pieces]).flatten(1, 2)


def _sdpa(
    query_GQRD: Tensor, key: Tensor, value: Tensor, window: int | None, dropout: float, on_gpu: bool
) -> Tensor:
    """One segment through torch's SDPA. On a GPU the keys are repeated and the mask is symbolic,
    since with grouped heads or a mask tensor its memory would grow with the length squared."""
    (_, queries, repeats, _), keys = query_GQRD.shape, key.shape[1]
    key, value, mask = key.unsqueeze(1), value.unsqueeze(1), None
    if on_gpu:
        key, value = key.repeat(1, repeats, 1, 1), value.repeat(1, repeats, 1, 1)
    if window or (queries != keys and not on_gpu):
        mask = _causal_mask(queries, keys, window, query_GQRD)
    elif queries != keys:
        mask = causal_lower_right(queries, keys)
    options: dict[str, Any] = {"is_causal": mask is None, "scale": 1, "enable_gqa": not on_gpu}
    query_GRQD = query_GQRD.transpose(1, 2)
    output_GRQD = scaled_dot_product_attention(query_GRQD, key, value, mask, dropout, **options)
    return output_GRQD.transpose(1, 2)


def _causal_mask(queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
    """A mask to add to the scores, in which the last query lines up with the last key."""
    hidden = like.new_full((queries, keys), float("-inf"))
    mask = hidden.triu(keys - queries + 1)
    return mask.add_(hidden.tril_(keys - queries - window)) if window else mask


class _Blockwise(torch.autograd.Function):
    """Causal attention by plain matrix products, a block of queries at a time.

    The backward pass computes each block's weights again, so its memory grows only linearly with a
    row's length. The queries are scaled already. A sink is a score that takes weight, and has no
    value.
    """

    @staticmethod
    def forward(
        context: Any,
        query_GQRD: Tensor,
        key_GKD: Tensor,
        value_GKD: Tensor,
        sinks_GR: Tensor | None,
        how: _ScoreRule,
    ) -> Tensor:
        context.save_for_backward(query_GQRD, key_GKD, value_GKD, sinks_GR)
        context.how = how
        outputs = [
            block.weights[..., : block.key.shape[1]].bmm(block.value)
            for block in _blocks(query_GQRD, key_GKD, value_GKD, sinks_GR, how)
        ]
        return torch.cat(outputs, dim=1).unflatten(1, query_GQRD.shape[1:3])

    @staticmethod
    def backward(context: Any, d_output_GQRD: Tensor) -> tuple[Tensor | None, ...]:
        query_GQRD, key_GKD, value_GKD, sinks_GR = context.saved_tensors
        d_key_GKD, d_value_GKD = torch.zeros_like(key_GKD), torch.zeros_like(value_GKD)
        d_sinks_GR = None if sinks_GR is None else torch.zeros_like(sinks_GR)
        d_queries = []
        for block in _blocks(query_GQRD, key_GKD, value_GKD, sinks_GR, context.how):
            d_output, weights = d_output_GQRD[:, block.queries].flatten(1, 2), block.weights
            d_output = d_output.contiguous()
            d_weights = d_output.bmm(block.value.mT)
            if d_sinks_GR is not None:
                d_weights = pad(d_weights, (0, 1))
            d_scores = torch._softmax_backward_data(d_weights, weights, -1, weights.dtype)
            if d_sinks_GR is not None:
                d_sinks_GR += d_scores[..., -1].unflatten(1, (-1, d_sinks_GR.shape[1])).sum(1)
                d_scores, weights = d_scores[..., :-1], weights[..., :-1]
            if block.squashed is not None:
                d_scores = d_scores * (1 - block.squashed.square())
            d_queries.append(d_scores.bmm(block.key))
            d_key_GKD[:, block.keys].add_(block.query.mT.bmm(d_scores).mT)
            d_value_GKD[:, block.keys].add_(d_output.mT.bmm(weights).mT)
        d_query_GQRD = torch.cat(d_queries, dim=1).view_as(query_GQRD)
        return d_query_GQRD, d_key_GKD, d_value_GKD, d_sinks_GR, None


class _Block(NamedTuple):
    queries: slice
    keys: slice
    query: Tensor
    key: Tensor
    value: Tensor
    weights: Tensor
    squashed: Tensor | None
    """`tanh(score / cap)`."""


def _blocks(
    query_GQRD: Tensor, key_GKD: Tensor, value_GKD: Tensor, sinks_GR: Tensor | None, how: _ScoreRule
) -> Iterator[_Block]:
    queries, past = query_GQRD.shape[1], key_GKD.shape[1] - query_GQRD.shape[1]
    on_gpu = kernels.capability(query_GQRD.device) is not None
    step = _QUERIES_ON_A_GPU if on_gpu else _QUERIES_ON_A_CPU
    for start in range(0, queries, step):
        size = min(step, queries - start)
        first_key = max(0, past + start + 1 - how.window) if how.window else 0
        rows, keys = slice(start, start + size), slice(first_key, past + start + size)
        query = query_GQRD[:, rows].flatten(1, 2).contiguous()
        key, value = (each[:, keys].contiguous() for each in (key_GKD, value_GKD))
        scores, squashed = query.bmm(key.mT), None
        if how.cap:
            squashed = scores.div_(how.cap).tanh_()
            scores = squashed * how.cap
        masked = key.shape[1] if how.window else size  # Without a window, all see the older keys.
        mask = _causal_mask(size, masked, how.window, scores)
        scores.unflatten(1, (size, -1))[..., -masked:].add_(mask[:, None])
        if sinks_GR is not None:
            scores = torch.cat([scores, sinks_GR.repeat(1, size)[..., None]], dim=-1)
        yield _Block(rows, keys, query, key, value, scores.softmax(-1), squashed)
