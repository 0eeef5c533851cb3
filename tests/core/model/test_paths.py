import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from sft_core.model import attention, output_layer
from sft_core.model.paths import PlainPath, TreePath, choose_path
from sft_core.text.token_rows import Tokens
from tests.support.architectures import tiny
from tests.support.models import own_losses, tiny_gemma3, tiny_model
from tests.support.rows import random_tree

SHARING = ("llama", "qwen2", "gpt_neox", "gpt2", "mistral", "gemma3_text", "falcon", "granite")
BY_BLOCKS = ("gemma2", "gpt_oss")
"""No fused kernel takes their cap on scores, or their sinks."""
IDS = np.random.RandomState(0).randint(1, 64, size=100)

needs_cuda = pytest.mark.cuda
DEVICES = ("cpu", pytest.param("cuda", marks=needs_cuda))


def gradient(model, loss):
    parts = torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])
    return torch.cat([part.flatten().float() for part in parts])


def row_by_row(model, sequences):
    losses = [own_losses(model, sequence) for sequence in sequences]
    total = torch.cat(losses).sum()
    return torch.cat(losses).detach().cpu().numpy(), total.item(), gradient(model, total)


def distance(got, expected):
    return float((got - expected).norm() / expected.norm())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [TreePath, PlainPath])
@pytest.mark.parametrize("architecture", SHARING + BY_BLOCKS)
def test_loss_and_gradient_are_those_of_each_row_alone(architecture, kind, device, monkeypatch):
    monkeypatch.setattr(attention, "_QUERIES_ON_A_CPU", 6)
    monkeypatch.setattr(output_layer, "chunk_logits", lambda device: 64 * 7)
    reference = tiny_model(architecture).to(device)
    path = kind(tiny_model(architecture).to(device))
    for sequences in map(random_tree, range(8)):
        losses, total, expected = row_by_row(reference, sequences)
        loss = path.summed_loss(sequences)

        assert loss.item() == pytest.approx(total, rel=1e-5)
        assert distance(gradient(path.model, loss), expected) < 1e-5
        assert np.concatenate(path.losses(sequences)) == pytest.approx(losses, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("falcon", {"multi_query": True, "parallel_attn": True}),
        ("falcon", {"hidden_size": 36, "num_attention_heads": 6}),
        (
            "falcon",
            {
                "alibi": False,
                "new_decoder_architecture": True,
                "parallel_attn": True,
                "num_kv_heads": 2,
            },
        ),
        ("mistral", {"sliding_window": 1}),
        ("mistral", {"attention_dropout": 1e-12}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    ],
)
def test_and_so_they_are_in_each_variant_of_attention(architecture, changes):
    reference, model = (tiny_model(architecture, **changes).train() for _ in range(2))
    path = TreePath(model)
    for sequences in map(random_tree, range(4)):
        _, _, expected = row_by_row(reference, sequences)

        assert distance(gradient(model, path.summed_loss(sequences)), expected) < 1e-5


def test_gemma_3_with_its_vision_tower_takes_the_tree_past_its_window():
    sequences = random_tree(3)
    expected = [own_losses(tiny_gemma3(), each).detach() for each in sequences]
    path, reason = choose_path(tiny_gemma3(), IDS, 100, wanted=True)

    assert reason is None
    assert np.concatenate(path.losses(sequences)) == pytest.approx(torch.cat(expected), abs=1e-5)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_a_fused_lora_has_the_gradient_of_pefts(dropout):
    def adapted():
        lora = LoraConfig(
            target_modules="all-linear", lora_alpha=3, lora_dropout=dropout, init_lora_weights=False
        )
        get_peft_model(model := tiny_model("qwen2"), lora)
        return model.train()

    def gradient_on(path):
        torch.manual_seed(1)  # With a label at every place, both draw the same masks.
        return gradient(path.model, path.summed_loss([Tokens.spanning(IDS, [(1, 100)])]))

    fused = TreePath(adapted())
    layer = fused.model.model.layers[0]

    assert distance(gradient_on(fused), gradient_on(PlainPath(adapted()))) < 1e-5
    for part in (layer.self_attn, layer.self_attn.q_proj, layer.mlp, layer.input_layernorm):
        assert "forward" in vars(part)
    fused.close()
    assert not any("forward" in vars(part) for part in fused.model.modules())


