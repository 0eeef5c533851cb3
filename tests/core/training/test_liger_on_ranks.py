"""Liger's kernels under ZeRO-3, on two real ranks and Triton's interpreter."""

import pytest
import torch

from sft_core.host.hardware import gpus
from sft_core.training import launcher
from tests.core.training.test_worker import SGD, Bench

pytest.importorskip("liger_kernel")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(gpus()), reason="interprets on a CPU")]


def test_sharded_and_checkpointed_liger_trains_the_plain_paths_weights(
    home, model_folder, tmp_path, monkeypatch
):
    start = launcher.launchers
    monkeypatch.setattr(
        launcher, "launchers", lambda *a: start(*a[:3], "tests.support.interpreter")
    )
    short = {"data": {"prompt_template": "{{ solution }}", "responses": ["No", "Yes"]}}
    layout = {"processes": 2, "zero_stage": 3, "max_steps": 2, "batch_size": 2}
    bench = Bench(home, model_folder, tmp_path)
    bench.add("liger", SGD, short, extra={"activation_checkpointing": True}, **layout)
    bench.add("plain", SGD, short, share_prefixes=False, **layout)
    liger, plain = bench.run(2).values()

    assert (liger.figures["fused_by"], plain.figures["fused_by"]) == ("liger", None)
    assert liger.history("grad_norm") == pytest.approx(plain.history("grad_norm"), rel=1e-5)
    torch.testing.assert_close(liger.weights, plain.weights, atol=1e-6, rtol=1e-5)
