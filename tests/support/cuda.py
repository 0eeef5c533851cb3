"""What stands in for a GPU: NVIDIA's driver, and on a CPU FlashAttention's kernels and TF32."""

import ctypes
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

import pynvml
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sft_core.host import hardware


class Card(NamedTuple):
    name: str
    mib: int | None
    capability: str
    slices: tuple[tuple[str, int], ...] = ()


T4 = Card("Tesla T4", 15360, "7.5")
RTX_4090 = Card("NVIDIA GeForce RTX 4090", 24564, "8.9")
A100 = Card("NVIDIA A100-SXM4-40GB", 40960, "8.0")
H100 = Card("NVIDIA H100 80GB HBM3", 81559, "9.0")
DISPLAY = Card("NVIDIA T400 4GB", 4096, "7.5")
# Inside a container, the driver keeps a divided card's own memory to itself.
DIVIDED = Card("NVIDIA A100-SXM4-80GB", None, "8.0", (("3g.40gb", 40192), ("1g.10gb+me", 9728)))


def slice_id(card, number):
    return f"MIG-{card:08x}-89ef-5749-92de-{number:012x}"


class Driver:
    """Stands in for libnvidia-ml.so, under NVIDIA's real `pynvml`. Each function takes what the C
    function does, and returns its status."""

    def __init__(self, cards):
        self.cards, self._devices = cards, {}

    def _hand_out(self, handle, name, uuid, mib, card):
        address = len(self._devices) + 1
        self._devices[address] = SimpleNamespace(name=name, uuid=uuid, mib=mib, card=card)
        ctypes.memmove(handle, ctypes.byref(ctypes.c_void_p(address)), ctypes.sizeof(handle._obj))
        return pynvml.NVML_SUCCESS

    def _device(self, handle):
        return self._devices[ctypes.cast(handle, ctypes.c_void_p).value]

    def nvmlInitWithFlags(self, _flags):
        return pynvml.NVML_SUCCESS if self.cards else pynvml.NVML_ERROR_DRIVER_NOT_LOADED

    def nvmlSystemGetDriverVersion(self, text, _size):
        return _answer(text, b"580.65.06")

    def nvmlDeviceGetCount_v2(self, count):
        return _answer(count._obj, len(self.cards))

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        card, uuid = self.cards[index.value], f"GPU-{index.value:08x}-d33d-2b2c-524d-9e3d8d2b8a77"
        return self._hand_out(handle, card.name, uuid, card.mib, index.value)

    def nvmlDeviceGetName(self, handle, text, _size):
        return _answer(text, self._device(handle).name.encode())

    def nvmlDeviceGetUUID(self, handle, text, _size):
        return _answer(text, self._device(handle).uuid.encode())

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        if not (mib := self._device(handle).mib):
            return pynvml.NVML_ERROR_NO_PERMISSION
        memory._obj.total = mib << 20
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        first, second = map(int, self.cards[self._device(handle).card].capability.split("."))
        return _answer(major._obj, first) or _answer(minor._obj, second)

    def nvmlDeviceGetMaxMigDeviceCount(self, handle, count):
        if self.cards[self._device(handle).card].capability not in ("8.0", "9.0"):
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        return _answer(count._obj, 7)

    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, place, found):
        card = self.cards[index := self._device(handle).card]
        number, is_gap = divmod(place.value, 2)
        if is_gap or number >= len(card.slices):
            return pynvml.NVML_ERROR_NOT_FOUND
        profile, mib = card.slices[number]
        return self._hand_out(
            found, f"{card.name} MIG {profile}", slice_id(index, number), mib, index
        )


def _answer(into, value):
    into.value = value
    return pynvml.NVML_SUCCESS


@contextmanager
def host_with(*cards, visible=None):
    """A driver that has these, and a torch that says that it was built for CUDA."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pynvml, "nvmlLib", Driver(cards))
        patch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            patch.setenv("CUDA_VISIBLE_DEVICES", visible)
        patch.setattr(hardware, "version", lambda package: "2.13.0+cu130")
        hardware.gpus.cache_clear()
        try:
            yield
        finally:
            hardware.gpus.cache_clear()


class RoundingAsTf32(TorchDispatchMode):
    """While torch's setting for CUDA says so, a product's factors keep 10 bits of mantissa."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_product = function.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm")
        if is_product and torch.backends.cuda.matmul.fp32_precision == "tf32":
            rounded = ((each.view(torch.int32) + (1 << 12)) & (-1 << 13) for each in args[-2:])
            args = (*args[:-2], *(each.view(torch.float32) for each in rounded))
        return function(*args, **(kwargs or {}))


@contextmanager
def reference_flash_kernels():
    """Under torch's real `varlen_attn`, by the definition of attention. Yields the calls made."""
    calls = []

    def forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
        assert cu_q.dtype == cu_k.dtype == torch.int32 and not dropout
        assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
        assert options["window_size_right"] == 0 and query.shape[-1] % 8 == 0
        assert all(each.stride(-1) == 1 for each in (query, key, value))
        calls.append("forward")
        output, sums, nothing = torch.empty_like(query), [], torch.empty(0)
        how = options["scale"], options["window_size_left"]
        for rows, _, values, scores in _segments(query, key, value, cu_q, cu_k, *how):
            output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
            sums.append(scores.logsumexp(-1))
        return output, torch.cat(sums, dim=1), nothing, nothing, nothing

    def backward(d_output, query, key, value, output, sums, cu_q, cu_k, *_, scale, **options):
        calls.append("backward")
        d_query, d_key, d_value = map(torch.zeros_like, (query, key, value))
        heads = (key.shape[1], -1)
        segments = _segments(query, key, value, cu_q, cu_k, scale, options["window_size_left"])
        for (rows, keys, values, scores), ends in zip(segments, pairwise(cu_k), strict=True):
            weights, own = (scores - sums[:, rows, None]).exp(), slice(*ends)
            d_weights = torch.einsum("qhd,khd->hqk", d_output[rows], values)
            mean = (d_output[rows] * output[rows]).sum(-1).T[..., None]
            d_scores = scale * weights * (d_weights - mean)
            d_query[rows] = torch.einsum("hqk,khd->qhd", d_scores, keys)
            for into, by, of in ((d_key, d_scores, query), (d_value, weights, d_output)):
                into[own] = torch.einsum("hqk,qhd->khd", by, of[rows]).unflatten(1, heads).sum(2)
        return d_query, d_key, d_value

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


def _segments(query, key, value, cu_q, cu_k, scale, left):
    """FlashAttention aligns its mask at the bottom right. A query sees the key at its own place,
    and `left` keys before that, or all of them for -1."""
    repeats = query.shape[1] // key.shape[1]
    for rows, own in zip(pairwise(cu_q), pairwise(cu_k), strict=True):
        keys, values = (each[slice(*own)].repeat_interleave(repeats, 1) for each in (key, value))
        scores = scale * torch.einsum("qhd,khd->hqk", query[slice(*rows)], keys)
        _, queries, length = scores.shape
        behind = torch.arange(length - queries, length)[:, None] - torch.arange(length)
        hidden = (behind < 0) | (behind > (length if left == -1 else left))
        yield slice(*rows), keys, values, scores.masked_fill(hidden, float("-inf"))