@pytest.mark.parametrize("kind", [TreePath, PlainPath])
def test_the_output_layer_and_on_a_tree_the_last_mlp_see_only_the_labels(kind):
    model, seen = tiny_model("lfm2" if kind is PlainPath else "llama"), []
    path = kind(model)
    part = model.lm_head if kind is PlainPath else model.model.layers[-1].mlp.up_proj
    part.register_forward_hook(lambda _part, _inputs, output: seen.append(output.shape[:-1]))
    path.summed_loss([Tokens.spanning(IDS, [(97, 100)]), Tokens.spanning(IDS[50:], [(48, 50)])])

    assert seen == [(1, 5)]


def test_a_last_layer_that_also_runs_earlier_skips_nothing():
    reference, model = (tiny_model("llama") for _ in range(2))
    for each in (reference, model):
        each.model.layers[0] = each.model.layers[1]
    path, (losses, _, _) = TreePath(model), row_by_row(reference, random_tree(3))

    assert np.concatenate(path.losses(random_tree(3))) == pytest.approx(losses, abs=1e-5)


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
@pytest.mark.parametrize(
    "architecture", ["llama", "gpt_neox", "gemma2", pytest.param("falcon", marks=pytest.mark.slow)]
)
def test_in_half_precision_the_tree_is_as_near_to_float32_as_the_plain_path(
    architecture, device, dtype, monkeypatch
):
    if device == "cpu":
        monkeypatch.delattr(attention, "_sdpa")  # For bfloat16 it has a faster way.
    monkeypatch.setattr(attention, "_QUERIES_ON_A_CPU", 64)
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
@pytest.mark.parametrize("architecture", SHARING + BY_BLOCKS)
def test_the_self_check_passes_a_model_that_can_share(architecture, dtype):
    path, reason = choose_path(tiny_model(architecture).to(dtype), IDS, 100, wanted=True)

    assert (path.name, reason) == ("tree", None)


@pytest.mark.parametrize(
    ("architecture", "changes", "why"),
    [
        ("llama4_text", {}, "attends to 16 tokens, and the longest row has 100"),
        ("gemma2", {"attention_dropout": 0.1}, "dropout together with a cap"),
        ("lfm2", {}, "by other means than attention"),
    ],
)
def test_a_model_that_cannot_share_falls_back_and_is_exact(architecture, changes, why):
    path, reason = choose_path(tiny_model(architecture, **changes), IDS, 100, wanted=True)
    sequences = random_tree(5)
    losses, _, _ = row_by_row(tiny_model(architecture, **changes), sequences)

    assert path.name == "plain" and why in reason
    assert np.concatenate(path.losses(sequences)) == pytest.approx(losses, abs=1e-4)


def test_a_chunk_that_holds_every_row_is_no_obstacle():
    assert choose_path(tiny_model("llama4_text"), IDS, 16, wanted=True)[1] is None


def test_a_change_to_the_logits_that_is_no_scale_or_cap_falls_back_however_slight():
    def clamp(_model, _inputs, output):
        output.logits.clamp_(min=-60)

    (model := tiny_model("llama")).register_forward_hook(clamp)

    assert "changes its logits" in choose_path(model, IDS, 100, wanted=True)[1]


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
    [("llama", TreePath), ("llama", PlainPath), ("gemma2", PlainPath), ("granite", TreePath)],
)
def test_verdicts_of_a_bfloat16_model_are_as_fine_as_its_output_layer_in_float32(
    architecture, kind, monkeypatch
):
    monkeypatch.setattr(output_layer, "CPU_CHUNK_LOGITS", 500)
    model = tiny_model(architecture, tie_word_embeddings=False, final_logit_softcapping=30.0)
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


def test_sparse_attention_takes_the_plain_path_though_a_short_row_hides_the_difference():
    path, why = choose_path(tiny("minimax_m3_vl"), np.arange(1, 99), 5000, wanted=True)

    assert (path.name, why) == ("plain", "the model's attention uses block_indices")
