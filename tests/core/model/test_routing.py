"""The router's loss, beside transformers' own on the whole padded batch."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from sft_core.base.errors import BadInput
from sft_core.config.recipe import Request, resolve
from sft_core.memory.measuring import measure_activations
from sft_core.memory.meta_model import as_on_device
from sft_core.model.paths import PlainPath, TreePath, choose_path
from sft_core.model.routing import Router, check_router_loss, router_of
from sft_core.model.tree import WholeRow
from sft_core.text.token_rows import Tokens
from sft_core.training.job import settings_for
from sft_core.training.trainer import StepRouting
from tests.support.architectures import CLASSES, tiny
from tests.support.mixtures import own_output, with_adapted_experts
from tests.support.models import tiny_model

IDS = np.random.RandomState(0).randint(1, 64, size=100)
# They share prefixes, repeat, differ in the last token alone, and go on after their last label.
ROWS = [
    WholeRow.spanning(IDS[:20], [(18, 20)]),
    WholeRow.spanning([*IDS[:19], 7], [(19, 20)]),
    WholeRow.spanning([*IDS[:9], *IDS[40:47]], [(3, 5), (10, 12)]),
    WholeRow.spanning(IDS[:20], [(18, 20)]),
    WholeRow.spanning(IDS[60:65], [(1, 5)]),
]
FILLER = [Tokens.spanning(IDS[:2], [(1, 2)])]
SPLITS = [ROWS], [ROWS[:3], [], ROWS[3:]], [[], *([row] for row in ROWS)]


def gradient(model, loss):
    weights = [each for each in model.parameters() if each.requires_grad]
    parts = torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def assert_same(model, loss, expected, expected_gradient):
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert (gradient(model, loss) - expected_gradient).norm() < 1e-5 * expected_gradient.norm()


def step(path, batches):
    """The labels' mean loss, the router's term, and the router's loss as it is logged."""
    routing, waves = StepRouting(path, batches, FILLER), range(len(batches))
    for wave in waves[1:]:
        routing.count(wave)
    summed, terms = zip(*map(routing.forward, waves), strict=True)
    labels = sum(len(row.targets) for batch in batches for row in batch)
    real = (loss for loss, batch in zip(summed, batches, strict=True) if batch)
    return sum(real) / labels, sum(terms), routing.loss


def assert_steps_are_transformers_own(model, make_path, splits=SPLITS):
    router, own = router_of(model, None, adapts_experts=True), own_output(model, ROWS)
    # The router's part is small, so it is held to the tolerance by itself too.
    whole, of_router = gradient(model, own.loss), gradient(model, own.aux_loss)
    path = make_path(model)
    path.router = router
    for batches in splits:
        of_labels, term, logged = step(path, batches)

        assert_same(model, of_labels + term, own.loss, whole)
        assert_same(model, term / router.coefficient, own.aux_loss, of_router)
        assert logged == pytest.approx(own.aux_loss.item(), rel=1e-5)
    path.close()


def chosen_path(model):
    return choose_path(model, IDS, 100, wanted=True)[0]


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("qwen3_moe", TreePath),
        ("qwen3_moe", PlainPath),
        ("gpt_oss", TreePath),
        ("jetmoe", TreePath),  # Its attention has experts too.
        ("qwen3_5_moe", PlainPath),  # With a vision tower.
    ],
)
def test_a_step_has_transformers_loss_and_gradient_however_it_is_split(family, kind):
    assert_steps_are_transformers_own(with_adapted_experts(tiny(family)), kind)


@pytest.mark.parametrize("kind", [TreePath, PlainPath])
def test_so_it_has_with_activation_checkpointing(kind):
    def checkpointed(model):
        model.activation_checkpointing_enable({"use_reentrant": False})
        return kind(model.train())

    assert_steps_are_transformers_own(with_adapted_experts(tiny("mixtral")), checkpointed)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_and_with_experts_that_get_no_token(implementation):
    model = with_adapted_experts(tiny_model("qwen3_moe", num_experts=128))
    model.set_experts_implementation(implementation)
    chosen = torch.cat(own_output(model, ROWS).router_logits).topk(2).indices

    assert len(chosen.unique()) < 128
    assert_steps_are_transformers_own(model, TreePath, SPLITS[1:2])


