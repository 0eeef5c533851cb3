"""A saved LoRA on a loaded model: adding it, merging it into the weights, and taking it off."""

import json
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from peft import PeftModel
from peft.tuners.lora import ParamWrapper
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from sft_core.base.errors import Failure
from sft_core.host.workers import heartbeat
from sft_core.model.folder import ADAPTER_CONFIG, write_json
from sft_core.model.layers import adapted_layers, execution_device, text_modules
from sft_core.model.lora import KEY_PREFIX, all_but


def add_adapter(model: Any, adapter: Path, as_it_is: bool = False) -> None:
    """Add the adapter in place: PEFT wraps each adapted layer of `model` itself. One that was
    trained under a text-only class is renamed first, unless it is to be loaded `as_it_is`."""
    with TemporaryDirectory() as scratch:
        is_renamed = not as_it_is and save_renamed(model, adapter, Path(scratch))
        _add(model, Path(scratch) if is_renamed else adapter)


def save_renamed(model: Any, adapter: Path, output: Path) -> bool:
    """If the adapter names its layers as a text-only class does, and `model` has them under a
    prefix such as `language_model`, write it to `output` with the model's names."""
    if not (names := new_names(model, adapter)):
        return False
    weights = load_file(adapter / SAFETENSORS_WEIGHTS_NAME)
    renamed = {names[key]: weight for key, weight in weights.items()}
    save_file(renamed, output / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})
    config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
    towers = all_but(model, config["target_modules"], list(map(_layer_of, renamed)))
    kind = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    changes = {"exclude_modules": towers, "task_type": None, "auto_mapping": kind}
    write_json(output / ADAPTER_CONFIG, config | changes)
    return True


def new_names(model: Any, adapter: Path) -> dict[str, str]:
    """For each of the adapter's keys, the one that fits `model`. Empty if they fit already, or if
    no prefix makes them fit."""
    with safe_open(adapter / SAFETENSORS_WEIGHTS_NAME, "pt") as weights:
        keys = list(weights.keys())
    reached = text_modules(model)
    modules = {name for name, each in model.named_modules() if each in reached}
    if any(_layer_of(key) in modules for key in keys):
        return {}
    # The first part of a key is the text-only class's name for its decoder, or its output layer.
    rest = {key: key.removeprefix(KEY_PREFIX).partition(".")[2] for key in keys}
    inner = {_layer_of(each) for each in rest.values()}
    first = f".{min(inner, default='')}"
    for decoder in sorted(name.removesuffix(first) for name in modules if name.endswith(first)):
        if all(f"{decoder}.{layer}" in modules for layer in inner):
            return {key: f"{KEY_PREFIX}{decoder}.{each}" for key, each in rest.items()}
    return {}


def _layer_of(key: str) -> str:
    return key.removeprefix(KEY_PREFIX).partition(".lora_")[0].replace(".base_layer", "")


def _add(model: Any, adapter: Path) -> None:
    # If PEFT saw that the model is offloaded, it would place it anew and write a copy of its files.
    device_map = vars(model).pop("hf_device_map", None)
    with warnings.catch_warnings():
        # PEFT leaves the adapter of an offloaded layer on the `meta` device, which is fixed below.
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        warnings.filterwarnings("ignore", ".*ensure_weight_tying")
        try:
            # By default it only warns of weights that match no layer, and the adapter does nothing.
            PeftModel.from_pretrained(
                model, adapter, autocast_adapter_dtype=False, strict_adapter_check="error"
            ).eval()
        except (RuntimeError, ValueError) as error:
            if isinstance(error, RuntimeError) and "state_dict" not in str(error):
                raise
            raise Failure(
                f"The adapter does not fit a {type(model).__name__}: {str(error)[:600]}"
            ) from None
    if not device_map:
        return
    model.hf_device_map = device_map
    saved = load_file(adapter / SAFETENSORS_WEIGHTS_NAME)
    for name, layer in adapted_layers(model).items():
        place = execution_device(layer), model.dtype
        for key, _ in list(layer.named_parameters()):
            if key.startswith("lora_"):
                weight = saved[f"{KEY_PREFIX}{name}.{key.replace('.default', '')}"].to(*place)
                owner, _, own = key.rpartition(".")
                setattr(layer.get_submodule(owner), own, torch.nn.Parameter(weight, False))
        if isinstance(layer, ParamWrapper) and has_offloaded_params(layer.get_base_layer()):
            layer.forward = partial(_with_weights_fetched, layer)


def _with_weights_fetched(layer: Any, *inputs: Any, **options: Any) -> Any:
    """PEFT adds the update to the experts' weights before it calls them, which is when accelerate
    would fetch those."""
    hook = (experts := layer.get_base_layer())._hf_hook
    with align_module_device(experts):
        offloads, hook.offload = hook.offload, False
        try:
            return ParamWrapper.forward(layer, *inputs, **options)
        finally:
            hook.offload = offloads


@contextmanager
def merged_adapter(model: Any) -> Iterator[None]:
    """Within the block, the adapter costs nothing. Subtracting it again would round the weights,
    so they wait in the CPU's memory. A quantized, offloaded or tied weight stays as it is."""

    def restore(layer: Any, weight: torch.Tensor) -> None:
        _weight_of(layer).data = weight.to(_weight_of(layer).device)
        layer.merged_adapters.clear()

    tied = _tied(model)
    with ExitStack() as merged:
        for layer in adapted_layers(model).values():
            weight = _weight_of(layer)
            if type(weight) is torch.nn.Parameter and not weight.is_meta and id(weight) not in tied:
                merged.callback(restore, layer, weight.data.cpu())
                weight.data = weight.data.clone()
                layer.merge()
        yield


def merge_for_good(model: Any, offload_folder: Path | None) -> None:
    """Merge the adapter, and take it off. An offloaded layer goes back to the disk, so only one has
    to fit in memory."""
    layers = adapted_layers(model)
    if _tied(model) & {id(_weight_of(layer)) for layer in layers.values()}:
        _untie(model)
    for name, layer in layers.items():
        with align_module_device(base := layer.get_base_layer()):
            layer.merge(safe_merge=True)
            if offload_folder and has_offloaded_params(base):
                file = offload_folder / f"{name}.safetensors"
                save_file({key: each.contiguous() for key, each in base.state_dict().items()}, file)
                base._hf_hook.weights_map = load_file(file)  # Mapped, and read when used.
                base._hf_hook.tied_params_map = None
        heartbeat()
    remove_adapter(model)


def remove_adapter(model: Any) -> None:
    for name, layer in adapted_layers(model).items():
        if not name.endswith(".base_layer"):
            model.set_submodule(name, layer.get_base_layer())
    vars(model).pop("peft_config", None)


def _tied(model: Any) -> set[int]:
    """The ids of the parameters that several modules share."""
    uses = Counter(id(each) for module in model.modules() for each in module.parameters(False))
    return {key for key, count in uses.items() if count > 1}


def _untie(model: Any) -> None:
    """Layers that share a weight each have an update of their own. A config ties all or none."""
    tied = _tied(model)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if id(weight) in tied:
                setattr(module, name, torch.nn.Parameter(weight.data.clone(), False))
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def _weight_of(layer: Any) -> Any:
    return layer.get_param() if isinstance(layer, ParamWrapper) else layer.weight
