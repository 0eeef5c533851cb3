"""The layers that a LoRA adapts, as a PEFT config and as a sentence for the log."""

import re
from typing import Any

from peft import LoraConfig
from transformers.pytorch_utils import Conv1D

from sft_core.base.errors import BadInput
from sft_core.config.settings import LoraSettings
from sft_core.model.layers import linear_layers, parameter_count, shape_of


class Targets:
    def __init__(self, settings: LoraSettings, model: Any, text_only: bool = True) -> None:
        """`text_only` leaves out vision and audio towers, where an adapter would learn nothing."""
        self._settings = settings
        layers = linear_layers(model)
        is_composite = model.config.get_text_config() is not model.config
        reached = set((model.get_decoder() if is_composite and text_only else model).modules())
        self._candidates = {name: layer for name, layer in layers.items() if layer in reached}
        kinds = sorted({name.rpartition(".")[2] for name in self._candidates})
        wanted = kinds if "all-linear" in settings.modules else settings.modules
        self._ends = [end for end in wanted if any(_ends_in(n, end) for n in self._candidates)]
        if not self._ends:
            raise BadInput(
                f"lora.modules: the model has none of {', '.join(wanted)}. It has "
                f"{', '.join(kinds)}. To adapt them all: --set lora.modules=all-linear"
            )
        matching = [name for name in layers if any(_ends_in(name, end) for end in self._ends)]
        self.names = [name for name in matching if name in self._candidates]
        self._in_towers = [name for name in matching if name not in self._candidates]
        # A layer's experts may be stacked in one 3-D tensor, which is not a linear layer.
        experts = (each for name, each in model.named_parameters() if "experts" in name)
        self._experts = parameter_count(*(each for each in experts if len(shape_of(each)) == 3))
        self._total = parameter_count(*model.parameters())

    def config(self) -> LoraConfig:
        # Layers are matched by suffix, since transformers has changed prefixes between versions.
        towers = sorted({_tower(name, self.names) for name in self._in_towers})
        return LoraConfig(
            r=self._settings.rank,
            lora_alpha=self._settings.alpha,
            lora_dropout=self._settings.dropout,
            target_modules=self._ends,
            exclude_modules=rf"(.*\.)?({'|'.join(map(re.escape, towers))})\..*" if towers else None,
            fan_in_fan_out=any(isinstance(each, Conv1D) for each in self._candidates.values()),
            task_type="CAUSAL_LM",
        )

    def describe(self) -> str:
        said = f"The LoRA adapts {', '.join(self._ends)}: {len(self.names):,} layers in all."
        if self._in_towers:
            said += " It leaves alone the layers that text does not pass through."
        if self._experts:
            said += (
                f" It does not adapt the experts, which are {self._experts / self._total:.0%} of "
                "the weights. To train them, train every weight (lora.rank=0)."
            )
        return said


def _ends_in(name: str, end: str) -> bool:
    return f".{name}".endswith(f".{end}")


def _tower(name: str, text_layers: list[str]) -> str:
    """The first part of a layer's name that no text layer has, such as `vision_tower`."""
    shared = {part for each in text_layers for part in each.split(".")}
    return next(part for part in name.split(".") if part not in shared)
