"""Whether a model is one that continues text. transformers also lists as causal language models
some that need an image, and some that read in both directions."""

import traceback
from typing import Any

import torch

from sft_core.base.errors import BadInput
from sft_core.model.layers import input_device, text_modules
from sft_core.model.spec import ROUNDING

_TOKENS = 16
_ADVICE = "Name a causal language model."


@torch.no_grad()
def check_continues_text(model: Any) -> None:
    """Run the model on token ids alone. On the `meta` device, that shows only what needs no values.
    Leaves the model in evaluation mode."""
    name = f"model.name: a {type(model).__name__}"
    looks_ahead = BadInput(
        f"{name} sees the tokens that it is to predict, so it would learn only to copy them. "
        + _ADVICE
    )
    if model.config.is_encoder_decoder:
        raise BadInput(f"{name} is an encoder and a decoder. {_ADVICE}")
    is_meta, size = input_device(model.eval()).type == "meta", _TOKENS // 2
    ids = torch.arange(1, _TOKENS + 1, device=input_device(model))[None]
    changed = torch.cat([ids[:, :size], ids[:, :size]], dim=1)
    try:
        first, second = (model(input_ids=each, use_cache=False).logits for each in (ids, changed))
    except Exception as error:
        if _is_refusal(error):
            raise BadInput(f"{name} does not run on text alone ({error}). {_ADVICE}") from None
        if not is_meta:
            raise
        first = None  # It has asked for a tensor's value, or for a kernel of a real device.
    if first is not None and first.shape[:-1] != ids.shape:
        raise BadInput(f"{name} does not predict a token at each position. {_ADVICE}")
    if is_meta:
        if claims_to_be_causal(model) is False:
            raise looks_ahead
        return
    earlier, later = (first.float() - second.float()).abs().split(size, dim=1)
    if earlier.mean() > ROUNDING[str(model.dtype).removeprefix("torch.")] * later.mean():
        raise looks_ahead


def _is_refusal(error: Exception) -> bool:
    """Whether it is about the arguments, and from no kernel library that may want another device."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
    is_about_arguments = isinstance(error, TypeError | ValueError | AttributeError)
    return is_about_arguments and packages <= {"sft_core", "torch", "transformers"}


def claims_to_be_causal(model: Any) -> bool | None:
    """What its attention layers say. Some older ones say nothing, or no, and get a causal mask."""
    claims = [each.is_causal for each in text_modules(model) if hasattr(each, "is_causal")]
    if getattr(model.config.get_text_config(), "is_decoder", None) is False and not claims:
        return False
    return any(claims) if claims else None
