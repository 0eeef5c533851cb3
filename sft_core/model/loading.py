"""Loading a model with transformers, and checking that it is one that continues text."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import model as lora_model
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    BitsAndBytesConfig,
)
from transformers.utils import is_flash_attn_2_available

from sft_core.base.errors import BadInput, Failure, listing
from sft_core.config.settings.model import Attention, Precision
from sft_core.model import kernels
from sft_core.model.layers import has_towers, input_device
from sft_core.model.spec import ROUNDING, DeviceMap, ModelSpec, Numerics, Runtime

META = torch.device("meta")

_AUTO_CLASSES = (AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMultimodalLM)
# The tokens of each half of the row that shows whether a model looks ahead.
_HALF = 8
_ODD_LENGTH = 67


def _may_be_quantized() -> bool:
    return "bitsandbytes" in sys.modules


# PEFT would import bitsandbytes for any LoRA, only to ask whether a layer is one of its own. That
# takes two seconds, and no layer can be unless it has been imported already.
lora_model.is_bnb_available = lora_model.is_bnb_4bit_available = _may_be_quantized


def load_model(
    folder: Path,
    numerics: Numerics,
    runtime: Runtime,
    *,
    loader: Any = None,
    is_export: bool = False,
    **placement: Any,
) -> Any:
    """Load a model, by default under the class that its config names. `placement` goes to
    `from_pretrained`; without it, DeepSpeed places it. A base model may have weights that
    transformers has no use for, but an export may not."""
    kernels.configure(runtime.hub_kernels)
    dtype, device = getattr(torch, numerics.dtype), torch.device("cuda" if runtime.cuda else "cpu")
    config = load_config(folder, runtime.trust_remote_code)
    loader = loader or _loader_for(config)
    if numerics.quantize:
        own = f"cuda:{torch.cuda.current_device()}" if runtime.cuda else "cpu"
        placement.setdefault("device_map", {"": own})
        placement["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    has_flash = kernels.has_flash(device, dtype)
    with _explaining_load_errors():
        model, loaded = loader.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation=_for_text(config, _attention(config, runtime, has_flash)),
            trust_remote_code=runtime.trust_remote_code,
            output_loading_info=True,
            **placement,
        )
    # transformers only warns of these, and fills in what is missing at random.
    missing, unexpected = sorted(loaded["missing_keys"]), sorted(loaded["unexpected_keys"])
    if is_export and (missing or unexpected):
        raise Failure(
            f"The exported model does not load as a {type(model).__name__}: it "
            f"{'lacks' if missing else 'has no use for'} {listing(missing or unexpected, 3)}."
        )
    if missing:
        raise BadInput(
            f"model.name: the model's files lack {listing(missing, 3)}. Name a whole causal "
            "language model, and not an encoder, a classifier or a part of a checkpoint."
        )
    _ready_for_text(model)
    kernels.keep_attention_linear(model, device)
    for module in model.modules():
        # On some CPUs, one pass in evaluation mode repacks 4-bit weights for inference, for good.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def load_for_inference(
    spec: ModelSpec, device_map: DeviceMap | None, is_export: bool = False
) -> Any:
    """Load the weights, without any adapter, onto one device or as `device_map` says."""
    placement: dict[str, Any] = {"device_map": {"": "cuda" if spec.runtime.cuda else "cpu"}}
    if device_map:
        limits = dict([*enumerate(device_map.gpus), ("cpu", device_map.cpu)])
        on_disk = mkdtemp(dir=device_map.folder)
        placement = {"device_map": "auto", "max_memory": limits, "offload_folder": on_disk}
    placement["is_export"] = is_export and not spec.adapter
    return load_model(spec.weights, spec.numerics, spec.runtime, **placement).eval()


def build_meta_model(
    folder: Path,
    dtype: Precision,
    attention: Attention = "auto",
    trust_remote_code: bool = False,
    device: torch.device = META,
) -> Any:
    """The model that `load_model` would give, from the folder's config alone. On the `meta` device
    it has every shape and no weights, so even a 70B takes seconds. On another they are random."""
    config = load_config(folder, trust_remote_code)
    # bfloat16 stands in for float16: it is as large, and more `meta` operations take it.
    precision = torch.float32 if dtype == "float32" else torch.bfloat16
    # flash-attn saves what SDPA's fused kernels do.
    kernel = attention if attention in ("sdpa", "eager") else None
    options = {"dtype": precision, "attn_implementation": _for_text(config, kernel)}
    with device:
        with _explaining_load_errors():
            if (loader := _loader_for(config)) in _AUTO_CLASSES:
                model = loader.from_config(config, trust_remote_code=trust_remote_code, **options)
            else:
                model = loader._from_config(config, **options)
        _ready_for_text(model)
    return model


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    with _explaining_load_errors():
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def check_vocabulary(model: Any, ids: np.ndarray) -> None:
    size = model.config.get_text_config().vocab_size
    if (highest := int(ids.max())) >= size:
        raise BadInput(
            f"model.name: the rows use token {highest}, but the model has only {size} embeddings. "
            "Resize and train the embeddings of added tokens first, or use a template without them."
        )


def check_continues_text(model: Any) -> None:
    """Refuse a model that needs an image, or reads in both directions: transformers lists some of
    each as causal language models. On the `meta` device, only the model's word says whether it
    looks ahead. Leaves the model in evaluation mode."""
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


def claims_to_be_causal(model: Any) -> bool | None:
    """What its attention layers say. Some older ones say nothing, or no, and get a causal mask."""
    claims = [
        each.is_causal for each in model.get_decoder().modules() if hasattr(each, "is_causal")
    ]
    if getattr(model.config.get_text_config(), "is_decoder", None) is False and not claims:
        return False
    return any(claims) if claims else None


def _loader_for(config: Any) -> Any:
    """The class that the config names, or an auto class that gives it. That is the one that servers
    load, so an adapter has to name its layers as that class does."""
    if not type(config).__module__.startswith("transformers.models."):
        for auto in _AUTO_CLASSES:
            if auto.__name__ in getattr(config, "auto_map", {}):
                return auto
    kinds = [auto._model_mapping.get(type(config), None) for auto in _AUTO_CLASSES]
    named = [kind for kind in kinds if kind and kind.__name__ in (config.architectures or ())]
    if kind := next(filter(None, named or kinds), None):
        return AutoModelForCausalLM if kind is kinds[0] else kind
    if AutoModelForCausalLM.__name__ in getattr(config, "auto_map", {}):
        return AutoModelForCausalLM
    raise BadInput(
        f"model.name: this is a model of type {config.model_type}, which transformers cannot load "
        "as a causal language model. Name a model that continues text."
    )


def _ready_for_text(model: Any) -> None:
    """Have a multimodal model take text alone as a language model does."""
    wrapper, decoder = model.base_model, model.get_decoder()
    if not has_towers(model) or decoder in (model, wrapper):
        return
    if model.get_output_embeddings() is None:  # Its decoder is a whole language model.
        model.get_output_embeddings = decoder.get_output_embeddings
    # In training mode, the module that joins text and images may demand to be told which is which.
    wrapper.register_forward_pre_hook(lambda module, _: setattr(module, "training", False))


@contextmanager
def _explaining_load_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, ImportError) as error:
        # transformers has no type of error for this.
        if "trust_remote_code=True" in str(error):
            raise BadInput(
                "The model comes with code of its own. If you have read and trust it, set "
                "model.trust_remote_code=true."
            ) from None
        raise BadInput(f"The model does not load with these `model` settings: {error}") from None


def _for_text(config: Any, attention: str | None) -> str | dict[str, str] | None:
    """A tower keeps its own kind of attention, as it may not support this one."""
    is_nested = "text_config" in config.sub_configs
    return {"text_config": attention} if attention and is_nested else attention


def _attention(config: Any, runtime: Runtime, has_flash: bool) -> str | None:
    """The attention implementation to ask for. With None, transformers takes SDPA if it can."""
    if runtime.attention != "auto":
        return runtime.attention
    loader = _loader_for(config)
    kind = loader._model_mapping.get(type(config), None) if loader in _AUTO_CLASSES else loader
    # Falcon claims to support it, and then raises in the first forward pass if it uses ALiBi.
    suits = getattr(kind, "_supports_flash_attn", False) and not getattr(config, "alibi", False)
    return "flash_attention_2" if suits and has_flash and is_flash_attn_2_available() else None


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
