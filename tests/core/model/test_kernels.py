"""The code that only a GPU would reach, run on a CPU."""

import socket
from unittest.mock import patch

import numpy as np
import pytest
import torch
from peft import get_peft_model
from transformers.integrations import hub_kernels

from sft_core.model import kernels, loading
from sft_core.model.loading import load_config, load_model
from sft_core.model.lora import Targets
from sft_core.model.paths import PlainPath, TreePath, choose_path
from sft_core.model.spec import numerics_for, runtime_for
from tests.core.model.test_paths import BY_BLOCKS, IDS, SHARING, distance, gradient, row_by_row
from tests.support.cuda import reference_flash_kernels
from tests.support.models import tiny_model
from tests.support.pipeline import recipe_of
from tests.support.rows import random_tree

CPU = torch.device("cpu")


@pytest.fixture
def flash_in_float32(monkeypatch):
    monkeypatch.setattr(kernels, "_HALF_PRECISION", (torch.float32,))
    with kernels.assuming(9.0), reference_flash_kernels() as calls:
        yield calls


def assert_is_exact(path, architecture):
    reference = tiny_model(architecture)
    for sequences in map(random_tree, range(4)):
        losses, _, expected = row_by_row(reference, sequences)

        assert distance(gradient(path.model, path.summed_loss(sequences)), expected) < 1e-5
        assert np.concatenate(path.losses(sequences)) == pytest.approx(losses, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", SHARING)
def test_through_the_variable_length_call_gradients_are_the_plain_paths(
    flash_in_float32, architecture, checkpointing
):
    model = tiny_model(architecture).train()
    if checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    assert_is_exact(TreePath(model), architecture)

    assert flash_in_float32.count("backward") == 4 * 2  # Each tree, in each layer.


@pytest.mark.parametrize("architecture", BY_BLOCKS)
def test_a_cap_or_a_sink_never_reaches_the_call_that_would_ignore_it(
    flash_in_float32, architecture
):
    assert_is_exact(TreePath(tiny_model(architecture)), architecture)

    assert not flash_in_float32


@pytest.mark.filterwarnings("ignore::UserWarning")  # Torch tells why a CPU lacks each kernel.
@pytest.mark.parametrize("kind", [TreePath, PlainPath])
@pytest.mark.parametrize("architecture", ["qwen2", "gpt_neox", "mistral", "falcon"])
def test_and_so_they_are_on_a_gpu_without_flash_attention(architecture, kind):
    model = tiny_model(architecture)
    with kernels.assuming(7.5):
        kernels.keep_attention_linear(model, CPU)
        assert model.config._attn_implementation == kernels.REPEATED_SDPA
        assert_is_exact(kind(model), architecture)


def test_with_repeated_keys_a_padded_batch_generates_the_same_tokens():
    model, reference = tiny_model("mistral"), tiny_model("mistral")
    with kernels.assuming(7.5):
        kernels.keep_attention_linear(model, CPU)
    ids = torch.tensor([[0, 0, 5, 6, 7], [1, 2, 3, 4, 9]])
    options = {"input_ids": ids, "attention_mask": ids > 0, "min_length": 24, "max_length": 24}

    assert torch.equal(model.generate(**options), reference.generate(**options))


@pytest.fixture
def offline_cuda(monkeypatch, tmp_path):
    """To transformers the model is on an H100. Yields the connections that were asked for."""
    asked = []

    def refuse(*address, **_):
        asked.append(address)
        raise OSError("There is no network")

    monkeypatch.setattr(hub_kernels, "get_device_type", lambda device: "cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    return asked


def loaded(home, name, folder, **model):
    recipe = recipe_of(name, folder, "rows.jsonl", model={"dtype": "float32", **model})
    return recipe, load_model(folder, numerics_for(recipe), runtime_for(home, recipe))


@pytest.mark.parametrize(
    ("name", "architecture"), [("cot-verify", "qwen2"), ("chat", "falcon"), ("quirky", "gpt_neox")]
)
def test_a_training_step_on_cuda_fetches_nothing(
    home, tmp_path, offline_cuda, flash_in_float32, name, architecture
):
    tiny_model(architecture).save_pretrained(tmp_path)
    recipe, model = loaded(home, name, tmp_path)
    if recipe.lora.rank:
        get_peft_model(model, Targets(recipe.lora, model).config())
    path, _ = choose_path(model, IDS, 100, wanted=True)
    optimizer, sequences = torch.optim.AdamW(model.train().parameters(), 1e-3), random_tree(3)
    (before := path.summed_loss(sequences)).backward()
    optimizer.step()
    model.eval()

    assert path.summed_loss(sequences) < before
    assert not offline_cuda and not model.use_kernels


def test_model_hub_kernels_opts_in(home, tmp_path, offline_cuda):
    tiny_model("qwen2").save_pretrained(tmp_path)
    with patch.object(hub_kernels, "_kernels_kernelize") as kernelize:
        loaded(home, "cot-verify", tmp_path, hub_kernels=True)[1].train()

    assert kernelize.call_args.kwargs["device"] == "cuda"


def test_cudnn_is_not_asked_to_plan_attention_for_each_shape(home, model_folder):
    torch.backends.cuda.enable_cudnn_sdp(True)
    loaded(home, "cot-verify", model_folder())

    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("architecture", "capability", "dtype", "chosen"),
    [
        ("qwen2", 8.0, torch.bfloat16, "flash_attention_2"),
        ("qwen2", 7.5, torch.float16, None),
        ("qwen2", 9.0, torch.float32, None),
        ("falcon", 9.0, torch.bfloat16, None),
    ],
)
def test_flash_attn_is_chosen_only_where_it_runs(
    home, tmp_path, monkeypatch, architecture, capability, dtype, chosen
):
    monkeypatch.setattr(loading, "is_flash_attn_2_available", lambda: True)
    tiny_model(architecture).config.save_pretrained(tmp_path)
    runtime = runtime_for(home, recipe_of("cot-verify", tmp_path, "rows.jsonl"))
    with kernels.assuming(capability):
        has_flash = kernels.has_flash(CPU, dtype)

    assert loading._attention(load_config(tmp_path, False), runtime, has_flash) == chosen
