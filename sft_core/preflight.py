"""Checks that take a moment now, of what would otherwise fail after hours or a 15 GB download."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import psutil
from huggingface_hub import HfApi

from sft_core import hub_faults
from sft_core.devices import training_nodes
from sft_core.errors import MAKE_ROOM, BadInput, Failure, Transient
from sft_core.hardware import gpus, precision_for
from sft_core.locations import is_hub_id
from sft_core.recipe import built_in_models
from sft_core.settings import Recipe
from sft_core.store.home import Home
from sft_core.store.models import ModelPin

_TRY_DEMO = "Add --demo (as a deployment parameter, demo=true) to run a small size on this machine."
_LEAST_FREE_BYTES = 1 << 28


def check_machine(recipe: Recipe) -> None:
    """Needs no network, so that it answers at once."""
    training_nodes(recipe.train)
    if not gpus() and recipe.model.name in built_in_models():
        raise BadInput(
            f"{recipe.name} trains {recipe.model.name}, which needs a GPU, and torch has none "
            f"here. {_TRY_DEMO}"
        )
    if not gpus() and recipe.model.dtype == "float16":
        raise BadInput("model.dtype: DeepSpeed cannot train in float16 on a CPU. Use auto.")
    for tracker in recipe.train.report_to:
        if find_spec(tracker) is None:
            raise BadInput(f"train.report_to: {tracker} is not installed. pip install {tracker}")


def check_room(home: Home, recipe: Recipe, model: ModelPin) -> None:
    """Refuses only what cannot fit: the weights and the optimizer, before any activation."""
    home.root.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(home.root).free) < _LEAST_FREE_BYTES:
        raise Failure(f"Only {free >> 20} MB are free under {home.root}. {MAKE_ROOM}")

    parameters, nodes = _parameters(model), training_nodes(recipe.train)
    ranks, offloads = sum(node.processes for node in nodes), str(recipe.train.deepspeed)
    if recipe.train.offload:
        offloads = "offload_optimizer" + " offload_param" * (recipe.train.zero_stage == 3)
    width = 0.5 if recipe.model.quantize else 4 if precision_for(recipe) == "float32" else 2
    needed = parameters * width / (ranks if recipe.train.zero_stage == 3 else 1)
    if not recipe.lora.rank and "offload_optimizer" not in offloads:
        needed += parameters * (6 if recipe.train.adam_8bit else 12) / ranks
    memory = (
        min(gpu.memory for gpu in gpus())
        if gpus()
        else psutil.virtual_memory().total / nodes[0].processes
    )
    if 0 < memory < needed and "offload_param" not in offloads:
        raise BadInput(
            f"Training {model.name} needs over {needed / 1e9:.0f} GB for each process, and there "
            f"are {memory / 1e9:.0f}. Try model.quantize=4bit or train.zero_stage=3. {_TRY_DEMO}"
        )


def _parameters(model: ModelPin) -> int:
    """At least this many; 0 where it is not known."""
    if not is_hub_id(model.name):
        return sum(file.stat().st_size for file in Path(model.name).glob("model*.safetensors")) // 4
    try:
        with hub_faults.reading("model.name", model.name):
            info = HfApi().model_info(model.name, revision=model.revision)
    except Transient:
        return 0  # A model that is cached trains without the Hub.
    return info.safetensors.total if info.safetensors else 0
