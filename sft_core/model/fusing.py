"""Puts the fused operations (fused.py, or liger.py) into a model, wherever its code is Llama's.

transformers gives each family a copy of the code that they share, so one comparison of bytecode
covers Qwen, Mistral, Granite and dozens more. Any other module is left as it is.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from peft.tuners import lora
from torch import Tensor
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama

from sft_core.model import fused, kernels
from sft_core.model.fused import Operations
from sft_core.model.layers import with_forward

_chosen: WeakKeyDictionary[Any, Operations] = WeakKeyDictionary()


def choose_operations(model: Any, operations: Operations) -> None:
    """What this model is fused with from now on. Until then, it is our own."""
    _chosen[model] = operations


@contextmanager
def fused_operations(model: Any) -> Iterator[None]:
    operations = _chosen.get(model, fused.OWN)
    with ExitStack() as changes:
        for module in () if kernels.come_from_hub() else model.modules():
            # One with a `forward` of its own is offloaded, or has been patched.
            if "forward" not in vars(module) and (forward := _fused_forward(module, operations)):
                changes.enter_context(with_forward(module, forward))
        yield


def _fused_forward(module: Any, operations: Operations) -> Callable[..., Any] | None:
    own = inspect.unwrap(type(module).forward)
    if _is_copy(own, llama.LlamaRMSNorm.forward):
        return partial(_rms_norm, operations, module)
    if _is_copy(own, llama.LlamaMLP.forward) and type(module.act_fn) is SiLUActivation:
        return partial(_gated_mlp, operations, module)
    if type(module) is lora.Linear and _is_plain_lora(module):
        return partial(_adapted_linear, module)
    attention = _with_rotary(own, operations.rotary)
    return MethodType(attention, module) if attention else None


@cache
def _is_copy(function: Any, original: Any) -> bool:
    return _essence(function) is not None and _essence(function) == _essence(original)


def _essence(function: Any) -> tuple[Any, ...] | None:
    """What a function does, without its docstring and its place in the source."""
    if isinstance(function, torch.nn.Module):  # The `kernels` package wraps functions in these.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    if not (code := getattr(inspect.unwrap(function), "__code__", None)):
        return None
    return code.co_code, code.co_names, [each for each in code.co_consts if type(each) is not str]


@lru_cache
def _with_rotary(forward: Any, rotary: Callable[..., Any]) -> FunctionType | None:
    """An attention's `forward` with this rotation in place of Llama's, if it uses that."""
    names = "apply_rotary_pos_emb", "rotate_half"
    if not isinstance(forward, FunctionType) or names[0] not in forward.__code__.co_names:
        return None
    if not all(_is_copy(forward.__globals__.get(name), getattr(llama, name)) for name in names):
        return None
    scope = forward.__globals__ | {names[0]: rotary}
    copy = FunctionType(forward.__code__, scope, None, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _is_plain_lora(layer: Any) -> bool:
    """ZeRO-3 gathers a part's weight only when the part is called, which fusing does not do."""
    parts = layer.base_layer, *layer.lora_A.values(), *layer.lora_B.values()
    return (
        len(parts) == 3
        and not (layer.lora_variant or layer.merged or layer.base_layer.weight.requires_grad)
        and all(type(each) is torch.nn.Linear and "forward" not in vars(each) for each in parts)
        and all(each.weight.dtype == layer.weight.dtype for each in parts)
        and not hasattr(layer.weight, "ds_id")
    )


def _rms_norm(operations: Operations, norm: Any, hidden: Tensor) -> Tensor:
    return operations.rms_norm(hidden, norm.weight, norm.variance_epsilon)


def _gated_mlp(operations: Operations, mlp: Any, hidden: Tensor) -> Tensor:
    return mlp.down_proj(operations.swiglu(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


def _adapted_linear(layer: Any, hidden: Tensor) -> Tensor:
    [name], base = layer.lora_A, layer.base_layer
    if hidden.dtype != base.weight.dtype or torch.is_autocast_enabled():
        return lora.Linear.forward(layer, hidden)
    dropped = layer.lora_dropout[name](hidden)
    halves = layer.lora_A[name].weight, layer.lora_B[name].weight
    inputs = hidden, None if dropped is hidden else dropped
    return fused.AdaptedLinear.apply(*inputs, base.weight, base.bias, *halves, layer.scaling[name])