def test_under_dropout_and_jitter_the_loss_is_that_of_the_passes_that_train():
    model, seen = tiny("mixtral"), []
    path = TreePath(model)
    path.router = Router(top_k=2)
    for layer in model.train().model.layers:
        layer.mlp.jitter_noise, layer.self_attn.attention_dropout = 0.5, 0.5
        layer.mlp.gate.register_forward_hook(lambda _gate, _inputs, output: seen.append(output[0]))
    first, second = (step(path, SPLITS[2][1:])[1] for _ in range(2))
    trained = [logits for logits in seen if logits.requires_grad]
    own = load_balancing_loss_func(tuple(trained[len(trained) // 2 :]), 4, 2)

    assert_same(model, second, own, gradient(model, own))
    assert first != second


@pytest.mark.parametrize("kind", [TreePath, PlainPath])
@pytest.mark.parametrize("asks", [False, True])
def test_without_it_adapted_experts_have_the_labels_loss_whatever_the_config_asks(kind, asks):
    model = with_adapted_experts(tiny_model("qwen3_moe", output_router_logits=asks))
    model.router_aux_loss_coef, rows = 0, [Tokens(*row) for row in ROWS]
    own = own_output(model, rows).loss * sum(len(row.targets) for row in rows)
    expected, model.router_aux_loss_coef = gradient(model, own), 1
    path = kind(model)

    assert_same(model, path.summed_loss(rows), own, expected)
    path.router = Router(top_k=2)
    assert np.concatenate(path.losses(rows)).sum() == pytest.approx(own.item(), rel=1e-5)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_memory_is_measured_with_the_last_layer_whole(device):
    model = tiny_model("qwen3_moe", num_hidden_layers=1)
    with as_on_device(None):
        path = TreePath(model.to(device, torch.bfloat16))
        skipping = measure_activations(path).everything[0]
        path.router = Router(top_k=2)

        assert measure_activations(path).everything[0] > 1.5 * skipping


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("setting", "adapts_experts", "expected"),
    [
        (None, True, Router(3, 0.02)),
        (None, False, None),
        (0, True, None),
        (0.5, False, Router(3, 0.5)),
    ],
)
def test_by_default_adapted_experts_get_the_models_own_coefficient(
    setting, adapts_experts, expected, dtype
):
    model = tiny_model("qwen3_moe", router_aux_loss_coef=0.02, num_experts_per_tok=3).to(dtype)

    assert router_of(model, setting, adapts_experts) == expected


def test_the_setting_is_in_the_training_key_only_if_set():
    def key(**train):
        recipe = resolve(Request(recipe="cot-verify", overrides={"train": train})).recipe
        return settings_for(recipe).model_dump(exclude_none=True)

    assert "router_loss" not in key()
    assert key(router_loss=0)["router_loss"] == 0


def without_weights(family, **changes):
    with torch.device("meta"):
        config = hf.AutoConfig.for_model(family, **changes)
        return hf.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {}), ("deepseek_v3", {}), ("jamba", {"num_experts": 1})]
)
def test_a_model_without_the_loss_gets_none_and_is_refused_one_before_it_loads(family, changes):
    model = without_weights(family, num_hidden_layers=4, **changes)

    assert not check_router_loss(model, None, adapts_experts=True)
    with pytest.raises(BadInput, match=f"{family} model has no router's loss"):
        check_router_loss(model, 0.01, adapts_experts=False)


def test_another_formula_is_refused_before_the_model_loads():
    assert check_router_loss(without_weights("mixtral", num_hidden_layers=1), 0.01, False)
    with pytest.raises(BadInput, match=r"of its own kind.*train\.router_loss=0"):
        check_router_loss(without_weights("doge", num_hidden_layers=1, is_moe=True), 0.01, False)


def test_a_loss_that_the_logits_do_not_account_for_is_refused():
    def add_a_term(_model, _inputs, output):
        output.aux_loss += 0.01

    (model := tiny_model("qwen3_moe")).register_forward_hook(add_a_term)

    with pytest.raises(BadInput, match="do not account for"):
        router_of(model, 0.01, adapts_experts=False)


def has_routers(family):
    folder = Path(hf.models.__file__).parent / model_type_to_module_name(family)
    return any("router_logits" in file.read_text() for file in folder.glob("modeling_*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("family", list(filter(has_routers, CLASSES)))
def test_every_mixture_has_transformers_loss_or_none_where_that_has_none(family):
    try:
        own = own_output(model := tiny(family), ROWS)
    except AttributeError as error:
        pytest.skip(f"transformers alone fails: {error}")

    if getattr(own, "aux_loss", None) is None:
        assert router_of(model, None, adapts_experts=True) is None
        return
    for name, weight in with_adapted_experts(model).named_parameters():
        weight.requires_grad = "base_layer" not in name  # The routers are trained too.
    for make_path in (PlainPath, chosen_path):
        assert_steps_are_transformers_own(model, make_path, SPLITS[:2])
