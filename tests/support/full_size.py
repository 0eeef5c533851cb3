"""Models at their real sizes, on the `meta` device, and what their passes really allocate."""

import math
import weakref
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
import transformers as hf
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from benchmarks.random_7b import CONFIG as R1_7B
from sft_core.model import attention
from sft_core.text.token_rows import Tokens

CONFIGS = {
    "7b": R1_7B,
    "gemma2": hf.Gemma2Config(),  # The defaults are those of the 2B.
    "moe": hf.Qwen3MoeConfig(num_hidden_layers=4),  # Those of the 30B, which has 48 layers.
    "falcon": hf.FalconConfig(
        **{"vocab_size": 50304, "hidden_size": 2048, "num_hidden_layers": 24},
        **{"num_attention_heads": 32, "alibi": True, "bias": True},
        **{"multi_query": False, "parallel_attn": False},
    ),
}


def saved_config(folder, name):
    CONFIGS[name].save_pretrained(folder / name)
    return folder / name


def rows(prefix, tail, count, labels=12):
    """That many rows, which share their first `prefix` tokens."""
    length = prefix + tail
    return [
        Tokens.spanning(np.repeat([0, number + 1], [prefix, tail]), [(length - labels, length)])
        for number in range(count)
    ]


@contextmanager
def allocations(model=None, device="meta"):
    """Of tensors on that device, the model's weights aside."""

    # Torch cannot make this marker of a mask while its operations are being watched.
    def unwatched(queries, keys):
        with _disable_current_modes():
            return causal_lower_right(queries, keys)

    with (
        patch.object(attention, "causal_lower_right", unwatched),
        _Allocations(model, device) as seen,
    ):
        yield seen


def flash_workspace(query, key, segments):
    """The bytes of the tensors that FlashAttention's `mha_varlen_bwd` makes and does not return."""
    (queries, heads, size), (keys, groups, _) = query.shape, key.shape
    rows, padded = queries + 128 * segments, math.ceil(size / 32) * 32
    softmax_d, dq_accum = heads * rows, rows * heads * padded
    dk_and_dv_expanded = 2 * keys * heads * size if groups != heads else 0
    return 4 * (softmax_d + dq_accum) + 2 * dk_and_dv_expanded


class _Allocations(TorchDispatchMode):
    """Follows each storage that an operation makes, until it is freed."""

    def __init__(self, model, device):
        super().__init__()
        self._device, weights = device, model.parameters() if model else ()
        self._known = {each.untyped_storage()._cdata for each in weights}
        self.live = self.peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device.type == self._device:
                self._follow(tensor.untyped_storage())
        if operation.name() == "torch_attn::_varlen_attn_backward":
            self.peak = max(self.peak, self.live + flash_workspace(*args[1:3], len(args[6]) - 1))
        return result

    def _follow(self, storage):
        if storage._cdata not in self._known:
            self._known.add(storage._cdata)
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())

    def _free(self, address, size):
        self._known.discard(address)
        self.live -= size
