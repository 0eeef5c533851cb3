"""A model's LoRA: the layers that a new one adapts, and adding, merging or removing a saved one."""

import json
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from peft import LoraConfig, PeftModel
from peft.tuners import lora
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from peft.utils.transformers_weight_conversion import (
    convert_peft_adapter_state_dict_for_transformers,
)
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.func import functional_call
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from sft_core.base.errors import BadInput, Failure
from sft_core.config.settings import LoraSettings
from sft_core.host.watchdog import heartbeat
from sft_core.model.folder import ADAPTER_CONFIG, write_json
from sft_core.model.layers import (
    adapted_layers,
    execution_device,
    expert_stacks,
    is_plain,
    linear_layers,
    parameter_count,
    replaced,
    shape_of,
    text_modules,
)
from sft_core.model.spec import (
    ALL_LINEAR,
    EMBEDDINGS,
    EXPERTS,
    OUTPUT_LAYER,
    ends_in,
    names_stack,
    names_table,
)

_KEY_PREFIX = "base_model.model."
"""What comes before a layer's name in a saved adapter."""
_ANY_LORA = LoraConfig()


class Targets:
    """The layers that `lora.modules` names in one model, as a PEFT config and in words."""

    def __init__(self, settings: LoraSettings, model: Any, text_only: bool = True) -> None:
        """`text_only` leaves out vision and audio towers, where an adapter would learn nothing."""
        self._settings, self._model, asked = settings, model, settings.modules
        reached = text_modules(model) if text_only else set(model.modules())
        linear = {name: each for name, each in linear_layers(model).items() if each in reached}
        usable, stacks = _adaptable(model, list(linear)), expert_stacks(model)
        named = [name for name in linear if any(_names_linear(end, name) for end in asked)]
        tables = _tables(model, asked)

        self._layers = [name for name in named if name in usable] + tables
        self._stacks = [each for each in stacks if any(names_stack(name, each) for name in asked)]
        # PEFT finds layers by their endings, which outlast transformers' changes of prefix.
        self._ends = [end for end in asked if any(ends_in(name, end) for name in self._layers)]
        rest = (name for name in self._layers if not any(ends_in(name, e) for e in self._ends))
        self._ends += _kinds(rest)
        self._check_is_as_asked([*_kinds(usable), *[EXPERTS] * bool(stacks)])

        self.has_output_layer = model.get_output_embeddings() in map(model.get_submodule, tables)
        self._is_transposed = any(isinstance(each, Conv1D) for each in linear.values())
        self._left_out = _kinds(name for name in named if name not in usable)
        self._skips_towers = len(reached) < len(set(model.modules()))
        experts, total = parameter_count(*stacks.values()), parameter_count(*model.parameters())
        self._experts_share = experts / total

    def config(self) -> LoraConfig:
        """Use it within `adapting`."""
        stacks = {".".join(name.split(".")[-2:]) for name in self._stacks}
        return LoraConfig(
            r=self._settings.rank,
            lora_alpha=self._settings.alpha,
            # PEFT refuses any for experts, and decides for itself to adapt those of some models.
            lora_dropout=0 if self._experts_share else self._settings.dropout,
            target_modules=self._ends,
            target_parameters=sorted(stacks) or None,
            exclude_modules=_all_but(self._model, self._ends, self._layers),
            fan_in_fan_out=self._is_transposed,
            # Without a task, PEFT records the model's class, and its auto classes then load that.
            task_type="CAUSAL_LM" if _is_causal_lm(self._model) else None,
        )

    @contextmanager
    def adapting(self) -> Iterator[None]:
        """The block is to give `config` to PEFT, by itself or through TRL."""
        model, output = self._model, self._model.get_output_embeddings()
        # TRL refuses an adapter on the output layer, which its loss would bypass. Ours does not.
        with (
            replaced(model, "get_output_embeddings", lambda: output),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", ".*ensure_weight_tying")  # Merging unties them.
            yield
        if self._experts_share and (dropout := self._settings.dropout):
            for layer in adapted_layers(model).values():
                if not isinstance(layer, lora.ParamWrapper | lora.Embedding):
                    layer.lora_dropout["default"] = torch.nn.Dropout(dropout)

    def describe(self) -> str:
        """What the model's adapter covers, once it has one."""
        layers = adapted_layers(self._model).values()
        stacks = [each for each in layers if isinstance(each, lora.ParamWrapper)]
        kinds = ", ".join([*self._ends, *["the experts"] * bool(stacks)])
        said = f"The LoRA adapts {kinds}: {len(layers):,} layers in all."
        if self._skips_towers:
            said += " It leaves alone the layers that text does not pass through."
        if self._left_out:
            said += f" It leaves out layers that PEFT cannot adapt: {', '.join(self._left_out)}."
        if self._experts_share and not stacks:
            said += (
                f" It does not adapt the experts, which are {self._experts_share:.0%} of the "
                f"weights. To train them, add {EXPERTS} to lora.modules."
            )
        return said

    def _check_is_as_asked(self, offered: list[str]) -> None:
        asked, model = self._settings.modules, self._model
        has_experts = any(map(_is_in_an_expert, dict(model.named_parameters())))
        finds_experts = self._stacks or any(map(_is_in_an_expert, self._layers))
        owners = {name.rpartition(".")[0] for name in self._stacks}
        is_lost = _loadable(model, owners) != owners
        if is_lost or (EXPERTS in asked and has_experts and not finds_experts):
            raise _cannot_adapt(f"the experts of a {type(model).__name__}")
        if not (self._layers or self._stacks):
            raise BadInput(
                f"lora.modules: the model has none of {', '.join(asked)}. It has "
                f"{', '.join([*offered, EMBEDDINGS, OUTPUT_LAYER])}. To adapt the linear layers: "
                f"--set lora.modules={ALL_LINEAR}"
            )


def add_adapter(model: Any, adapter: Path, as_it_is: bool = False) -> None:
    """Add the adapter in place: PEFT wraps each adapted layer of `model` itself. One that was
    trained under a text-only class is renamed first, unless it is to be loaded `as_it_is`."""
    with TemporaryDirectory() as scratch:
        is_renamed = not as_it_is and save_renamed(model, adapter, Path(scratch))
        _add(model, Path(scratch) if is_renamed else adapter)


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


def save_renamed(model: Any, adapter: Path, output: Path) -> bool:
    """If the adapter names its layers as a text-only class does, and `model` has them under a
    prefix such as `language_model`, write it to `output` with the model's names."""
    if not (names := new_names(model, adapter)):
        return False
    weights = load_file(adapter / SAFETENSORS_WEIGHTS_NAME)
    renamed = {names[key]: weight for key, weight in weights.items()}
    save_file(renamed, output / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})
    config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
    towers = _all_but(model, config["target_modules"], list(map(_layer_of, renamed)))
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
    rest = {key: key.removeprefix(_KEY_PREFIX).partition(".")[2] for key in keys}
    inner = {_layer_of(each) for each in rest.values()}
    first = f".{min(inner, default='')}"
    for decoder in sorted(name.removesuffix(first) for name in modules if name.endswith(first)):
        if all(f"{decoder}.{layer}" in modules for layer in inner):
            return {key: f"{_KEY_PREFIX}{decoder}.{each}" for key, each in rest.items()}
    return {}


