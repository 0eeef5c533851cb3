"""Loading the adapter that training continues from, and checking the one that it has trained."""

import json
import re
from pathlib import Path
from typing import Any

import deepspeed
import torch
from peft.tuners.lora import ParamWrapper
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file

from sft_core.base.errors import BadInput, Failure
from sft_core.model.folder import ADAPTER_CONFIG
from sft_core.model.layers import adapted_layers, trainable
from sft_core.model.saved_lora import new_names

_STARTS_AT_ZERO = re.compile("lora_B|lora_embedding_A")


def load_adapter(model: Any, folder: Path) -> None:
    """Copy a saved adapter into the model's new one. PEFT's loader would ignore a mismatch."""
    base, saved = model.get_base_model(), load_file(folder / SAFETENSORS_WEIGHTS_NAME)
    names = new_names(base, folder)
    saved = {names.get(name, name): each for name, each in saved.items()}
    theirs, ours = json.loads((folder / ADAPTER_CONFIG).read_bytes()), model.peft_config["default"]
    trained = {name.replace(".default", ""): each for name, each in trainable(model).items()}
    # An adapter of the first release may also cover a vision tower, where it stayed at zero.
    idle = {name for name in saved.keys() - trained.keys() if _is_idle(name, saved)}
    shapes = {name: each.shape for name, each in saved.items() if name not in idle}
    # Releases left out experts and embeddings that a recipe named. Those start from nothing.
    fresh = {id(each) for layer in _beyond_linear(base) for each in layer.parameters()}
    trained = {
        name: each for name, each in trained.items() if name in saved or id(each) not in fresh
    }
    with deepspeed.zero.GatheredParameters(list(trained.values()), modifier_rank=0):
        fits = shapes == {name: each.shape for name, each in trained.items()}
        if not fits or theirs["lora_alpha"] != ours.lora_alpha or theirs.get("use_rslora"):
            raise BadInput(
                "train.init_from: the adapter does not fit this recipe. It is for "
                f"{theirs.get('base_model_name_or_path')}, with lora.rank={theirs['r']}, "
                f"lora.alpha={theirs['lora_alpha']} and lora.modules={theirs['target_modules']}."
            )
        with torch.no_grad():
            for name, parameter in trained.items():
                parameter.copy_(saved[name])


def check_adapter_moved(folder: Path) -> None:
    weights = load_file(folder / SAFETENSORS_WEIGHTS_NAME)
    zero_at_first = (each for name, each in weights.items() if _STARTS_AT_ZERO.search(name))
    if not any(weight.any() for weight in zero_at_first):
        raise Failure(
            "The adapter is still zero after training, so nothing was learnt. Check "
            "train.learning_rate, and that the warm-up does not take every step."
        )


def _beyond_linear(model: Any) -> list[Any]:
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    layers = adapted_layers(model).values()
    return [each for each in layers if each in tables or isinstance(each, ParamWrapper)]


def _is_idle(name: str, weights: dict[str, torch.Tensor]) -> bool:
    return not weights.get(name.replace("lora_A", "lora_B"), weights[name]).any()
