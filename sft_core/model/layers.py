"""A model's layers and their true sizes, whether they are whole, sharded or quantized."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

_OF_A_LORA = re.compile(r"\blora_(embedding_)?[AB]\.default\b")


def linear_layers(model: Any) -> dict[str, torch.nn.Module]:
    """The model's linear layers by name, except for the output layer."""
    output = without_adapter(model.get_output_embeddings())
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module is not output
        and not _OF_A_LORA.search(name)
    }


def has_towers(model: Any) -> bool:
    """Whether the model is multimodal. A tower is a part for another input than text."""
    return model.config.get_text_config() is not model.config


def language_model(model: Any) -> Any:
    """The part whose attention sft chooses. A tower may not support the same kinds."""
    if has_towers(model) and hasattr(decoder := model.get_decoder(), "config"):
        return decoder
    return model


def text_modules(model: Any) -> set[torch.nn.Module]:
    """The modules that text passes through: of a multimodal model, all but its towers."""
    if not has_towers(model):
        return set(model.modules())
    parts = model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()
    return {module for part in parts for module in part.modules()}


def expert_stacks(model: Any) -> dict[str, torch.nn.Parameter]:
    """The weights of a mixture's experts, which are stacked in 3-D tensors, by name."""
    reached = text_modules(model)
    return {
        f"{name}.{own}": weight
        for name, module in model.named_modules()
        if module in reached
        and "experts" in f"{name.rpartition('.')[2]} {type(module).__name__}".lower()
        for own, weight in module.named_parameters(recurse=False)
        if len(shape_of(weight)) == 3
    }


def adapted_layers(model: Any) -> dict[str, Any]:
    """PEFT's layers by name. It nests one in another for each further stack of the same experts."""
    return {name: each for name, each in model.named_modules() if isinstance(each, LoraLayer)}


def base_parameters(module: Any) -> list[torch.nn.Parameter]:
    """All but those of an adapter."""
    return [each for name, each in module.named_parameters() if not _OF_A_LORA.search(name)]


def without_adapter(layer: Any) -> Any:
    return layer.get_base_layer() if isinstance(layer, LoraLayer) else layer


def is_plain(layer: Any) -> bool:
    """Whether it is a linear layer or an embedding, with no `forward` of its own."""
    return type(layer).forward in (torch.nn.Linear.forward, torch.nn.Embedding.forward)


def blocks(model: Any) -> list[torch.nn.Module]:
    """The transformer layers. If custom code does not mark them, the longest `ModuleList`."""
    marked = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    lists = (list(each) for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    return marked or max(lists, key=len, default=[])


def trainable(model: Any) -> dict[str, torch.nn.Parameter]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def execution_device(layer: Any) -> torch.device:
    """The device that a layer runs on, even if its weights are offloaded until it is called."""
    hooked = getattr(getattr(without_adapter(layer), "_hf_hook", None), "execution_device", None)
    return next(layer.parameters()).device if hooked is None else torch.device(hooked)


def tower_parameters(model: Any) -> list[torch.nn.Parameter]:
    """Those that text does not pass through, apart from an adapter's."""
    reached = {id(each) for module in text_modules(model) for each in module.parameters(False)}
    return [each for each in base_parameters(model) if id(each) not in reached]


def freeze_towers(model: Any) -> None:
    """They get no gradient from text, but would get an optimizer's state, and weight decay."""
    for each in tower_parameters(model):
        each.requires_grad = False


def input_device(model: Any) -> torch.device:
    return execution_device(model.get_input_embeddings())


def forward_of(module: Any) -> Callable[..., Any]:
    return getattr(module, _forward_name(module))


def with_forward(module: Any, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replacing only `forward` keeps the module's hooks, by which ZeRO-3 gathers its weights."""
    return replaced(module, _forward_name(module), forward)


@contextmanager
def replaced(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, function)
    try:
        yield
    finally:
        setattr(owner, name, own) if own else delattr(owner, name)


def _forward_name(module: Any) -> str:
    """In a model that is split over devices, accelerate's own `forward` fetches the weights, and
    then calls the one of this name."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def shape_of(parameter: Any) -> tuple[int, ...]:
    """A parameter's full shape, even if ZeRO-3 has sharded it or it is packed in four bits."""
    if quantized := getattr(parameter, "quant_state", None):
        return tuple(quantized.shape)
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def parameter_count(*parameters: Any) -> int:
    return sum(math.prod(shape_of(each)) for each in parameters)