def _all_but(model: Any, ends: list[str], adapted: list[str]) -> str | None:
    """PEFT's `exclude_modules`, for whatever has one of these endings and is not to be adapted."""
    chosen, shared = set(adapted), {part for name in adapted for part in name.split(".")}
    patterns = set()
    for name, _ in model.named_modules():
        if name not in chosen and any(ends_in(name, end) for end in ends):
            # A part of the name that no adapted layer has, such as `vision_tower`, covers many.
            own = next((part for part in name.split(".") if part not in shared), None)
            patterns.add(rf"(.*\.)?{re.escape(own)}\..*" if own else re.escape(name))
    return "|".join(sorted(patterns)) or None


def _is_causal_lm(model: Any) -> bool:
    """Whether `AutoModelForCausalLM` gives the model's class."""
    if not type(model).__module__.startswith("transformers.models."):
        return True
    return AutoModelForCausalLM._model_mapping.get(type(model.config), None) is type(model)


def _kinds(names: Iterable[str]) -> list[str]:
    """The last parts of these names. An index in a list of layers keeps the list's name."""
    return sorted({re.findall(r"[^.]+(?:\.\d+)*$", name)[0] for name in names})


def _names_linear(end: str, layer: str) -> bool:
    """A few mixtures still have a linear layer for each expert."""
    return end == ALL_LINEAR or ends_in(layer, end) or (end == EXPERTS and _is_in_an_expert(layer))


