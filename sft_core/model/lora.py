"""The layers that a LoRA adapts, as a PEFT config and as a sentence for the log."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig
from peft.tuners import lora
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba
from peft.utils.transformers_weight_conversion import (
    convert_peft_adapter_state_dict_for_transformers,
)
from torch.func import functional_call
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from sft_core.base.errors import BadInput
from sft_core.config.settings import LoraSettings
from sft_core.model.layers import (
    adapted_layers,
    expert_stacks,
    is_plain,
    linear_layers,
    parameter_count,
    shape_of,
    text_modules,
)
from sft_core.model.lora_names import (
    ALL_LINEAR,
    EMBEDDINGS,
    EXPERTS,
    OUTPUT_LAYER,
    ends_in,
    names_stack,
    names_table,
)

KEY_PREFIX = "base_model.model."
"""What comes before a layer's name in a saved adapter."""
_ANY_LORA = LoraConfig()


class Targets:
    """What `lora.modules` means for one model."""

    def __init__(self, settings: LoraSettings, model: Any, text_only: bool = True) -> None:
        """`text_only` leaves out vision and audio towers, where an adapter would learn nothing."""
        self._settings, self._model = settings, model
        reached = text_modules(model) if text_only else set(model.modules())
        linear = {name: each for name, each in linear_layers(model).items() if each in reached}
        usable = [name for name in _loadable(model, linear) if _is_linear_for_peft(model, name)]
        if linear and not usable:
            raise BadInput(
                f"model.name: PEFT cannot load the adapter that it saves for a "
                f"{type(model).__name__}. Train every weight: --set lora.rank=0"
            )
        stacks, asked = expert_stacks(model), settings.modules
        kinds = _kinds(usable)
        wanted = kinds if ALL_LINEAR in asked else asked
        self._ends = [end for end in wanted if any(ends_in(name, end) for name in usable)]
        layers = [name for name in usable if any(ends_in(name, end) for end in self._ends)]
        # A few models still have a linear layer for each expert.
        apart = [name for name in usable if EXPERTS in asked and f".{EXPERTS}." in name]
        self._ends += [end for end in _kinds(apart) if end not in self._ends]
        layers += apart
        tables = _tables(model, asked)
        for name in tables:
            # PEFT knows how to scale an update as Gemma scales its embeddings, and nothing else.
            if not (is_plain(table := model.get_submodule(name)) or hasattr(table, "embed_scale")):
                raise BadInput(
                    f"lora.modules: PEFT cannot adapt {name}, a {type(table).__name__}. Leave it "
                    "out, or train every weight (lora.rank=0)."
                )
        self._ends += _kinds(tables)
        self._stacks = [each for each in stacks if any(names_stack(name, each) for name in asked)]
        has_experts = any(f".{EXPERTS}." in name for name, _ in model.named_parameters())
        if EXPERTS in asked and has_experts and not (self._stacks or apart):
            raise BadInput(
                f"lora.modules: PEFT cannot adapt the experts of a {type(model).__name__}. Leave "
                f"{EXPERTS} out, or train every weight (lora.rank=0)."
            )
        if not (self._ends or self._stacks):
            offered = (*kinds, *[EXPERTS] * bool(stacks), EMBEDDINGS, OUTPUT_LAYER)
            raise BadInput(
                f"lora.modules: the model has none of {', '.join(wanted)} that a LoRA can adapt. "
                f"It has {', '.join(offered)}. To adapt the linear layers: "
                f"--set lora.modules={ALL_LINEAR}"
            )
        self._layers = layers + tables
        self.has_output_layer = model.get_output_embeddings() in map(model.get_submodule, tables)
        self._is_transposed = any(isinstance(linear[name], Conv1D) for name in usable)
        self._unusable = _kinds(
            name
            for name in linear.keys() - usable
            if ALL_LINEAR in asked or any(ends_in(name, end) for end in asked)
        )
        self._has_towers = len(reached) < len(set(model.modules()))
        self._experts_share = parameter_count(*stacks.values()) / parameter_count(
            *model.parameters()
        )

    def config(self) -> LoraConfig:
        """Use it within `adapting`."""
        # Layers are matched by suffix, since transformers has changed prefixes between versions.
        stacks = {".".join(name.split(".")[-2:]) for name in self._stacks}
        return LoraConfig(
            r=self._settings.rank,
            lora_alpha=self._settings.alpha,
            # PEFT refuses any for experts, and decides for itself to adapt those of some models.
            lora_dropout=0 if self._experts_share else self._settings.dropout,
            target_modules=self._ends,
            target_parameters=sorted(stacks) or None,
            exclude_modules=all_but(self._model, self._ends, self._layers),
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
            patch.object(model, "get_output_embeddings", lambda: output),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", ".*ensure_weight_tying")  # Merging unties them.
            try:
                yield
            except ValueError as error:
                if adapted_layers(model):
                    raise
                raise BadInput(f"lora.modules: PEFT cannot adapt these layers: {error}") from None
        if self._experts_share and (dropout := self._settings.dropout):
            for layer in adapted_layers(model).values():
                if isinstance(layer, lora.ParamWrapper | lora.Embedding):
                    continue
                layer.lora_dropout["default"] = torch.nn.Dropout(dropout)

    def describe(self) -> str:
        """What the model's adapter covers, once it has one."""
        layers = adapted_layers(self._model).values()
        stacks = [each for each in layers if isinstance(each, lora.ParamWrapper)]
        kinds = ", ".join([*self._ends, *["the experts"] * bool(stacks)])
        said = f"The LoRA adapts {kinds}: {len(layers):,} layers in all."
        if self._has_towers:
            said += " It leaves alone the layers that text does not pass through."
        if self._unusable:
            said += f" It leaves out layers that PEFT cannot adapt: {', '.join(self._unusable)}."
        if self._experts_share and not stacks:
            said += (
                f" It does not adapt the experts, which are {self._experts_share:.0%} of the "
                f"weights. To train them, add {EXPERTS} to lora.modules."
            )
        return said


def all_but(model: Any, ends: list[str], adapted: list[str]) -> str | None:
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


def _tables(model: Any, asked: tuple[str, ...]) -> list[str]:
    """The input embeddings and the output layer, if asked for by their usual or their own names."""
    usual = {model.get_input_embeddings(): EMBEDDINGS, model.get_output_embeddings(): OUTPUT_LAYER}
    return [
        name
        for name, module in model.named_modules()
        if module in usual
        and any(end == usual[module] or (names_table(end) and ends_in(name, end)) for end in asked)
    ]


def _loadable(model: Any, layers: Iterable[str]) -> list[str]:
    """PEFT renames an adapter's keys as transformers renames a checkpoint's, which spoils a few."""
    keys = {name: f"{KEY_PREFIX}{name}.lora_A.weight" for name in layers}
    saved = dict.fromkeys(keys.values(), torch.empty(1, 1, device="meta"))
    loaded = convert_peft_adapter_state_dict_for_transformers(model, _ANY_LORA, saved)
    return [name for name, key in keys.items() if key in loaded]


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
