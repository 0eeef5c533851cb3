"""In the last layer, a position without a label is needed only as a key and a value.

A verifier's row has one label in hundreds of tokens, so this saves most of a layer.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sft_core.model.attention import Segments
from sft_core.model.layers import blocks, input_device

# Parts of a layer that take each position by itself, and that no key or value depends on.
_SKIPPABLE = ("mlp", "self_attn.q_proj", "self_attn.o_proj")

_found: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


@contextmanager
def only_at_labels(model: Any) -> Iterator[None]:
    """Those parts run at the labels' places alone, and give zeros elsewhere. A pass for a router's
    loss skips nothing, since the last router must see every token."""
    if (layer := _last_layer(model)) is None:
        yield
        return
    segments: Segments | None = None

    # The layer's own arguments are also there when activation checkpointing runs it again.
    def note(_layer: Any, _inputs: Any, options: dict[str, Any]) -> None:
        nonlocal segments
        segments = None if options.get("output_router_logits") else Segments.among(options)

    def narrow(_part: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not segments:
            return None
        hidden_1TD, *rest = inputs
        return hidden_1TD.index_select(-2, segments.on(hidden_1TD.device).labelled), *rest

    def widen(_part: Any, _inputs: Any, output: Tensor | tuple[Any, ...]) -> Any:
        if not segments:
            return None
        if isinstance(output, tuple):  # Some mixtures of experts add their routers' scores.
            return widen(_part, _inputs, output[0]), *output[1:]
        whole = output.new_zeros(*output.shape[:-2], segments.tokens, output.shape[-1])
        whole[..., segments.on(output.device).labelled, :] = output
        return whole

    with ExitStack() as hooks:
        hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        for name, part in layer.named_modules():
            if name in _SKIPPABLE:
                hooks.enter_context(part.register_forward_pre_hook(narrow))
                hooks.enter_context(part.register_forward_hook(widen))
        yield


@torch.no_grad()
def _last_layer(model: Any) -> Any:
    """The layer that a pass runs last. None if it also runs earlier, as in a looped model."""
    if model not in _found:
        order = []
        with ExitStack() as hooks:
            for layer in blocks(model):
                hook = layer.register_forward_pre_hook(lambda called, _: order.append(called))
                hooks.enter_context(hook)
            ids = torch.ones(1, 2, dtype=torch.long, device=input_device(model))
            model(input_ids=ids, use_cache=False)
        _found[model] = order[-1] if order and order.count(order[-1]) == 1 else None
    return _found[model]
