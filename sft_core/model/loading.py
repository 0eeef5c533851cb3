"""Loading a model with transformers, in a worker process."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.tuners.lora import model as lora_model
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.utils import is_flash_attn_2_available

from sft_core.base.errors import BadInput, listing
from sft_core.model import kernels
from sft_core.model.layers import execution_device
from sft_core.model.spec import DeviceMap, ModelSpec, Numerics, Runtime


def _may_be_quantized() -> bool:
    return "bitsandbytes" in sys.modules


# PEFT would import bitsandbytes for any LoRA, only to ask whether a layer is one of its own. That
# takes two seconds, and no layer can be unless it has been imported already.
lora_model.is_bnb_available = lora_model.is_bnb_4bit_available = _may_be_quantized


def load_model(folder: Path, numerics: Numerics, runtime: Runtime, **placement: Any) -> Any:
    """Load a model. `placement` goes to `from_pretrained`; without it, DeepSpeed places it."""
    kernels.configure(runtime.hub_kernels)
    dtype, device = getattr(torch, numerics.dtype), torch.device("cuda" if runtime.cuda else "cpu")
    config = load_config(folder, runtime.trust_remote_code)
    if numerics.quantize:
        own = f"cuda:{torch.cuda.current_device()}" if runtime.cuda else "cpu"
        placement.setdefault("device_map", {"": own})
        placement["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    with _explaining_load_errors():
        model, loaded = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation=_attention(config, runtime, kernels.has_flash(device, dtype)),
            trust_remote_code=runtime.trust_remote_code,
            output_loading_info=True,
            **placement,
        )
    if missing := sorted(loaded["missing_keys"]):  # transformers fills them at random, and warns.
        raise BadInput(
            f"model.name: the model's files lack {listing(missing, 3)}. Name a whole causal "
            "language model, and not an encoder, a classifier or a part of a checkpoint."
        )
    kernels.keep_attention_linear(model, device)
    for module in model.modules():
        # On some CPUs, one pass in evaluation mode repacks 4-bit weights for inference, for good.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    with _explaining_load_errors():
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not has_own_code and type(config) not in AutoModelForCausalLM._model_mapping:
        raise BadInput(
            f"model.name: this is a model of type {config.model_type}, which transformers cannot "
            "load as a causal language model. Name a text-only model, or a text-only copy of this."
        )
    return config


def load_for_inference(spec: ModelSpec, device_map: DeviceMap | None) -> Any:
    """Load the weights, without any adapter, onto one device or as `device_map` says."""
    placement: dict[str, Any] = {"device_map": {"": "cuda" if spec.runtime.cuda else "cpu"}}
    if device_map:
        limits = dict([*enumerate(device_map.gpus), ("cpu", device_map.cpu)])
        on_disk = mkdtemp(dir=device_map.folder)
        placement = {"device_map": "auto", "max_memory": limits, "offload_folder": on_disk}
    return load_model(spec.weights, spec.numerics, spec.runtime, **placement).eval()


def add_adapter(model: Any, adapter: Path) -> None:
    """Add the adapter in place: PEFT wraps each adapted layer of `model` itself."""
    # If PEFT saw that the model is offloaded, it would place it anew and write a copy of its files.
    device_map = vars(model).pop("hf_device_map", None)
    with warnings.catch_warnings():
        # PEFT leaves the adapter of an offloaded layer on the `meta` device, which is fixed below.
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        # By default it only warns of weights that match no layer, and the adapter does nothing.
        PeftModel.from_pretrained(
            model, adapter, autocast_adapter_dtype=False, strict_adapter_check="error"
        ).eval()
    if not device_map:
        return
    model.hf_device_map = device_map
    saved = load_file(adapter / SAFETENSORS_WEIGHTS_NAME)
    for name, layer in adapted_layers(model).items():
        place = execution_device(layer.get_base_layer()), model.dtype
        for half in ("lora_A", "lora_B"):
            weight = saved[f"base_model.model.{name}.{half}.weight"].to(*place)
            getattr(layer, half)["default"].weight = torch.nn.Parameter(weight, False)


@contextmanager
def merged_adapter(model: Any) -> Iterator[None]:
    """Within the block, the adapter costs nothing. Subtracting it again would round the weights,
    so they wait in the CPU's memory. A quantized or offloaded layer stays as it is."""

    def restore(layer: Any, weight: torch.Tensor) -> None:
        layer.weight.data = weight.to(layer.weight.device)
        layer.merged_adapters.clear()

    with ExitStack() as merged:
        for layer in adapted_layers(model).values():
            if type(layer.weight) is torch.nn.Parameter and not layer.weight.is_meta:
                merged.callback(restore, layer, layer.weight.data.cpu())
                layer.weight.data = layer.weight.data.clone()
                layer.merge()
        yield


def remove_adapter(model: Any) -> None:
    for name, layer in adapted_layers(model).items():
        model.set_submodule(name, layer.get_base_layer())
    vars(model).pop("peft_config", None)


def adapted_layers(model: Any) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if isinstance(each, LoraLayer)}


def check_vocabulary(model: Any, ids: np.ndarray) -> None:
    size = model.config.get_text_config().vocab_size
    if (highest := int(ids.max())) >= size:
        raise BadInput(
            f"model.name: the rows use token {highest}, but the model has only {size} embeddings. "
            "Resize and train the embeddings of added tokens first, or use a template without them."
        )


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


def _attention(config: Any, runtime: Runtime, has_flash: bool) -> str | None:
    """The attention implementation to ask for. With None, transformers takes SDPA if it can."""
    if runtime.attention != "auto":
        return runtime.attention
    kind = AutoModelForCausalLM._model_mapping.get(type(config), None)
    # Falcon claims to support it, and then raises in the first forward pass if it uses ALiBi.
    suits = getattr(kind, "_supports_flash_attn", False) and not getattr(config, "alibi", False)
    return "flash_attention_2" if suits and has_flash and is_flash_attn_2_available() else None
