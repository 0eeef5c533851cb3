"""Whether a model is one that continues text. transformers also lists as causal language models
some that need an image, and some that read in both directions."""

import traceback
from typing import Any

import torch
from torch import Tensor

from sft_core.base.errors import BadInput
from sft_core.model.layers import input_device
from sft_core.model.spec import ROUNDING

_HALF = 8
_ODD_LENGTH = 67


def check_continues_text(model: Any) -> None:
    """On the `meta` device, only the model's word says whether it looks ahead. Leaves the model in
    evaluation mode."""
    if model.config.is_encoder_decoder:
        raise _refusal(model, "is an encoder and a decoder")
    ids = torch.arange(1, 2 * _HALF + 1)
    first, second = (_logits(model.eval(), each) for each in (ids, ids.clamp(max=_HALF)))
    if first is not None and first.shape[:-1] != (1, len(ids)):
        raise _refusal(model, "does not predict a token at each position")
    if first is None or second is None or first.is_meta:
        looks_ahead = claims_to_be_causal(model) is False
    else:
        earlier, later = (first.float() - second.float()).abs().split(_HALF, dim=1)
        rounding = ROUNDING[str(model.dtype).removeprefix("torch.")]
        looks_ahead = bool(earlier.mean() > rounding * later.mean())
    if looks_ahead:
        raise _refusal(model, "sees the tokens that it is to predict, and would learn to copy them")


def check_trains_on_any_length(model: Any) -> None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    if not 0 < limit < _ODD_LENGTH:
        _logits(model.train(), torch.ones(_ODD_LENGTH, dtype=torch.long))
    model.eval()


@torch.no_grad()
def _logits(model: Any, ids: Tensor) -> Tensor | None:
    """None if a model on `meta` asks for a tensor's value, or for the kernel of a real device."""
    device = input_device(model)
    try:
        return model(input_ids=ids[None].to(device), use_cache=False).logits
    except Exception as error:
        if _is_about_arguments(error):
            raise _refusal(model, f"does not run on text alone ({error})") from None
        if device.type != "meta":
            raise
    return None


def _refusal(model: Any, reason: str) -> BadInput:
    return BadInput(f"model.name: a {type(model).__name__} {reason}. Name a causal language model.")


def _is_about_arguments(error: Exception) -> bool:
    """Not if it is from a library of kernels, which may only want another device."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
    is_of_the_kind = isinstance(error, TypeError | ValueError | AttributeError)
    return is_of_the_kind and packages <= {"sft_core", "torch", "transformers"}


def claims_to_be_causal(model: Any) -> bool | None:
    """What its attention layers say. Some older ones say nothing, or no, and get a causal mask."""
    claims = [
        each.is_causal for each in model.get_decoder().modules() if hasattr(each, "is_causal")
    ]
    if getattr(model.config.get_text_config(), "is_decoder", None) is False and not claims:
        return False
    return any(claims) if claims else None
