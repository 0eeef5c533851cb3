"""Chooses the fast path only after seeing it give the plain path's losses, on this very model."""

import logging
import traceback
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sft_core.base.errors import BadInput
from sft_core.model import kernels, liger
from sft_core.model.attention import Unsupported
from sft_core.model.layers import input_device
from sft_core.model.paths import ModelPath, PlainPath, TreePath
from sft_core.model.spec import ROUNDING
from sft_core.text.token_rows import Tokens

log = logging.getLogger(__name__)


def choose_path(
    model: Any, ids: np.ndarray, longest: int, wanted: bool
) -> tuple[ModelPath, str | None]:
    """The path to use and, if it is the plain one, why. `ids` are real text to try both on. Leaves
    the model in evaluation mode."""
    model.eval()
    with kernels.without_tf32():
        reason = _why_not_tree(model, ids, longest) if wanted else "train.share_prefixes is off"
    if reason:
        log.log(logging.WARNING if wanted else logging.INFO, "Using the plain path: %s", reason)
        return PlainPath(model), reason
    return TreePath(model), None


def fusing_figures(path: ModelPath) -> dict[str, Any]:
    """Whose fused operations a chosen path runs and, if they are not Liger's, why."""
    if path.name == "plain" or kernels.come_from_hub():
        return {"fused_by": None, "no_liger_because": None}
    because = liger.unused_because(path.model)
    return {"fused_by": "sft" if because else "liger", "no_liger_because": because}


def probe(ids: np.ndarray, length: int) -> np.ndarray:
    """The first tokens of the real rows, so that a test's losses are of a realistic size."""
    return np.resize(ids[:length], length)


def obstacle_in_config(model: Any, longest: int) -> str | None:
    """What the model's config says that rules out the fast path."""
    config = model.config.get_text_config()
    for setting in ("attention_chunk_size", "window_size"):  # Llama 4's, and GPT-Neo's.
        if 0 < (window := getattr(config, setting, None) or 0) < longest:
            return f"the model attends to {window:,} tokens, and the longest row has {longest:,}"
    return None


def _why_not_tree(model: Any, ids: np.ndarray, longest: int) -> str | None:
    if obstacle := obstacle_in_config(model, longest):
        return obstacle
    text = probe(ids, min(48, max(longest, 12)))
    # The same shape of tree twice, with only the tokens of its other branches changed.
    first, second = _branching(text, shift=1), _branching(text, shift=2)
    expected = np.concatenate(PlainPath(model).losses(first))
    try:
        with liger.on_trial(model), closing(TreePath(model)) as path:
            got, again = path.losses(first), path.losses(second)
    except Unsupported as reason:
        return str(reason)
    except (TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
        return f"the model fails on a tree ({type(error).__name__}: {error})"

    allowed = ROUNDING[str(model.dtype).removeprefix("torch.")] * expected.mean()
    if not (difference := np.abs(np.concatenate(got) - expected).mean()) <= allowed:
        return f"on a tree, the model's losses differ by {difference:.2g} a token"
    if not np.abs(got[0] - again[0]).mean() <= allowed / 10:
        return "on a tree, one branch changes the losses of another"
    return None


def _branching(text: np.ndarray, shift: int) -> list[Tokens]:
    """Three rows: the text, one that shares its first third, and one that shares none of it.
    Every other token has a label, so that the last layer has positions to skip."""
    fork = len(text) // 3
    rows = [text]
    for shared in (fork, 0):
        # Token 0 sorts first, so these come before the text, where a leak would reach the text.
        rest = np.roll(text, shift * fork)[shared + 1 :]
        rows.append(np.concatenate([text[:shared], [0], rest]))
    return [Tokens(ids.astype(np.int32), np.arange(len(ids) - 1, 0, -2)[::-1]) for ids in rows]


# JOINED: Whether a model is one that continues text. transformers also lists as causal language
# JOINED: models some that need an image, and some that read in both directions.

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
