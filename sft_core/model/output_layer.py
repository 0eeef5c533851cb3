"""The output layer fused with the loss, in chunks, so that all the logits never exist at once.

Shapes: T tokens, L labels, C labels of a chunk, D the hidden size, V the vocabulary.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from sft_core.model import kernels
from sft_core.model.attention import to_device
from sft_core.model.spec import CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS
from sft_core.model.tree import Tree


def chunk_logits(device: torch.device) -> int:
    return CPU_CHUNK_LOGITS if kernels.capability(device) is None else GPU_CHUNK_LOGITS


def returning_losses(
    layer: torch.nn.Linear, tree: Tree, in_float32: bool = False
) -> AbstractContextManager[None]:
    """Make the layer return each label's loss in place of logits; under autograd, their sum."""

    def forward(hidden_1TD: Tensor) -> Tensor:
        labels = tree.label_places, tree.label_ids, tree.label_counts.astype(np.float32)
        places_L, targets_L, counts_L = (to_device(each, hidden_1TD.device) for each in labels)
        hidden_LD = hidden_1TD.squeeze(0)[places_L]
        if torch.is_grad_enabled():
            total = _SummedLoss.apply(hidden_LD, layer.weight, layer.bias, targets_L, counts_L)
            return total.view(1, 1, 1)
        chunks = _log_probabilities(hidden_LD, layer.weight, layer.bias, in_float32)
        losses = [-each_CV.gather(1, targets_L[rows, None]) for rows, each_CV in chunks]
        return torch.cat(losses).unsqueeze(0)

    return _with_forward(layer, forward)


def returning_float32_logits(
    layer: torch.nn.Linear, places: np.ndarray
) -> AbstractContextManager[None]:
    """Make the layer return float32 logits, for these places of the flattened batch alone."""

    def forward(hidden_BTD: Tensor) -> Tensor:
        hidden_LD = hidden_BTD.flatten(0, 1)[to_device(places, hidden_BTD.device)]
        return _float32_logits(hidden_LD, layer.weight, layer.bias).unsqueeze(0)

    return _with_forward(layer, forward)


@contextmanager
def _with_forward(layer: torch.nn.Linear, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Replacing only `forward` keeps the layer's hooks, by which ZeRO-3 gathers its weight."""
    # In a model that is split over devices, accelerate's own `forward` fetches the weight, and
    # then calls this one.
    name = "_old_forward" if hasattr(layer, "_hf_hook") else "forward"
    own = getattr(layer, name)
    setattr(layer, name, forward)
    try:
        yield
    finally:
        setattr(layer, name, own)


def _float32_logits(hidden_LD: Tensor, weight_VD: Tensor, bias_V: Tensor | None) -> Tensor:
    """In bfloat16, a logit between 16 and 32 is rounded to a step of 1/8, and verdicts tie. The
    weight is widened a slice at a time, since all of it would take 2 GB for a 7B model."""
    slices = weight_VD.split(max(1, chunk_logits(hidden_LD.device) // weight_VD.shape[1]))
    logits_LV = torch.cat([linear(hidden_LD.float(), each.float()) for each in slices], dim=1)
    return logits_LV if bias_V is None else logits_LV + bias_V


def _log_probabilities(
    hidden_LD: Tensor, weight_VD: Tensor, bias_V: Tensor | None, in_float32: bool = False
) -> Iterator[tuple[slice, Tensor]]:
    step = max(1, chunk_logits(hidden_LD.device) // len(weight_VD))
    logits_of = _float32_logits if in_float32 else linear
    for start in range(0, len(hidden_LD), step):
        rows = slice(start, start + step)
        logits_CV = logits_of(hidden_LD[rows].to(weight_VD.dtype), weight_VD, bias_V)
        yield rows, logits_CV.log_softmax(-1, dtype=torch.float32)


class _SummedLoss(torch.autograd.Function):
    """The summed cross-entropy. It takes gradients in `forward`, so no logit is computed twice."""

    @staticmethod
    def forward(
        context: Any,
        hidden_LD: Tensor,
        weight_VD: Tensor,
        bias_V: Tensor | None,
        targets_L: Tensor,
        counts_L: Tensor,
    ) -> Tensor:
        _, trains_weight, trains_bias, *_ = context.needs_input_grad
        total = counts_L.new_zeros(())
        d_hidden_LD = torch.empty_like(hidden_LD)
        d_weight_VD = counts_L.new_zeros(weight_VD.shape) if trains_weight else None
        d_bias_V = counts_L.new_zeros(len(weight_VD)) if trains_bias else None
        for rows, log_p_CV in _log_probabilities(hidden_LD, weight_VD, bias_V):
            target_C1, count_C1 = targets_L[rows, None], counts_L[rows, None]
            picked_C1 = log_p_CV.gather(1, target_C1)
            total -= (picked_C1 * count_C1).sum()
            # softmax - one_hot. The counts are multiplied in later, on smaller tensors.
            error_CV = log_p_CV.exp_().scatter_(1, target_C1, picked_C1.expm1())
            if d_bias_V is not None:
                d_bias_V += counts_L[rows] @ error_CV
            error_CV = error_CV.to(weight_VD.dtype)
            d_hidden_LD[rows] = (error_CV @ weight_VD) * count_C1
            if d_weight_VD is not None:
                d_weight_VD += error_CV.T @ (hidden_LD[rows] * count_C1).to(weight_VD.dtype)
        context.gradients = d_hidden_LD, d_weight_VD, d_bias_V
        return total

    @staticmethod
    def backward(context: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return *(None if each is None else each.mul_(d_total) for each in gradients), None, None
