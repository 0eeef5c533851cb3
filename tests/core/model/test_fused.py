"""Liger's kernels: on a GPU if there is one, and otherwise under Triton's interpreter."""

import logging
from contextlib import closing, nullcontext

import numpy as np
import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

from sft_core.host.hardware import AMPERE, gpus
from sft_core.memory import measuring
from sft_core.model import fused
from sft_core.model.fused import Fusion
from sft_core.model.paths import PlainPath, TreePath, choose_path
from sft_core.text.token_rows import Tokens
from tests.core.model.test_paths import IDS, distance, gradient, row_by_row
from tests.support import models
from tests.support.interpreter import interpreted_liger
from tests.support.models import tiny_model
from tests.support.rows import random_tree

pytest.importorskip("liger_kernel")

DEVICE = "cuda" if gpus() else "cpu"
pytestmark = [pytest.mark.cuda] if gpus() else []
SLOW = pytest.mark.slow

# Short, since the interpreter takes milliseconds for each token. Two fork from the first, so the
# positions in the tree are 0 1 2 3 4 5 3 4 1 2, in some order.
TREE = [
    Tokens.spanning(np.array(ids), [(2, len(ids))])
    for ids in ([5, 9, 2, 7, 8, 3, 1], [5, 9, 2, 4, 6, 11], [5, 1, 12, 13])
]
FUNCTIONS = {"LigerRMSNormFunction", "LigerSiLUMulFunction", "LigerStridedRopeFunction"}
WITH_LIGER = Fusion("liger", None)
OTHERS = {
    "qwen3": hf.Qwen3Config,  # It has norms of its heads.
    "exaone4": hf.Exaone4Config,  # Its norms come last, and share their gradient with a residual.
    "stablelm": hf.StableLmConfig,  # Its RoPE turns a part of each head.
}


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    sizes = models.CONFIGS["llama"][1] | {"head_dim": 8, "partial_rotary_factor": 1.0}
    for name, kind in OTHERS.items():
        part = {"partial_rotary_factor": 0.5} if name == "stablelm" else {}
        monkeypatch.setitem(models.CONFIGS, name, (kind, sizes | part))
    with nullcontext() if gpus() else interpreted_liger() as counts:
        yield counts


def built(architecture, lora=False, **changes):
    model = tiny_model(architecture, **changes)
    for name, parameter in model.named_parameters():
        if "norm" in name:  # At 1, a weight that was left out would not show.
            parameter.data.uniform_(0.5, 1.5)
    if lora:
        get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    return model.to(DEVICE)


def checked(model):
    path, reason = choose_path(model, IDS, 12, wanted=True)
    assert reason is None
    return path


