"""Checks that take a moment now, of what would otherwise fail after hours or a 15 GB download."""

import shutil
from importlib.util import find_spec

from sft_core.base.errors import MAKE_ROOM, BadInput, Failure
from sft_core.config.recipe import built_in_models
from sft_core.config.settings import Recipe
from sft_core.host.devices import training_nodes
from sft_core.host.hardware import AMPERE, chosen_gpus, gpus, precision_for
from sft_core.host.torch_build import check_torch
from sft_core.inference.endpoint import server_command
from sft_core.memory.forecast import LongestRow
from sft_core.memory.memory_profile import try_profile
from sft_core.store import Do, Home
from sft_core.store.models import ModelPin
from sft_core.training.job import forecast_for, longest_allowed

_TRY_DEMO = "Add --demo (as a deployment parameter, demo=true) to run a small size on this machine."
_LEAST_FREE_BYTES = 1 << 28


def check_machine(recipe: Recipe) -> None:
    """Check the devices, kernels and trackers that the recipe asks for. It needs no network."""
    training_nodes(recipe.train)
    check_torch(recipe.train)
    if not gpus() and recipe.model.name in built_in_models():
        raise BadInput(
            f"{recipe.name} trains {recipe.model.name}, which needs a GPU, and torch has none "
            f"here. {_TRY_DEMO}"
        )
    _check_kernels(recipe)
    # Its server starts after the training. That of a source may not be needed at all.
    if (reasoning := recipe.validation.reasoning) and reasoning.serve:
        server_command("validation.reasoning", reasoning.serve)
    for tracker in recipe.train.report_to:
        if find_spec(tracker) is None:
            # The whole of MLflow would bring older versions of our own libraries.
            package = tracker.replace("mlflow", "mlflow-skinny")
            raise BadInput(f"train.report_to: {tracker} is not installed. pip install {package}")


def check_room(home: Home, recipe: Recipe, model: ModelPin, do: Do) -> None:
    """Check the free disk, the memory, and that the model is of a kind that can be trained. The
    rows are not known yet, so a model is refused only if it cannot fit with the shortest row."""
    home.root.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(home.root).free) < _LEAST_FREE_BYTES:
        raise Failure(f"Only {free >> 20} MB are free under {home.root}. {MAKE_ROOM}")
    if not (profile := try_profile(home, recipe, model, do)):
        return
    if forecast_for(home, recipe, model, profile, LongestRow(tokens=1)).verdict == "too-large":
        # The remedies have to be enough for the rows too.
        refusal = forecast_for(home, recipe, model, profile, longest_allowed(recipe, profile))
        demo = "" if gpus() else f"\n{_TRY_DEMO}"
        raise BadInput(f"{model.name} does not fit. {refusal.shortfall} {refusal.advice}{demo}")


def _check_kernels(recipe: Recipe) -> None:
    older = [gpu for gpu in chosen_gpus(recipe.train) if gpu.capability < AMPERE]
    if not gpus() and recipe.model.dtype == "float16":
        raise BadInput("model.dtype: DeepSpeed cannot train in float16 on a CPU. Use auto.")
    if older and recipe.model.dtype == "bfloat16":
        raise BadInput(f"model.dtype: the {older[0].name} has no bfloat16. Use auto.")
    if recipe.model.attention == "flash_attention_2":
        if older or not gpus() or precision_for(recipe) == "float32":
            raise BadInput(
                "model.attention: flash-attn runs only in half precision, on a GPU of compute "
                "capability 8.0 (A100, RTX 30) or later. Use auto."
            )
        if not (find_spec("flash_attn") or recipe.model.hub_kernels):
            raise BadInput("model.attention: flash-attn is not installed. Use auto, or install it.")
