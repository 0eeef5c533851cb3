"""The estimate comes from passes of 64 tokens or so. Here it meets passes of thousands."""

from contextlib import nullcontext

import pytest
import torch
from peft import get_peft_model

from sft_core.config.settings import LoraSettings
from sft_core.memory.budget import Budget, Shape
from sft_core.memory.measuring import count_weights, measure_activations
from sft_core.memory.meta_model import add_lora, as_on_device
from sft_core.model import kernels
from sft_core.model.files import pin_model
from sft_core.model.loading import META, build_meta_model
from sft_core.model.lora import Targets
from sft_core.model.paths import PlainPath, TreePath
from sft_core.training.job import execution_for, memory_setup, settings_for
from tests.support import cuda
from tests.support.full_size import allocations, rows
from tests.support.models import tiny_model
from tests.support.pipeline import recipe_of

PATHS = {"tree": TreePath, "plain": PlainPath}
SLOW = pytest.mark.slow
FLAT, BRANCHING = rows(0, 5000, 1), rows(4000, 40, 64)


def budget_of(home, recipe, footprint):
    execution = execution_for(home, recipe, pin_model(recipe.model))
    return Budget(
        footprint, memory_setup(settings_for(recipe), execution, execution.runtime.device)
    )


def really(recipe, budget, sequences, checkpointing):
    """The bytes that are alive after the forward pass, and the most at any moment."""
    capability, model = (
        budget.setup.device.capability,
        build_meta_model(recipe.model.name, "bfloat16"),
    )
    if recipe.lora.rank:
        add_lora(model, Targets(recipe.lora, model))
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        # As DeepSpeed does, which has a place of its own for them.
        parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
    if checkpointing:
        again = {"context_fn": lambda: (nullcontext(), as_on_device(capability))}
        model.activation_checkpointing_enable({"use_reentrant": False, **again})
        model.disable_input_require_grads()
    with kernels.assuming(capability), allocations(model.train()) as seen:
        kernels.keep_attention_linear(model, META)
        with as_on_device(capability):
            path = PATHS[budget.path](model)
            loss = path.summed_loss(sequences)
        saved = seen.live
        loss.backward()
    return saved, seen.peak


@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "checkpointed"])
@pytest.mark.parametrize(
    ("name", "model", "sequences", "path"),
    [
        pytest.param("cot-verify", "7b", FLAT, "tree", id="7b-flat", marks=SLOW),
        pytest.param("cot-verify", "7b", BRANCHING, "tree", id="7b-branching"),
        pytest.param("quirky", "falcon", rows(0, 2048, 2), "tree", id="alibi", marks=SLOW),
        pytest.param("chat", "falcon", rows(0, 2048, 2, labels=2047), "plain", id="alibi-plain"),
        pytest.param("cot-verify", "gemma2", rows(0, 4000, 1), "tree", id="capped", marks=SLOW),
        pytest.param(
            "cot-verify", "gemma2", rows(0, 4000, 1, labels=2000), "plain", id="eager", marks=SLOW
        ),
    ],
)
def test_the_estimate_is_within_a_tenth_of_what_autograd_saves(
    home, tmp_path, config_folder, profiled, name, model, sequences, path, checkpointing
):
    with cuda.host_with(cuda.RTX_4090):
        train = {"share_prefixes": path == "tree"}
        recipe = recipe_of(name, config_folder(model), "rows.jsonl", train=train)
        budget = budget_of(home, recipe, profiled(recipe).footprint)
    saved, peak = really(recipe, budget, sequences, checkpointing)
    shape = Shape.of(budget.path, sequences)
    estimate = budget.footprint.activations.saved(shape, checkpointing)
    at_peak = budget.activations(shape, checkpointing)
    print(f"saved {saved:,}, estimated {estimate:,}; peak {peak:,}, estimated {at_peak:,}")

    assert budget.path == path
    assert estimate == pytest.approx(saved, rel=0.1)
    assert 0.95 * peak < at_peak < 1.25 * peak


@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "checkpointed"])
def test_the_estimate_counts_adapted_experts_and_embeddings(
    home, config_folder, profiled, checkpointing
):
    with cuda.host_with(cuda.H100):
        lora = {"rank": 8, "modules": ["experts", "embed_tokens", "lm_head"]}
        settings = {"lora": lora, "train": {"router_loss": 0}}
        recipe = recipe_of("cot-verify", config_folder("moe"), "rows.jsonl", **settings)
        budget = budget_of(home, recipe, profiled(recipe).footprint)
    _, peak = really(recipe, budget, FLAT, checkpointing)
    at_peak = budget.activations(Shape.of(budget.path, FLAT), checkpointing)
    print(f"peak {peak:,}, estimated {at_peak:,}")

    # Of 128 experts in each of 4 layers, the gate and up projections as one, and the down one.
    experts = 4 * 128 * ((2048 + 2 * 768) + (768 + 2048))
    assert budget.trained == 8 * (experts + 2 * (151936 + 2048))
    assert 0.95 * peak < at_peak < (1.6 if checkpointing else 1.25) * peak


@pytest.mark.parametrize(("capability", "dtype"), [(7.5, "float16"), (9.0, "float32")])
@pytest.mark.parametrize("kind", [TreePath, PlainPath])
def test_without_flash_attention_memory_is_still_linear_in_length(
    config_folder, kind, capability, dtype
):
    model = build_meta_model(config_folder("7b"), dtype).train()
    del model.model.layers[1:]
    model.config.num_hidden_layers = 1

    def saved(length):
        with as_on_device(capability), allocations(model) as seen:
            kernels.keep_attention_linear(model, META)
            loss = kind(model).summed_loss(rows(length // 2, length // 2, 2, labels=1))
            return loss.grad_fn and seen.live

    saved(64)
    (short, middle, long) = map(saved, (4000, 8000, 12000))

    assert long - middle == pytest.approx(middle - short, rel=0.01)


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [("qwen2", TreePath), ("gpt_neox", TreePath), ("falcon", PlainPath), ("gemma2", PlainPath)],
)
def test_a_meta_model_measures_as_the_real_model_does(tmp_path, architecture, kind):
    tiny_model(architecture, hidden_size=64).save_pretrained(tmp_path)
    lora = LoraSettings(rank=4, dropout=0.1)

    def measured(model):
        targets = Targets(lora, model)
        total, adapted = model.num_parameters(), get_peft_model(model, targets.config())
        weights = count_weights(model, lora.rank)
        assert weights.total == total
        assert weights.for_each_rank * 4 == adapted.get_nb_trainable_parameters()[0]
        return weights, measure_activations(kind(model))

    real_weights, real = measured(tiny_model(architecture, hidden_size=64))
    with as_on_device(None):
        weights, ours = measured(build_meta_model(tmp_path, "float32"))
    shape = Shape.of(kind.name, rows(100, 100, 3))

    assert weights == real_weights
    for checkpointing in (False, True):
        assert ours.saved(shape, checkpointing) == pytest.approx(
            real.saved(shape, checkpointing), rel=0.05
        )


def test_measuring_leaves_the_random_state_as_it_was():
    path = TreePath(tiny_model("gpt2", resid_pdrop=0.1))
    before = torch.get_rng_state()
    measure_activations(path)

    assert torch.equal(torch.get_rng_state(), before)