def _is_in_an_expert(name: str) -> bool:
    return f".{EXPERTS}." in name


def _tables(model: Any, asked: tuple[str, ...]) -> list[str]:
    """The input embeddings and the output layer, if asked for by their usual or their own names."""
    usual = {model.get_input_embeddings(): EMBEDDINGS, model.get_output_embeddings(): OUTPUT_LAYER}
    tables = {
        name: module
        for name, module in model.named_modules()
        if module in usual
        and any(end == usual[module] or (names_table(end) and ends_in(name, end)) for end in asked)
    }
    for name, table in tables.items():
        # PEFT knows how to scale an update as Gemma scales its embeddings, and nothing else.
        if not (is_plain(table) or hasattr(table, "embed_scale")):
            raise _cannot_adapt(f"{name}, a {type(table).__name__}")
    return list(tables)


def _cannot_adapt(what: str) -> BadInput:
    return BadInput(
        f"lora.modules: PEFT cannot adapt {what}. Leave that out, or train every weight "
        "(lora.rank=0)."
    )


def _adaptable(model: Any, layers: list[str]) -> set[str]:
    if not (loadable := _loadable(model, layers)) and layers:
        raise BadInput(
            f"model.name: PEFT cannot load the adapter that it saves for a "
            f"{type(model).__name__}. Train every weight: --set lora.rank=0"
        )
    return {name for name in loadable if _is_linear_for_peft(model, name)}


def _loadable(model: Any, layers: Iterable[str]) -> set[str]:
    """PEFT renames an adapter's keys as transformers renames a checkpoint's, which spoils a few."""
    layer_of = {f"{_KEY_PREFIX}{name}.lora_A.weight": name for name in layers}
    saved = dict.fromkeys(layer_of, torch.empty(1, 1, device="meta"))
    loaded = convert_peft_adapter_state_dict_for_transformers(model, _ANY_LORA, saved)
    return {layer_of[key] for key in layer_of.keys() & loaded.keys()}


def _is_linear_for_peft(model: Any, name: str) -> bool:
    """Some routers and grouped projections inherit from `Linear`, and compute something else. In a
    state-space layer, PEFT refuses those that a fused kernel bypasses."""
    layer = model.get_submodule(name)
    try:
        _check_lora_target_modules_mamba(_ANY_LORA, model, name.rpartition(".")[2])
    except ValueError:
        return False
    if not type(layer).forward.__module__.startswith("transformers.models."):
        return True
    with torch.device("meta"):
        weights = {key: torch.empty(shape_of(each)) for key, each in layer.named_parameters()}
        try:
            output = functional_call(layer, weights, torch.empty(1, 3, layer.in_features))
        except (RuntimeError, TypeError):
            return False
    return isinstance(output, torch.Tensor) and output.shape == (1, 3, layer.out_features)


def _layer_of(key: str) -> str:
    return key.removeprefix(_KEY_PREFIX).partition(".lora_")[0].replace(".base_layer", "")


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
            # Torch has no type of error for weights of the wrong shape.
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
                weight = saved[f"{_KEY_PREFIX}{name}.{key.replace('.default', '')}"].to(*place)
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
