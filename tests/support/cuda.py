"""What stands in for a GPU: nvidia-smi's listings, and FlashAttention's two kernels on a CPU."""

import os
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import pytest
import torch

from sft_core.host import hardware


class Card(NamedTuple):
    name: str
    mib: int | str
    capability: str
    slices: tuple[str, ...] = ()


T4 = Card("Tesla T4", 15360, "7.5")
RTX_4090 = Card("NVIDIA GeForce RTX 4090", 24564, "8.9")
A100 = Card("NVIDIA A100-SXM4-40GB", 40960, "8.0")
H100 = Card("NVIDIA H100 80GB HBM3", 81559, "9.0")
DISPLAY = Card("NVIDIA T400 4GB", 4096, "7.5")
# Inside a container, the driver keeps a divided card's own memory to itself.
DIVIDED = Card(
    "NVIDIA A100-SXM4-80GB", "[Insufficient Permissions]", "8.0", ("3g.40gb", "1g.10gb+me")
)


def slice_id(card, number):
    return f"MIG-{card:08x}-89ef-5749-92de-{number:012x}"


@contextmanager
def host_with(folder, *cards, visible=None):
    """An nvidia-smi that lists these, and a torch that says that it was built for CUDA."""
    table, listing = [], []
    for index, card in enumerate(cards):
        uuid = f"GPU-{index:08x}-d33d-2b2c-524d-9e3d8d2b8a77"
        table.append(f"{index}, {uuid}, {card.mib}, {card.capability}, {card.name}")
        listing.append(f"GPU {index}: {card.name} (UUID: {uuid})")
        for number, profile in enumerate(card.slices):
            listing.append(
                f"  MIG {profile:11} Device {number:2}: (UUID: {slice_id(index, number)})"
            )
    (folder / "table").write_text("\n".join(table) + "\n")
    (folder / "listing").write_text("\n".join(listing) + "\n")
    (program := folder / "nvidia-smi").write_text(
        f'#!/bin/sh\ncd {folder}\nif [ "$1" = -L ]; then cat listing; else cat table; fi\n'
    )
    program.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            patch.setenv("CUDA_VISIBLE_DEVICES", visible)
        patch.setattr(hardware, "version", lambda package: "2.13.0+cu130")
        hardware.gpus.cache_clear()
        try:
            yield
        finally:
            hardware.gpus.cache_clear()


@contextmanager
def reference_flash_kernels():
    """Under torch's real `varlen_attn`, by the definition of attention. Yields the calls made."""
    calls = []

    def forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
        assert cu_q.dtype == cu_k.dtype == torch.int32 and not dropout
        assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
        assert causal and (options["window_size_left"], options["window_size_right"]) == (-1, 0)
        assert all(each.stride(-1) == 1 for each in (query, key, value))
        calls.append("forward")
        output, sums, nothing = torch.empty_like(query), [], torch.empty(0)
        for rows, _, values, scores in _segments(query, key, value, cu_q, cu_k, options["scale"]):
            output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
            sums.append(scores.logsumexp(-1))
        return output, torch.cat(sums, dim=1), nothing, nothing, nothing

    def backward(d_output, query, key, value, output, sums, cu_q, cu_k, *_, scale, **__):
        calls.append("backward")
        d_query, d_key, d_value = map(torch.zeros_like, (query, key, value))
        heads = (key.shape[1], -1)
        segments = _segments(query, key, value, cu_q, cu_k, scale)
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


def _segments(query, key, value, cu_q, cu_k, scale):
    """FlashAttention aligns its causal mask at the bottom right."""
    repeats = query.shape[1] // key.shape[1]
    for rows, own in zip(pairwise(cu_q), pairwise(cu_k), strict=True):
        keys, values = (each[slice(*own)].repeat_interleave(repeats, 1) for each in (key, value))
        scores = scale * torch.einsum("qhd,khd->hqk", query[slice(*rows)], keys)
        _, queries, length = scores.shape
        future = torch.ones(queries, length, dtype=torch.bool).triu(length - queries + 1)
        yield slice(*rows), keys, values, scores.masked_fill(future, float("-inf"))
