"""The output layer fused with the loss, in chunks, so that all the logits never exist at once.

Shapes: T tokens, L labels, C labels of a chunk, D the hidden size, V the vocabulary, R the rank
of the layer's LoRA.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from sft_core.model import kernels
from sft_core.model.attention import Unsupported, to_device
from sft_core.model.layers import forward_of, input_device, is_plain, with_forward, without_adapter
from sft_core.model.spec import CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS
from sft_core.model.tree import Tree

# Logits that show the scale, which a cap leaves alone, and the cap.
_TINY, _HUGE = 2.0**-12, 2.0**30

Criterion = Callable[[Tensor], Tensor]
"""Makes one loss of several, such as DPO's of each sequence's. Without one, they are summed."""


class LogitMap(NamedTuple):
    """What a model does to its logits after the output layer: Granite and Cohere scale them, and
    Gemma 2 caps them. Each family has its own settings for that, so it is measured instead."""

    scale: float = 1
    cap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        if self.cap:
            return logits.mul(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits * self.scale

    def slope_at(self, mapped: Tensor) -> Tensor | float:
        """The derivative, given what `apply` returned."""
        return (1 - (mapped / self.cap).square()) * self.scale if self.cap else self.scale


class _Product(NamedTuple):
    """The logits are `hidden @ weight.T + bias`, plus `low @ up.T` if the layer has a LoRA."""

    hidden_LD: Tensor
    weight_VD: Tensor
    bias_V: Tensor | None
    low_LR: Tensor | None = None
    up_VR: Tensor | None = None


_measured: WeakKeyDictionary[Any, LogitMap] = WeakKeyDictionary()


def logit_map_of(model: Any) -> LogitMap:
    if model not in _measured:
        _measured[model] = LogitMap() if input_device(model).type == "meta" else _measure(model)
    return _measured[model]


@contextmanager
def returning_losses(
    model: Any,
    tree: Tree,
    logit_map: LogitMap,
    in_float32: bool = False,
    criterion: Criterion | None = None,
) -> Iterator[None]:
    """Make the model return each label's loss in place of logits. Under autograd it is their sum,
    or what the `criterion` makes of each sequence's."""
    layer, whole = model.get_output_embeddings(), forward_of(model)
    base = without_adapter(layer)
    if not is_plain(base):
        raise Unsupported("the model's output layer is more than a matrix product")
    results: list[Tensor] = []

    def losses(hidden_1TD: Tensor) -> Tensor:
        labels = tree.label_places, tree.label_ids, tree.label_counts.astype(np.float32)
        places_L, targets_L, counts_L = (to_device(each, hidden_1TD.device) for each in labels)
        hidden_LD = hidden_1TD.squeeze(0)[places_L]
        update = () if layer is base or layer.merged else _lora_factors(layer, hidden_LD)
        product = _Product(hidden_LD, base.weight, base.bias, *update)
        if not torch.is_grad_enabled():
            return _label_losses(product, targets_L, logit_map, in_float32).view(1, -1, 1)
        weigh = criterion and partial(_weighed_by, criterion, tree)
        return _FusedLoss.apply(*product, targets_L, weigh or counts_L, logit_map).view(1, 1, 1)

    # The model would scale or cap the losses, as it takes them for logits. They still have to be
    # in its output, on which DeepSpeed hangs the start of the backward pass.
    def unmapped(*inputs: Any, **options: Any) -> Any:
        output = whole(*inputs, **options)
        output["logits"] = results.pop()
        return output

    def keep(_layer: Any, _inputs: Any, output: Tensor) -> Tensor:
        results.append(output)
        return output.detach().clone()

    with (
        with_forward(base, losses),
        nullcontext() if layer is base else with_forward(layer, base.__call__),
        layer.register_forward_hook(keep),
        with_forward(model, unmapped),
    ):
        yield


