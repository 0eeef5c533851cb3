"""Liger's Triton kernels for the fused operations, and the trial that a model's use of them takes.

They save the same tensors for the backward pass as ours do. So the estimate of memory, which is
made with ours on the `meta` device, holds for both.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sft_core.model import fused
from sft_core.model.fused import Operations, choose_operations
from sft_core.model.layers import input_device
from sft_core.model.spec import ROUNDING

log = logging.getLogger(__name__)

_DEVICE_TYPE = "cuda"
_NOTHING_TO_FUSE = "the model has no norm, MLP or RoPE that is written as Llama's is"

_unused_because: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()


def _rms_norm(hidden: Tensor, weight_D: Tensor, epsilon: float) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    # By default it overwrites the gradient that it is given, which a residual may share.
    offset, in_place = 0.0, False
    return LigerRMSNormFunction.apply(hidden, weight_D, epsilon, offset, "llama", in_place)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Its backward pass overwrites both inputs, which nothing else in an MLP keeps."""
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


def _rotary(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """Liger's usual RoPE overwrites its inputs behind autograd's back, and this one does not. It
    takes a row of `cos` for each token of one sequence, so positions may come in any order."""
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    heads_1THD = (each.movedim(unsqueeze_dim, 2) for each in (query, key))
    angles_TD, token_dim = (cos.squeeze(0), sin.squeeze(0)), 1
    with torch.cuda.device_of(query):  # Triton launches on the current device.
        rotated = LigerStridedRopeFunction.apply(*heads_1THD, *angles_TD, cos.shape[-1], token_dim)
    return rotated[0].movedim(2, unsqueeze_dim), rotated[1].movedim(2, unsqueeze_dim)


LIGER = Operations(_rms_norm, _swiglu, _rotary)


@contextmanager
def on_trial(model: Any) -> Iterator[None]:
    """Try Liger's kernels beside ours in the block's passes. If all agree, the model keeps them.

    The passes go on with our results, whatever Liger does. So the ranks of ZeRO-3 stay in step,
    even where it fails on one of them alone.
    """
    if model in _unused_because or input_device(model).type != _DEVICE_TYPE:
        yield
        return
    trial = _KernelCheck()
    choose_operations(model, Operations(*(partial(trial.run, name) for name in Operations._fields)))
    try:
        yield
    finally:
        choose_operations(model, fused.OWN)
    _unused_because[model] = because = trial.fault or (None if trial.tried else _NOTHING_TO_FUSE)
    if because:
        level = logging.WARNING if trial.tried else logging.INFO
        log.log(level, "The fast path uses sft's own fused operations: %s", because)
    else:
        log.info("The fast path uses Liger's kernels")
        choose_operations(model, LIGER)


def unused_because(model: Any) -> str | None:
    """None if the model has kept Liger's kernels."""
    return _unused_because.get(model, "the model is not on a GPU")


class _KernelCheck:
    def __init__(self) -> None:
        self.tried: set[tuple[Any, ...]] = set()
        """Each operation's name, with each size and type of inputs that it has met."""
        self.fault = None if find_spec("liger_kernel") else "liger-kernel is not installed"

    def run(self, name: str, *inputs: Any, **options: Any) -> Any:
        ours, theirs = (partial(getattr(each, name), **options) for each in (fused.OWN, LIGER))
        kind = name, *((each.shape, each.dtype) for each in inputs if isinstance(each, Tensor))
        if not self.fault and kind not in self.tried:
            self.tried.add(kind)
            try:
                if not _agree(_both_ways(theirs, inputs), _both_ways(ours, inputs)):
                    self.fault = f"Liger's {name} gives other results"
            except Exception as error:  # Triton has errors of its own, and may lack a compiler.
                self.fault = f"Liger's {name} fails ({type(error).__name__}: {error})"
        return ours(*inputs)


@torch.enable_grad()
def _both_ways(operation: Callable[..., Any], inputs: tuple[Any, ...]) -> list[Tensor]:
    """The outputs, and the gradients of a random sum of them. It works on copies, and leaves the
    model's gradients and torch's random state alone."""
    copies = list(map(_copy, inputs))
    leaves = [each for each in copies if isinstance(each, Tensor) and each.requires_grad]
    outputs, random = tree_leaves(operation(*copies)), torch.Generator().manual_seed(0)
    d_outputs = [torch.randn(each.shape, generator=random).to(each) for each in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, d_outputs, materialize_grads=True)]


def _copy(value: Any) -> Any:
    """A frozen weight stays frozen, since Liger has another kernel for that."""
    if not isinstance(value, Tensor):
        return value
    is_frozen = isinstance(value, torch.nn.Parameter) and not value.requires_grad
    return value.detach().clone().requires_grad_(not is_frozen)


@torch.no_grad()
def _agree(got: list[Tensor], expected: list[Tensor]) -> bool:
    allowed = ROUNDING[str(expected[0].dtype).removeprefix("torch.")]
    return all(
        one.dtype == other.dtype
        and (one.float() - other.float()).norm() <= allowed * other.float().norm()
        for one, other in zip(got, expected, strict=True)
    )
