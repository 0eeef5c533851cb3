"""Putting a trained LoRA adapter on a loaded model, and taking it off again."""

import warnings
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file

from sft_core.model.layers import execution_device


def add_adapter(model: Any, adapter: Path) -> None:
    """Add the adapter in place: PEFT wraps each adapted layer of `model` itself."""
    # If PEFT saw that the model is offloaded, it would place it anew and write a copy of its files.
    device_map = vars(model).pop("hf_device_map", None)
    with warnings.catch_warnings():
        # PEFT leaves the adapter of an offloaded layer on the `meta` device, which is fixed below.
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        PeftModel.from_pretrained(model, adapter, autocast_adapter_dtype=False).eval()
    if not device_map:
        return
    model.hf_device_map = device_map
    saved = load_file(adapter / SAFETENSORS_WEIGHTS_NAME)
    for name, layer in adapted_layers(model).items():
        place = execution_device(layer.get_base_layer()), model.dtype
        for half in ("lora_A", "lora_B"):
            weight = saved[f"base_model.model.{name}.{half}.weight"].to(*place)
            getattr(layer, half)["default"].weight = torch.nn.Parameter(weight, False)


def remove_adapter(model: Any) -> None:
    for name, layer in adapted_layers(model).items():
        model.set_submodule(name, layer.get_base_layer())
    vars(model).pop("peft_config", None)


def adapted_layers(model: Any) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if isinstance(each, LoraLayer)}