@contextmanager
def returning_logits_at(layer: Any, places: np.ndarray, in_float32: bool) -> Iterator[None]:
    """Make the layer return logits for these places of the flattened batch alone."""

    def narrow(_layer: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden_BTD, *rest = inputs
        if hidden_BTD.dim() != 3:  # It predicts several tokens at each place.
            return inputs
        return hidden_BTD.flatten(0, -2)[to_device(places, hidden_BTD.device)][None], *rest

    def widened(hidden_1LD: Tensor) -> Tensor:
        return _float32_logits(hidden_1LD, base.weight, base.bias)

    base = without_adapter(layer)
    widens = in_float32 and type(base) is torch.nn.Linear
    with (
        layer.register_forward_pre_hook(narrow),
        with_forward(base, widened) if widens else nullcontext(),
    ):
        yield


def sums_by_sequence(losses_L: Tensor, lengths: Sequence[int]) -> Tensor:
    """In float64, as a criterion may want the small difference between two large sums."""
    return torch.stack([each.sum() for each in losses_L.double().split(list(lengths))])


@torch.no_grad()
def _measure(model: Any) -> LogitMap:
    """Has the output layer return a ramp of known logits, and sees what the model makes of it."""
    ramp = torch.linspace(-100, 100, model.config.get_text_config().vocab_size)
    ramp[:2] = torch.tensor([_TINY, _HUGE])

    def ramp_for(hidden: Tensor) -> Tensor:
        return ramp.to(hidden.device).repeat(*hidden.shape[:-1], 1)

    ids = torch.ones(1, 2, dtype=torch.long, device=input_device(model))
    with with_forward(model.get_output_embeddings(), ramp_for):
        logits = model(input_ids=ids, use_cache=False).logits[0, -1].float().cpu()
    scale, highest = logits[0].item() / _TINY, logits[1].item()
    found = LogitMap(scale, highest if 0 < highest < scale * _HUGE / 2 else None)
    if logits.shape != ramp.shape or not logits.allclose(found.apply(ramp), atol=1e-5):
        raise Unsupported("the model changes its logits after the output layer")
    return found


def _lora_factors(layer: Any, hidden_LD: Tensor) -> tuple[Tensor, Tensor]:
    """Both halves are called, and not read, since ZeRO-3 gathers a weight only for a call."""
    [name] = layer.lora_A
    down, up = layer.lora_A[name], layer.lora_B[name]
    low_LR = down(layer.lora_dropout[name](hidden_LD.to(down.weight.dtype))) * layer.scaling[name]
    up_RV = up(torch.eye(layer.r[name], dtype=low_LR.dtype, device=low_LR.device))
    return low_LR.to(hidden_LD.dtype), up_RV.T.to(hidden_LD.dtype)


def chunk_logits(device: torch.device) -> int:
    return CPU_CHUNK_LOGITS if kernels.capability(device) is None else GPU_CHUNK_LOGITS


def _float32_logits(hidden_LD: Tensor, weight_VD: Tensor, bias_V: Tensor | None) -> Tensor:
    """In bfloat16, a logit between 16 and 32 is rounded to a step of 1/8, and verdicts tie. The
    weight is widened a slice at a time, since all of it would take 2 GB for a 7B model."""
    slices = weight_VD.split(max(1, chunk_logits(hidden_LD.device) // weight_VD.shape[1]))
    logits_LV = torch.cat([linear(hidden_LD.float(), each.float()) for each in slices], dim=-1)
    return logits_LV if bias_V is None else logits_LV + bias_V


def _logits(
    product: _Product, logit_map: LogitMap, in_float32: bool = False
) -> Iterator[tuple[slice, Tensor]]:
    hidden_LD, weight_VD, bias_V, low_LR, up_VR = product
    step = max(1, chunk_logits(hidden_LD.device) // len(weight_VD))
    logits_of = _float32_logits if in_float32 else linear
    for start in range(0, len(hidden_LD), step):
        rows = slice(start, start + step)
        logits_CV = logits_of(hidden_LD[rows].to(weight_VD.dtype), weight_VD, bias_V)
        if low_LR is not None and up_VR is not None:
            logits_CV.addmm_(low_LR[rows].to(logits_CV.dtype), up_VR.T.to(logits_CV.dtype))
        yield rows, logit_map.apply(logits_CV)


def _log_softmax(logits_CV: Tensor) -> Tensor:
    return logits_CV.log_softmax(-1, dtype=torch.float32)


def _label_losses(
    product: _Product, targets_L: Tensor, logit_map: LogitMap, in_float32: bool = False
) -> Tensor:
    chunks = _logits(product, logit_map, in_float32)
    by_chunk = [-_log_softmax(each).gather(1, targets_L[rows, None]) for rows, each in chunks]
    return torch.cat(by_chunk).squeeze(1)


@torch.enable_grad()
def _weighed_by(criterion: Criterion, tree: Tree, losses_L: Tensor) -> tuple[Tensor, Tensor]:
    """The criterion's value, and its derivative by each label's loss, which is that label's weight.
    In DPO, that of a label which both answers have is 0."""
    losses_L = losses_L.detach().requires_grad_()
    in_order = losses_L[to_device(np.concatenate(tree.labels_of), losses_L.device)]
    total = criterion(sums_by_sequence(in_order, list(map(len, tree.labels_of))))
    return total.detach().float(), torch.autograd.grad(total, losses_L)[0]


class _FusedLoss(torch.autograd.Function):
    """A weighted sum of the labels' cross-entropies. It takes gradients in `forward`, so no logit
    is computed twice.

    `weights` has them, or is a function that needs every label's loss to give the total and the
    weights. The gradients of the layer's inputs can be scaled afterwards, label by label. Its own
    are sums over labels, so only if it is trained does such a function cost a second pass.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden_LD: Tensor,
        weight_VD: Tensor,
        bias_V: Tensor | None,
        low_LR: Tensor | None,
        up_VR: Tensor | None,
        targets_L: Tensor,
        weights: Tensor | Callable[[Tensor], tuple[Tensor, Tensor]],
        logit_map: LogitMap,
    ) -> Tensor:
        _, trains_weight, trains_bias, *_ = context.needs_input_grad
        product = _Product(hidden_LD, weight_VD, bias_V, low_LR, up_VR)
        total, losses_L = None, targets_L.new_empty(len(targets_L), dtype=torch.float32)
        if callable(weights) and (trains_weight or trains_bias or up_VR is not None):
            total, weights = weights(_label_losses(product, targets_L, logit_map))
        counts_L = torch.ones_like(losses_L) if callable(weights) else weights
        d_hidden_LD = torch.empty_like(hidden_LD)
        d_weight_VD = counts_L.new_zeros(weight_VD.shape) if trains_weight else None
        d_bias_V = counts_L.new_zeros(len(weight_VD)) if trains_bias else None
        d_low_LR = None if low_LR is None else torch.empty_like(low_LR)
        d_up_VR = None if up_VR is None else counts_L.new_zeros(up_VR.shape)
        for rows, logits_CV in _logits(product, logit_map):
            log_p_CV = _log_softmax(logits_CV)
            target_C1, count_C1 = targets_L[rows, None], counts_L[rows, None]
            picked_C1 = log_p_CV.gather(1, target_C1)
            losses_L[rows] = -picked_C1.squeeze(1)
            # softmax - one_hot. The counts are multiplied in later, on smaller tensors.
            error_CV = log_p_CV.exp_().scatter_(1, target_C1, picked_C1.expm1())
            if logit_map != LogitMap():
                error_CV *= logit_map.slope_at(logits_CV)
            if d_bias_V is not None:
                d_bias_V += counts_L[rows] @ error_CV
            error_CV = error_CV.to(weight_VD.dtype)
            d_hidden_LD[rows] = (error_CV @ weight_VD) * count_C1
            if d_weight_VD is not None:
                d_weight_VD += error_CV.T @ (hidden_LD[rows] * count_C1).to(weight_VD.dtype)
            if not (low_LR is None or up_VR is None or d_low_LR is None or d_up_VR is None):
                d_low_LR[rows] = (error_CV @ up_VR.to(error_CV.dtype)) * count_C1
                d_up_VR += error_CV.T @ (low_LR[rows] * count_C1).to(error_CV.dtype)
        if callable(weights):
            total, counts_L = weights(losses_L)
            d_hidden_LD *= counts_L[:, None]
        context.gradients = d_hidden_LD, d_weight_VD, d_bias_V, d_low_LR, d_up_VR
        return (losses_L * counts_L).sum() if total is None else total

    @staticmethod
    def backward(context: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        scaled = (None if each is None else each.mul_(d_total) for each in gradients)
        return *scaled, None, None, None
