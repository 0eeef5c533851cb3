"""The router's loss of a mixture of experts, in a form that adds up over micro-batches.

transformers pools the tokens of every layer, and takes the number of experts times the sum, over
experts, of the share of tokens sent to one times the mean probability that it was given. That is
a product of two sums, so a step's loss is not the sum of its micro-batches' losses. Their loads do
add up: a load has each expert's tokens in its first row, and its summed probability in the second.

Shapes: T positions, E experts, K experts for each token.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sft_core.base.errors import BadInput
from sft_core.model.layers import input_device

_FORMULA = "load_balancing_loss_func"  # Each family has a function of its own under this name.
_PROBE_TOKENS = 6
_TOLERANCE = 1e-5


class Router(NamedTuple):
    top_k: int
    coefficient: float = 1

    def load(self, logits: Sequence[Tensor], rows_T: Tensor) -> Tensor:
        """`logits` are each router's. A position counts once for each row that it is in."""
        loads = []
        for logits_TE in logits:
            probabilities_TE = logits_TE.to(rows_T.device).softmax(-1)
            chosen_TK = probabilities_TE.topk(self.top_k).indices
            tokens_E = rows_T.new_zeros(logits_TE.shape[-1])
            tokens_E.index_add_(0, chosen_TK.flatten(), rows_T.repeat_interleave(self.top_k))
            loads.append(torch.stack([tokens_E, (probabilities_TE * rows_T[:, None]).sum(0)]))
        return torch.stack(loads).sum(0)

    def loss(self, part_2E: Tensor, whole_2E: Tensor) -> Tensor:
        """The share of a step's loss that is due to a part of its load, before the coefficient."""
        tokens_E = whole_2E[0].detach()
        routed = tokens_E.sum() / self.top_k
        return len(tokens_E) * (tokens_E / routed * part_2E[1] / routed).sum()


def check_router_loss(model: Any, setting: float | None, adapts_experts: bool) -> bool:
    """Whether `train.router_loss` asks for a loss that the model has. Raises if that cannot be
    trained. It needs no weights, so the model may be on the `meta` device."""
    if not (adapts_experts if setting is None else setting):
        return False
    if not (formula := _own_formula(model)):
        if setting:
            raise _refusal(model, "has no router's loss in transformers")
        return False
    if not _is_usual(formula):
        raise _refusal(model, "has a router's loss of its own kind, which sft cannot split")
    return True


@torch.no_grad()
def router_of(model: Any, setting: float | None, adapts_experts: bool) -> Router | None:
    """The loss to train, if any. Each family has its own settings for the coefficient and for the
    experts of a token, so both are measured. Leaves the model in evaluation mode."""
    if not check_router_loss(model, setting, adapts_experts):
        return None
    ids = torch.arange(_PROBE_TOKENS, device=input_device(model))[None]
    # A sum over no labels is 0, which leaves the router's term alone in the loss.
    no_labels = {"labels": torch.full_like(ids, -100), "num_items_in_batch": 1}
    output = model.eval()(input_ids=ids, use_cache=False, output_router_logits=True, **no_labels)
    own = float(f"{output.loss / output.aux_loss:.6g}")
    coefficient, logits = setting or own, output.router_logits
    rows_T = torch.ones(_PROBE_TOKENS, device=ids.device)
    if math.isfinite(coefficient) and all(each.shape[:-1] == rows_T.shape for each in logits):
        for top_k in range(1, logits[0].shape[-1] + 1):
            if _gives(output.aux_loss, Router(top_k), logits, rows_T):
                return Router(top_k, coefficient) if coefficient else None
    raise _refusal(model, "has a router's loss that its routers' logits do not account for")


def _own_formula(model: Any) -> Callable[..., Any] | None:
    """None also for a dense member of a family of mixtures, in which no module is a router."""
    forward = inspect.unwrap(type(model).forward)
    if _FORMULA not in forward.__code__.co_names:
        return None
    recorded = (getattr(each, "_can_record_outputs", None) or {} for each in model.modules())
    recorders = tree_leaves([each.get("router_logits") for each in recorded])
    routers = {getattr(each, "target_class", each) for each in recorders}
    has_router = any(type(each) in routers for each in model.modules())
    return forward.__globals__.get(_FORMULA) if has_router else None


def _is_usual(formula: Callable[..., Any]) -> bool:
    """Tries it on two layers of four experts, with a row of two tokens and one of padding."""
    logits = torch.arange(24.0, device="cpu").square().sin().view(2, 3, 4).unbind()
    rows_T = logits[0].new_tensor([1, 1, 0])
    with suppress(TypeError, ValueError, IndexError, RuntimeError):
        return _gives(formula(logits, 4, 2, rows_T[None]), Router(top_k=2), logits, rows_T)
    return False


def _gives(expected: Tensor, router: Router, logits: Sequence[Tensor], rows_T: Tensor) -> bool:
    load_2E = router.load(logits, rows_T)
    return math.isclose(router.loss(load_2E, load_2E), expected, rel_tol=_TOLERANCE)


def _refusal(model: Any, reason: str) -> BadInput:
    return BadInput(
        f"train.router_loss: this {model.config.model_type} model {reason}. To train without it: "
        "--set train.router_loss=0"
    )
