"""Loading a model with transformers, in a worker process."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import model as lora_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    BitsAndBytesConfig,
)
from transformers.utils import is_flash_attn_2_available

from sft_core.base.errors import BadInput, Failure, listing
from sft_core.model import kernels
from sft_core.model.spec import DeviceMap, ModelSpec, Numerics, Runtime

_AUTO_CLASSES = (AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMultimodalLM)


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
    loader = loader or loader_for(config)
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


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    with _explaining_load_errors():
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def loader_for(config: Any) -> Any:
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


def from_config(config: Any, dtype: torch.dtype, attention: str | None, trust: bool) -> Any:
    """The model that `load_model` would give, with new weights."""
    options = {"dtype": dtype, "attn_implementation": _for_text(config, attention)}
    with _explaining_load_errors():
        if (loader := loader_for(config)) in _AUTO_CLASSES:
            model = loader.from_config(config, trust_remote_code=trust, **options)
        else:
            model = loader._from_config(config, **options)
    _ready_for_text(model)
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


def check_vocabulary(model: Any, ids: np.ndarray) -> None:
    size = model.config.get_text_config().vocab_size
    if (highest := int(ids.max())) >= size:
        raise BadInput(
            f"model.name: the rows use token {highest}, but the model has only {size} embeddings. "
            "Resize and train the embeddings of added tokens first, or use a template without them."
        )


def _ready_for_text(model: Any) -> None:
    """Have a multimodal model take text alone as a language model does."""
    wrapper, decoder = model.base_model, model.get_decoder()
    if model.config.get_text_config() is model.config or decoder in (model, wrapper):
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
        if "trust_remote_code=True" in str(error):
            raise BadInput(
                "The model comes with code of its own. If you have read and trust it, set "
                "model.trust_remote_code=true."
            ) from None
        raise BadInput(f"The model does not load with these `model` settings: {error}") from None


def _for_text(config: Any, attention: str | None) -> str | dict[str, str] | None:
    """A tower keeps its own kind of attention, as it may not support this one."""
    has_towers = "text_config" in config.sub_configs
    return {"text_config": attention} if attention and has_towers else attention


def _attention(config: Any, runtime: Runtime, has_flash: bool) -> str | None:
    """The attention implementation to ask for. With None, transformers takes SDPA if it can."""
    if runtime.attention != "auto":
        return runtime.attention
    loader = loader_for(config)
    kind = loader._model_mapping.get(type(config), None) if loader in _AUTO_CLASSES else loader
    # Falcon claims to support it, and then raises in the first forward pass if it uses ALiBi.
    suits = getattr(kind, "_supports_flash_attn", False) and not getattr(config, "alibi", False)
    return "flash_attention_2" if suits and has_flash and is_flash_attn_2_available() else None
