"""Which attention kernels a device has, and keeping torch and transformers off unsuitable ones."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sft_core.host.hardware import AMPERE
from sft_core.model.layers import language_model

REPEATED_SDPA = "sdpa_with_repeated_keys"

_HALF_PRECISION = (torch.bfloat16, torch.float16)
_assumed: list[float | None] = []


def capability(device: torch.device) -> float | None:
    """A GPU's compute capability, or None for a CPU."""
    if _assumed:
        return _assumed[-1]
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return major + minor / 10


@contextmanager
def assuming(capability: float | None) -> Iterator[None]:
    """Choose kernels as if on a device of this capability, wherever the tensors really are."""
    _assumed.append(capability)
    try:
        yield
    finally:
        _assumed.pop()


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype in _HALF_PRECISION and (capability(device) or 0) >= AMPERE


def configure(hub_kernels: bool) -> None:
    """Set the kernel options of the whole process. Call it before loading a model."""
    # Left on, transformers fetches unpinned code for norms, RoPE and activations, and runs it.
    os.environ["USE_HUB_KERNELS"] = str(int(hub_kernels))
    # On an H100, SDPA prefers cuDNN, which builds a plan for each new shape. Nearly every batch
    # and every decoded token has one.
    torch.backends.cuda.enable_cudnn_sdp(False)


def come_from_hub() -> bool:
    """Whether the recipe has asked for the Hub's kernels, which then replace ours."""
    return os.environ.get("USE_HUB_KERNELS") == "1"


@contextmanager
def without_tf32() -> Iterator[None]:
    """Multiply float32 in full. TF32, which `train.extra.tf32` turns on, rounds as float16 does."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        # What was read may have been inherited from torch's general setting, and then is again.
        matmul.fp32_precision = "none"
        if matmul.fp32_precision != before:
            matmul.fp32_precision = before


def keep_attention_linear(model: Any, device: torch.device) -> None:
    """Keep attention's memory linear in length on a GPU without FlashAttention. Given grouped key
    heads, SDPA keeps every weight there; given repeated ones, it uses its efficient kernel."""
    lacks_flash = capability(device) is not None and not has_flash(device, model.dtype)
    uses_sdpa = (text := language_model(model)).config._attn_implementation == "sdpa"
    if lacks_flash and uses_sdpa and text._can_set_attn_implementation():
        AttentionInterface.register(REPEATED_SDPA, _sdpa_with_repeated_keys)
        AttentionMaskInterface.register(REPEATED_SDPA, sdpa_mask)
        text.set_attn_implementation(REPEATED_SDPA)


def _sdpa_with_repeated_keys(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> tuple[Tensor, None]:
    repeats, is_decoding = query.shape[1] // key.shape[1], query.shape[2] == 1
    if repeats > 1 and not is_decoding:
        key, value = (each.repeat_interleave(repeats, dim=1) for each in (key, value))
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return sdpa_attention_forward(module, query, key, value, *rest, **options)
