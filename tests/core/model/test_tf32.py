"""`train.extra.tf32` in a float32 training. On a CPU, its rounding is stood in for."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from sft_core.host.hardware import AMPERE
from sft_core.model import kernels
from sft_core.model.paths import choose_path
from tests.core.model.test_paths import IDS
from tests.support.cuda import RoundingAsTf32
from tests.support.models import tiny_model
from tests.support.rows import random_tree


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_with_tf32_a_float32_model_takes_the_fast_path_and_trains_in_tf32(device, monkeypatch):
    model = tiny_model("llama", hidden_size=256, num_hidden_layers=4).to(device)
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")  # As `train.extra.tf32` does.
    with RoundingAsTf32() if device == "cpu" else nullcontext():
        path, reason = choose_path(model, IDS, 100, wanted=True)
        rounded = path.losses(random_tree(3))
        torch.backends.fp32_precision = "ieee"
        exact = path.losses(random_tree(3))

    assert reason is None
    if device == "cpu" or kernels.capability(path.device) >= AMPERE:
        assert np.abs(np.concatenate(rounded) - np.concatenate(exact)).mean() > 1e-4
