import numpy as np
import pytest
import torch

from sft_core.model import attention, output_layer
from sft_core.model.paths import PlainPath, TreePath
from sft_core.model.self_check import choose_path
from sft_core.text.token_rows import Tokens
from tests.support.models import own_losses, tiny_model
from tests.support.rows import random_tree

SHARING = ("llama", "qwen2", "gpt_neox", "gpt2")
IDS = np.random.RandomState(0).randint(1, 64, size=100)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ("cpu", pytest.param("cuda", marks=needs_cuda))


def gradient(model, loss):
    parts = torch.autograd.grad(loss, list(model.parameters()))
    return torch.cat([part.flatten().float() for part in parts])


def row_by_row(model, sequences):
    losses = [own_losses(model, sequence) for sequence in sequences]
    total = torch.cat(losses).sum()
    return torch.cat(losses).detach().cpu().numpy(), total.item(), gradient(model, total)


def distance(got, expected):
    return float((got - expected).norm() / expected.norm())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [TreePath, PlainPath])
@pytest.mark.parametrize("architecture", SHARING)
def test_loss_and_gradient_are_those_of_each_row_alone(architecture, kind, device, monkeypatch):
    monkeypatch.setattr(output_layer, "chunk_logits", lambda device: 64 * 7)
    reference = tiny_model(architecture).to(device)
    path = kind(tiny_model(architecture).to(device))
    for sequences in map(random_tree, range(8)):
        losses, total, expected = row_by_row(reference, sequences)
        loss = path.summed_loss(sequences)

        assert loss.item() == pytest.approx(total, rel=1e-5)
        assert distance(gradient(path.model, loss), expected) < 1e-5
        assert np.concatenate(path.losses(sequences)) == pytest.approx(losses, rel=1e-5, abs=1e-5)


def test_an_output_layer_with_a_bias_gets_its_gradient():
    reference, model = tiny_model("llama"), tiny_model("llama")
    for each in (reference, model):
        each.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, 64))
    _, _, expected = row_by_row(reference, random_tree(3))

    assert distance(gradient(model, TreePath(model).summed_loss(random_tree(3))), expected) < 1e-5


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.bfloat16, marks=needs_cuda),
        pytest.param("cuda", torch.float16, marks=needs_cuda),
    ],
)
@pytest.mark.parametrize("architecture", SHARING)
def test_in_half_precision_the_tree_is_as_near_to_float32_as_the_plain_path(
    architecture, device, dtype, monkeypatch
):
    if device == "cpu":
        monkeypatch.delattr(attention, "_sdpa")  # For bfloat16 it has a faster way.
    monkeypatch.setattr(attention, "_BLOCK", 64)
    sizes = {"hidden_size": 256, "initializer_range": 0.06}
    reference = tiny_model(architecture, **sizes).to(dtype).to(device, torch.float32)
    paths = [
        kind(tiny_model(architecture, **sizes).to(device, dtype)) for kind in (TreePath, PlainPath)
    ]
    for seed in range(3):
        sequences = random_tree(seed, longest=200)
        _, _, expected = row_by_row(reference, sequences)
        tree, plain = (
            distance(gradient(path.model, path.summed_loss(sequences)), expected) for path in paths
        )
        print(f"{architecture} {dtype}: tree {tree:.4f}, plain {plain:.4f}")

        assert tree < 1.5 * plain < 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("architecture", SHARING)
def test_the_self_check_passes_a_model_that_can_share(architecture, dtype):
    path, reason = choose_path(tiny_model(architecture).to(dtype), IDS, 100, wanted=True)

    assert (path.name, reason) == ("tree", None)


@pytest.mark.parametrize(
    ("architecture", "why"),
    [
        ("falcon", "ALiBi"),
        ("mistral", "attends to 16 tokens, and the longest row has 100"),
        ("gemma2", "softcap"),
        ("granite", "losses differ"),
        ("lfm2", "by other means than attention"),
    ],
)
def test_a_model_that_cannot_share_falls_back_and_is_exact(architecture, why):
    path, reason = choose_path(tiny_model(architecture), IDS, 100, wanted=True)
    sequences = random_tree(5)
    losses, _, _ = row_by_row(tiny_model(architecture), sequences)

    assert path.name == "plain" and why in reason
    assert np.concatenate(path.losses(sequences)) == pytest.approx(losses, abs=1e-4)


def test_a_sliding_window_that_holds_every_row_is_no_obstacle():
    assert choose_path(tiny_model("mistral"), IDS, 16, wanted=True)[1] is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_self_check_catches_a_leak_that_no_setting_announces(dtype):
    model = tiny_model("llama").to(dtype)
    model.model.layers[0].mlp.register_forward_hook(
        lambda _module, _inputs, output: output + 0.3 * output.cumsum(1)
    )

    assert choose_path(model, IDS, 100, wanted=True)[0].name == "plain"


def test_share_prefixes_off_leaves_the_model_as_it_was():
    path, reason = choose_path(tiny_model("llama"), IDS, 100, wanted=False)

    assert (path.name, reason) == ("plain", "train.share_prefixes is off")
    assert path.model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [("llama", TreePath), ("llama", PlainPath), ("gemma2", PlainPath), ("granite", PlainPath)],
)
def test_verdicts_of_a_bfloat16_model_are_as_fine_as_its_output_layer_in_float32(
    architecture, kind, monkeypatch
):
    monkeypatch.setattr(output_layer, "CPU_CHUNK_LOGITS", 500)
    model = tiny_model(architecture, tie_word_embeddings=False)
    model.lm_head.weight.data[1:3] = 20 * model.lm_head.weight[3] + model.lm_head.weight[1:3] / 9
    model, prompts = model.bfloat16(), np.random.RandomState(0).randint(64, size=(40, 9))
    prompts[:, 0] = range(40)
    choices = [Tokens.spanning([*ids, last], [(9, 10)]) for ids in prompts for last in (1, 2)]
    path, hidden = kind(model), []
    model.model.norm.register_forward_hook(lambda *call: hidden.append(call[-1]))
    coarse, fine = (np.diff(np.reshape(path.losses(choices, w), (-1, 2))) for w in (False, True))

    # The model's own code after the output layer, on the very same hidden states in float32.
    last = hidden[1].reshape(40, 9, -1)[:, -1].float()
    model.model.norm.register_forward_hook(lambda *_: last[None])
    path.close()
    logits = model.float()(input_ids=torch.zeros(1, 40, dtype=torch.long)).logits[0].detach()
    expected = (logits[:, 1] - logits[:, 2]).numpy()
    assert fine.flatten() == pytest.approx(expected, abs=1e-4)
    assert len(np.unique(coarse.round(5))) < 30 and len(np.unique(fine.round(5))) == 40
