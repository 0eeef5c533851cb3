"""What a model does to its logits after the output layer: Granite and Cohere scale them, and
Gemma 2 caps them. Each family has its own settings for that, so it is measured instead."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sft_core.model.attention import Unsupported
from sft_core.model.layers import input_device, with_forward

_TINY, _HUGE = 2.0**-12, 2.0**30


class LogitMap(NamedTuple):
    scale: float = 1
    cap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        if self.cap:
            return logits.mul(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits * self.scale

    def slope_at(self, mapped: Tensor) -> Tensor | float:
        """The derivative, given what `apply` returned."""
        return (1 - (mapped / self.cap).square()) * self.scale if self.cap else self.scale


_measured: WeakKeyDictionary[Any, LogitMap] = WeakKeyDictionary()


def logit_map_of(model: Any) -> LogitMap:
    if model not in _measured:
        _measured[model] = LogitMap() if input_device(model).type == "meta" else _measure(model)
    return _measured[model]


@torch.no_grad()
def _measure(model: Any) -> LogitMap:
    """Has the output layer return a ramp of known logits, and sees what the model makes of it."""
    ramp = torch.linspace(-100, 100, model.config.get_text_config().vocab_size)
    ramp[:2] = torch.tensor([_TINY, _HUGE])

    def ramp_for(hidden: Tensor) -> Tensor:
        return ramp.to(hidden.device).repeat(*hidden.shape[:-1], 1)

    ids = torch.ones(1, 2, dtype=torch.long, device=input_device(model))
    with with_forward(model.get_output_embeddings(), ramp_for):
        logits = model(input_ids=ids, use_cache=False).logits[0, -1].float().cpu()
    scale, highest = logits[0].item() / _TINY, logits[1].item()
    found = LogitMap(scale, highest if 0 < highest < scale * _HUGE / 2 else None)
    if logits.shape != ramp.shape or not logits.allclose(found.apply(ramp), atol=1e-5):
        raise Unsupported("the model changes its logits after the output layer")
    return found