def functions_in(loss):
    """Which of Liger's autograd functions the backward pass will run."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return {node.name().removesuffix("Backward") for node in seen if "Liger" in node.name()}


@pytest.mark.parametrize(
    ("architecture", "lora", "checkpointing"),
    [
        ("qwen2", False, False),
        ("qwen2", True, True),
        pytest.param("qwen2", True, False, marks=SLOW),
        pytest.param("qwen3", False, True, marks=SLOW),
        pytest.param("exaone4", False, False, marks=SLOW),
        pytest.param("stablelm", False, False, marks=SLOW),
    ],
)
def test_with_liger_gradients_are_the_plain_paths(architecture, lora, checkpointing, launches):
    reference, path = built(architecture, lora), checked(built(architecture, lora))
    if checkpointing:
        path.model.train().activation_checkpointing_enable({"use_reentrant": False})
    _, total, by_row = row_by_row(reference, TREE)
    plain = gradient(reference, PlainPath(reference).summed_loss(TREE))
    if not gpus():
        launches.clear()  # Of the self-check's.
    loss = path.summed_loss(TREE)
    ran, got = functions_in(loss), gradient(path.model, loss)
    print(f"{architecture}: {distance(got, plain):.1e} from the plain path")

    assert path.fusion == WITH_LIGER
    assert ran == FUNCTIONS - ({"LigerRMSNormFunction"} if architecture == "stablelm" else set())
    assert loss.item() == pytest.approx(total, rel=1e-5)
    assert distance(got, plain) < 1e-5 and distance(got, by_row) < 1e-5
    if not gpus() and (architecture, lora) == ("qwen2", False):
        assert launches == {  # In two layers, with a last norm.
            "_rms_norm_forward_kernel": 5,
            "_rms_norm_backward_kernel": 5,
            "_swiglu_forward_kernel": 2,
            "_swiglu_backward_kernel": 2,
            "_triton_rope_strided": 2 + 2,
        }


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_half_precision_liger_is_as_near_to_float32_as_the_plain_path(dtype):
    if dtype == torch.bfloat16 and gpus()[0].capability < AMPERE:
        pytest.skip("this GPU has no bfloat16")
    sizes = {"hidden_size": 256, "initializer_range": 0.06}
    sequences = random_tree(0, longest=200)
    _, _, expected = row_by_row(built("qwen2", **sizes).to(dtype).float(), sequences)
    paths = [kind(built("qwen2", **sizes).to(dtype)) for kind in (checked, PlainPath)]
    fast, plain = (distance(gradient(e.model, e.summed_loss(sequences)), expected) for e in paths)

    assert paths[0].fusion == WITH_LIGER
    assert fast < 1.5 * plain < 0.1


def test_liger_saves_the_bytes_that_the_estimate_counts_with_our_operations():
    ours, path = (kind(built("qwen3", True, num_hidden_layers=1)) for kind in (TreePath, checked))

    assert path.fusion == WITH_LIGER and not functions_in(ours.summed_loss(TREE))
    assert measuring._saved_bytes(path, TREE) == measuring._saved_bytes(ours, TREE)


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("backward", "why"),
    [
        (no_compiler, "Liger's rms_norm fails (RuntimeError: Failed to find C compiler)"),
        (lambda d_output, _, weight, *rest: (d_output, weight), "rms_norm gives other results"),
    ],
)
def test_a_backward_pass_that_fails_or_is_wrong_leaves_our_fused_operations(
    backward, why, monkeypatch, caplog
):
    def replaced(*arguments, **_):
        return backward(*arguments)

    monkeypatch.setattr("liger_kernel.ops.rms_norm.rms_norm_backward", replaced)
    monkeypatch.setattr(logging.getLogger("sft_core"), "propagate", True)  # A command unsets it.
    path = checked(built("qwen2"))
    fusion, loss = path.fusion, path.summed_loss(TREE)
    [warning] = {each.message for each in caplog.records if each.name == fused.__name__}

    assert fusion.by == "sft" and why in fusion.no_liger_because and why in warning
    assert "forward" in vars(path.model.model.norm) and not functions_in(loss)
    assert distance(gradient(path.model, loss), row_by_row(built("qwen2"), TREE)[2]) < 1e-5


def test_angles_whose_halves_differ_are_not_left_to_liger_which_reads_one_half():
    model = built("qwen2")
    model.model.rotary_emb.register_forward_hook(
        lambda _module, _inputs, angles: [each[..., :4].repeat_interleave(2, -1) for each in angles]
    )

    assert "rotary gives other results" in checked(model).fusion.no_liger_because


def test_the_check_adds_no_pass_and_moves_no_gradient_or_random_state(monkeypatch):
    """Under ZeRO-3, a rank that has Liger must keep step with one that lacks it."""

    def traces():
        model, passes = built("qwen2"), []
        model.register_forward_pre_hook(lambda *_: passes.append(1))
        with closing(checked(model)) as path:
            gradients = [each.grad for each in model.parameters()]
            return path.fusion, (
                passes,
                gradients,
                torch.rand(1),
                torch.rand(1, device=DEVICE),
            )

    fusion, with_liger = traces()
    monkeypatch.setattr(fused, "find_spec", lambda name: None)
    lacking, without = traces()

    assert fusion == WITH_LIGER and with_liger == without
    assert lacking == Fusion("sft", "liger-kernel is not installed")
