"""A model on the `meta` device: every shape and no weights, so even a 70B takes only seconds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode
from transformers.initialization import no_init_weights

from sft_core.base.errors import BadInput
from sft_core.config.settings.model import Attention, Precision
from sft_core.model import kernels
from sft_core.model.layers import replaced
from sft_core.model.loading import from_config, load_config
from sft_core.model.lora import Targets

META = torch.device("meta")


def skeleton(
    folder: Path,
    dtype: Precision,
    attention: Attention = "auto",
    trust_remote_code: bool = False,
    device: torch.device = META,
) -> Any:
    """Build the model from the folder's config alone. On a real device its weights are random."""
    config = load_config(folder, trust_remote_code)
    # bfloat16 stands in for float16: it is as large, and more `meta` operations take it.
    precision = torch.float32 if dtype == "float32" else torch.bfloat16
    # flash-attn saves what SDPA's fused kernels do.
    kernel = attention if attention in ("sdpa", "eager") else None
    with device:
        return from_config(config, precision, kernel, trust_remote_code)


def add_lora(model: Any, targets: Targets) -> None:
    with no_init_weights(), targets.adapting():  # Drawing them takes seconds, even on `meta`.
        try:
            get_peft_model(model, targets.config(), autocast_adapter_dtype=False)
        except ValueError as error:
            raise BadInput(f"lora.modules: PEFT cannot adapt these layers: {error}") from None


@contextmanager
def as_on_device(capability: float | None) -> Iterator[None]:
    """Have a skeleton's passes save what they would on a GPU of that capability, or on a CPU."""
    # PEFT turns autocast off around adapted experts, and `meta` has none to turn off.
    no_autocast = replaced(torch, "autocast", lambda *_, **__: nullcontext())
    with kernels.assuming(capability), _DeviceKernels(), no_autocast:
        yield


class _DeviceKernels(TorchFunctionMode):
    """Swaps in a real device's fused kernels, since the `meta` device would use unfused ones."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__bool__ and args[0].is_meta:
            return True  # Models ask whether each row is one unpadded sequence, and each is.
        if function is functional.scaled_dot_product_attention:
            function = _attention
        if function is torch._grouped_mm:
            function = _grouped_mm
        if function is functional.dropout and kernels.capability(META) is not None:
            function = _dropout
        return function(*args, **(kwargs or {}))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Imitate SDPA's choice of kernel. All the fused ones save the same tensors."""
    mask = None if isinstance(attn_mask, CausalBias) else attn_mask
    if kernels.capability(META) is None:
        is_fused = not dropout_p
    else:
        takes_groups = mask is None and kernels.has_flash(META, query.dtype)
        is_fused = takes_groups or key.shape[1] == query.shape[1]
    if not is_fused:
        return functional.scaled_dot_product_attention(
            query, key, value, mask, dropout_p, is_causal, **options
        )
    if mask is not None and mask.dtype == torch.bool:
        mask = mask.to(query.dtype)
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, attn_mask=mask)[0][..., : value.shape[-1]]


def _grouped_mm(rows: Tensor, experts: Tensor, **_: Any) -> Tensor:
    """On `meta` it takes only bfloat16. A product with one expert saves the same two storages."""
    return rows @ experts[0]


def _dropout(values: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    """Dropout as on CUDA, which saves a mask of one byte for each value."""
    return torch.native_dropout(values, p, True)[0] if training and p else values
