"""The operations between a layer's matrix products, each fused into one step of autograd.

transformers writes them as a chain of small operations. Each of those makes a pass over the
activations, in both directions, and many keep a tensor for the backward pass. Ours work in place
where they can, and keep only their inputs. On a GPU, Liger's Triton kernels take over once they
have given the same results. They keep the same tensors, so the estimate of memory, which is made
with ours on the `meta` device, holds for both.

They go wherever a model's code is Llama's. transformers gives each family a copy of the code that
they share, so one comparison of bytecode covers Qwen, Mistral, Granite and dozens more. Any other
module is left as it is.

Shapes: T tokens, D the hidden size or the size of a head.
"""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from types import FunctionType, MethodType
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from peft.tuners import lora
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama

from sft_core.model import kernels
from sft_core.model.layers import input_device, with_forward
from sft_core.model.spec import ROUNDING

log = logging.getLogger(__name__)

_DEVICE_TYPE = "cuda"
_NOTHING_TO_FUSE = "the model has no norm, MLP or RoPE that is written as Llama's is"


class Fusion(NamedTuple):
    """Whose fused operations a model runs and, if they are sft's own, why they are not Liger's."""

    by: Literal["liger", "sft"] | None = None
    no_liger_because: str | None = None


class _Operations(NamedTuple):
    """The three that Liger has kernels for too."""

    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    swiglu: Callable[[Tensor, Tensor], Tensor]
    rotary: Callable[..., tuple[Tensor, Tensor]]
    """As transformers' `apply_rotary_pos_emb`."""


_chosen: WeakKeyDictionary[Any, _Operations] = WeakKeyDictionary()
_no_liger_because: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()


@contextmanager
def fused_operations(model: Any) -> Iterator[None]:
    """Run the model with fused operations: our own, unless `checking_liger` has chosen Liger's."""
    operations = _chosen.get(model, _OWN)
    with ExitStack() as changes:
        for module in () if kernels.come_from_hub() else model.modules():
            # One with a `forward` of its own is offloaded, or has been patched.
            if "forward" not in vars(module) and (forward := _fused_forward(module, operations)):
                changes.enter_context(with_forward(module, forward))
        yield


@contextmanager
def checking_liger(model: Any) -> Iterator[None]:
    """Try Liger's kernels beside ours in the block's passes. If all agree, the model keeps them.

    The passes go on with our results, whatever Liger does. So the ranks of ZeRO-3 stay in step,
    even where it fails on one of them alone.
    """
    if model in _no_liger_because or input_device(model).type != _DEVICE_TYPE:
        yield
        return
    check = _KernelCheck()
    _chosen[model] = _Operations(*(partial(check.run, name) for name in _Operations._fields))
    try:
        yield
    finally:
        _chosen[model] = _OWN
    _no_liger_because[model] = because = check.fault or (None if check.tried else _NOTHING_TO_FUSE)
    if because:
        level = logging.WARNING if check.tried else logging.INFO
        log.log(level, "The fast path uses sft's own fused operations: %s", because)
    else:
        log.info("The fast path uses Liger's kernels")
        _chosen[model] = _LIGER


def fusion_of(model: Any) -> Fusion:
    """What `fused_operations` puts into the model."""
    if kernels.come_from_hub():
        return Fusion()
    because = _no_liger_because.get(model, "the model is not on a GPU")
    return Fusion("sft" if because else "liger", because)


def _fused_forward(module: Any, operations: _Operations) -> Callable[..., Any] | None:
    own = inspect.unwrap(type(module).forward)
    if _is_copy(own, llama.LlamaRMSNorm.forward):
        return partial(_norm, operations, module)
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


def _norm(operations: _Operations, norm: Any, hidden: Tensor) -> Tensor:
    return operations.rms_norm(hidden, norm.weight, norm.variance_epsilon)


def _gated_mlp(operations: _Operations, mlp: Any, hidden: Tensor) -> Tensor:
    return mlp.down_proj(operations.swiglu(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


def _adapted_linear(layer: Any, hidden: Tensor) -> Tensor:
    [name], base = layer.lora_A, layer.base_layer
    if hidden.dtype != base.weight.dtype or torch.is_autocast_enabled():
        return lora.Linear.forward(layer, hidden)
    dropped = layer.lora_dropout[name](hidden)
    halves = layer.lora_A[name].weight, layer.lora_B[name].weight
    inputs = hidden, None if dropped is hidden else dropped
    return _AdaptedLinear.apply(*inputs, base.weight, base.bias, *halves, layer.scaling[name])


def _own_rms_norm(hidden: Tensor, weight_D: Tensor, epsilon: float) -> Tensor:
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


class _SwiGlu(torch.autograd.Function):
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


def _own_rotary(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    angles = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return _Rotation.apply(query, *angles), _Rotation.apply(key, *angles)


class _Rotation(torch.autograd.Function):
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


class _AdaptedLinear(torch.autograd.Function):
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


_OWN = _Operations(_own_rms_norm, _SwiGlu.apply, _own_rotary)


def _liger_rms_norm(hidden: Tensor, weight_D: Tensor, epsilon: float) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    # By default it overwrites the gradient that it is given, which a residual may share.
    offset, in_place = 0.0, False
    return LigerRMSNormFunction.apply(hidden, weight_D, epsilon, offset, "llama", in_place)


def _liger_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Its backward pass overwrites both inputs, which nothing else in an MLP keeps."""
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


def _liger_rotary(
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


_LIGER = _Operations(_liger_rms_norm, _liger_swiglu, _liger_rotary)


class _KernelCheck:
    """Runs our operations, and compares Liger's with each the first time that it is met."""

    def __init__(self) -> None:
        self.tried: set[tuple[Any, ...]] = set()
        """Each operation's name, with each size and type of inputs that it has met."""
        self.fault = None if find_spec("liger_kernel") else "liger-kernel is not installed"

    def run(self, name: str, *inputs: Any, **options: Any) -> Any:
        ours, theirs = (partial(getattr(each, name), **options) for each in (_OWN, _LIGER))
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
