"""Causal attention by plain matrix products, a block of queries at a time.

It serves where no fused kernel does. The backward pass computes each block's weights again, so its
memory grows only linearly with a row's length.

Shapes: G key heads, R query heads for each of those, Q queries, K keys, D the size of a head.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sft_core.model import kernels

# A CPU's block should fit in its cache. A GPU's must be large enough to repay a dozen launches.
_QUERIES_ON_A_CPU, _QUERIES_ON_A_GPU = 128, 512


class Scoring(NamedTuple):
    """How a layer differs from plain causal attention."""

    window: int | None = None
    """How many keys a query sees, its own among them."""
    cap: float | None = None
    """Scores become `cap * tanh(score / cap)`."""


def causal_mask(queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
    """A mask to add to the scores, in which the last query lines up with the last key."""
    hidden = like.new_full((queries, keys), float("-inf"))
    mask = hidden.triu(keys - queries + 1)
    return mask.add_(hidden.tril_(keys - queries - window)) if window else mask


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
    query_GQRD: Tensor, key_GKD: Tensor, value_GKD: Tensor, sinks_GR: Tensor | None, how: Scoring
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
        mask = causal_mask(size, masked, how.window, scores)
        scores.unflatten(1, (size, -1))[..., -masked:].add_(mask[:, None])
        if sinks_GR is not None:
            scores = torch.cat([scores, sinks_GR.repeat(1, size)[..., None]], dim=-1)
        yield _Block(rows, keys, query, key, value, scores.softmax(-1), squashed)


class Blockwise(torch.autograd.Function):
    """The queries are scaled already. A sink is a score that takes weight, and has no value."""

    @staticmethod
    def forward(
        context: Any,
        query_GQRD: Tensor,
        key_GKD: Tensor,
        value_GKD: Tensor,
        sinks_GR: Tensor | None,
        how: Scoring,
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
                d_weights = torch.nn.functional.pad(d_weights, (0, 1))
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
