"""The operations between a layer's matrix products, each as one step of autograd.

transformers writes them as a chain of small operations. Each of those makes a pass over the
activations, in both directions, and many keep a tensor for the backward pass. These work in place
where they can, and keep only their inputs.

Shapes: T tokens, D the hidden size or the size of a head.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Operations(NamedTuple):
    """The three that Liger has kernels for too."""

    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    swiglu: Callable[[Tensor, Tensor], Tensor]
    rotary: Callable[..., tuple[Tensor, Tensor]]
    """As transformers' `apply_rotary_pos_emb`."""


def rms_norm(hidden: Tensor, weight_D: Tensor, epsilon: float) -> Tensor:
    if hidden.is_cuda:  # Torch has a kernel for it.
        return functional.rms_norm(hidden, weight_D.shape, weight_D, epsilon)
    return _RmsNorm.apply(hidden, weight_D, epsilon)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight_D: Tensor, epsilon: float) -> Tensor:
        norm = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = norm.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
        context.save_for_backward(hidden, weight_D, scale)
        return (hidden * scale).to(hidden.dtype).mul_(weight_D)

    @staticmethod
    def backward(context: Any, d_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight_D, scale = context.saved_tensors
        products, wide_D = d_output.float() * hidden, weight_D.float()
        along = (products @ wide_D)[..., None].mul_(scale.square() / hidden.shape[-1])
        trains_weight = context.needs_input_grad[1]
        d_weight_D = scale.flatten() @ products.flatten(0, -2) if trains_weight else None
        d_hidden = torch.mul(d_output, wide_D, out=products).addcmul_(hidden, along, value=-1)
        return d_hidden.mul_(scale), d_weight_D, None


class SwiGlu(torch.autograd.Function):
    """`silu(gate) * up`."""

    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, d_output: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = context.saved_tensors
        d_gate = torch.ops.aten.silu_backward(d_output, gate).mul_(up)
        return d_gate, functional.silu(gate).mul_(d_output)


def rotary(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    angles = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return Rotation.apply(query, *angles), Rotation.apply(key, *angles)


class Rotation(torch.autograd.Function):
    """RoPE: `heads * cos + rotate_half(heads) * sin`. Its gradient is the opposite rotation."""

    @staticmethod
    def forward(context: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.save_for_backward(cos, sin)
        return _rotated(heads, cos, sin.chunk(2, -1), sign=1)

    @staticmethod
    def backward(context: Any, d_output: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = context.saved_tensors
        return _rotated(d_output, cos, sin.chunk(2, -1)[::-1], sign=-1), None, None


def _rotated(heads: Tensor, cos: Tensor, sines: tuple[Tensor, ...], sign: int) -> Tensor:
    output, (first, second) = heads * cos, heads.chunk(2, -1)
    half = first.shape[-1]
    output[..., :half].addcmul_(second, sines[0], value=-sign)
    output[..., half:].addcmul_(first, sines[1], value=sign)
    return output


class AdaptedLinear(torch.autograd.Function):
    """A frozen linear layer and its LoRA. Both directions add the LoRA's product in place.
    `dropped` is the input after dropout, if there is any."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        dropped: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
    ) -> Tensor:
        seen_TD = (hidden if dropped is None else dropped).flatten(0, -2)
        low = (seen_TD @ down.T).mul_(scale)
        context.save_for_backward(seen_TD, low, weight, down, up)
        context.scale, context.has_dropout = scale, dropped is not None
        output = functional.linear(hidden, weight, bias)
        output.view(-1, len(weight)).addmm_(low, up.T)
        return output.detach()  # With a bias it is a view, which a model may not change in place.

    @staticmethod
    def backward(context: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        seen_TD, low, weight, down, up = context.saved_tensors
        shape, d_output = (*d_output.shape[:-1], -1), d_output.flatten(0, -2)
        d_low = (d_output @ up).mul_(context.scale)
        d_hidden = d_dropped = None
        if context.needs_input_grad[0]:
            d_hidden = d_output @ weight
            if context.has_dropout:
                d_dropped = (d_low @ down).view(shape)
            else:
                d_hidden.addmm_(d_low, down)
            d_hidden = d_hidden.view(shape)
        return d_hidden, d_dropped, None, None, d_low.T @ seen_TD, d_output.T @ low, None


OWN = Operations(rms_norm, SwiGlu.apply, rotary)
