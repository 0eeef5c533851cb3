"""The worker that measures a memory profile on a meta model, with the recipe's LoRA.

A meta model is one on the `meta` device: every shape and no weights, so even a 70B takes only
seconds. Its passes are made to save the tensors that they would on the real device.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any

import torch
from peft import get_peft_model
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode
from transformers.initialization import no_init_weights

from sft_core.base.errors import BadInput
from sft_core.config.settings import LoraSettings
from sft_core.host.workers import serve_job
from sft_core.memory.budget import Activations, Footprint
from sft_core.memory.measuring import count_weights, measure_activations
from sft_core.memory.memory_profile import MemoryProfile, MemoryProfileJob, MemoryProfileSettings
from sft_core.model import kernels
from sft_core.model.attention import Unsupported
from sft_core.model.layers import freeze_towers, replaced
from sft_core.model.loading import (
    META,
    build_meta_model,
    check_continues_text,
    check_trains_on_any_length,
    claims_to_be_causal,
)
from sft_core.model.lora import Targets
from sft_core.model.paths import ModelPath, PlainPath, TreePath, obstacle_in_config
from sft_core.model.routing import Router, check_router_loss
from sft_core.model.spec import extras_of

_MOST_RANDOM_WEIGHTS = 1_000_000_000


def profile_model(job: MemoryProfileJob) -> MemoryProfile:
    settings = job.settings
    kernels.configure(hub_kernels=False)
    model = build_meta_model(
        job.folder, settings.dtype, settings.attention, settings.trust_remote_code
    )
    _check_suitability(model, job)
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    lora, adapts = settings.lora, None
    if lora.rank:
        add_lora(model, targets := Targets(lora, model))
        adapts = targets.describe()
    else:
        freeze_towers(model)
    adapts_experts = bool(lora.rank) and "experts" in extras_of(lora.modules, job.folder)
    # How many experts a token goes to has no bearing on what the router's loss keeps.
    router = Router(1) if check_router_loss(model, settings.router_loss, adapts_experts) else None
    with as_on_device(settings.capability):
        kernels.keep_attention_linear(model, META)
        activations = _activations(model, settings, router, settings.longest or limit or 0)
    if not lora.rank:  # One is still counted, so that the forecast can advise using one.
        lora = LoraSettings(rank=1)
        add_lora(model, Targets(lora, model))
    footprint = Footprint(weights=count_weights(model, lora.rank), activations=activations)
    return MemoryProfile(footprint=footprint, adapts=adapts, longest=limit)


def _check_suitability(model: Any, job: MemoryProfileJob) -> None:
    """Only values show for sure whether a model looks ahead. So one that does not say that it is
    causal is built with random weights, if that is cheap."""
    if not claims_to_be_causal(model) and model.num_parameters() < _MOST_RANDOM_WEIGHTS:
        trust = job.settings.trust_remote_code
        model = build_meta_model(
            job.folder, "float32", trust_remote_code=trust, device=torch.device("cpu")
        )
    check_continues_text(model)
    check_trains_on_any_length(model)


def _activations(
    model: Any, settings: MemoryProfileSettings, router: Router | None, longest: int
) -> Activations | None:
    def measured(path: ModelPath) -> Activations:
        path.router = router
        return measure_activations(path)

    if settings.share_prefixes and not obstacle_in_config(model, longest):
        unsuited = (Unsupported, TypeError, ValueError, AttributeError, RuntimeError)
        with suppress(*unsuited), closing(TreePath(model)) as path:
            return measured(path)
    try:
        return measured(PlainPath(model))
    except (RuntimeError, ValueError, IndexError, TypeError):
        # Some models look at the values in their tensors, which a meta model does not have.
        traceback.print_exc()
        return None


def add_lora(model: Any, targets: Targets) -> None:
    with no_init_weights(), targets.adapting():  # Drawing them takes seconds, even on `meta`.
        try:
            get_peft_model(model, targets.config(), autocast_adapter_dtype=False)
        except ValueError as error:
            raise BadInput(f"lora.modules: PEFT cannot adapt these layers: {error}") from None


@contextmanager
def as_on_device(capability: float | None) -> Iterator[None]:
    """Have a meta model's passes save what they would on a GPU of that capability, or on a CPU."""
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


if __name__ == "__main__":
    serve_job(MemoryProfileJob, lambda job: profile_model(job).as_figures())
