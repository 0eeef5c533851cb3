"""A model's layers and their true sizes, whether they are whole, sharded or quantized."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D


def linear_layers(model: Any) -> dict[str, torch.nn.Module]:
    """The model's linear layers by name, except for the output layer."""
    output = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not output
    }


def blocks(model: Any) -> list[torch.nn.Module]:
    """The transformer layers. If custom code does not mark them, the longest `ModuleList`."""
    marked = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    lists = (list(each) for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    return marked or max(lists, key=len, default=[])


def trainable(model: Any) -> dict[str, torch.nn.Parameter]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def execution_device(layer: Any) -> torch.device:
    """The device that a layer runs on, even if its weights are offloaded until it is called."""
    hooked = getattr(getattr(layer, "_hf_hook", None), "execution_device", None)
    return layer.weight.device if hooked is None else torch.device(hooked)


def input_device(model: Any) -> torch.device:
    return execution_device(model.get_input_embeddings())


def forward_of(module: Any) -> Callable[..., Any]:
    return getattr(module, _forward_name(module))


@contextmanager
def with_forward(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    """Replacing only `forward` keeps the module's hooks, by which ZeRO-3 gathers its weights."""
    name = _forward_name(module)
    own = vars(module).get(name)
    setattr(module, name, forward)
    try:
        yield
    finally:
        setattr(module, name, own) if own else delattr(module, name)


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
