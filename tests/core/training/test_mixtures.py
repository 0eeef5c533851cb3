"""Mixtures of experts under the `deepspeed` launcher, beside SGD on transformers' own loss."""

import pytest

from sft_core.text.token_rows import TokenRows
from tests.core.training.test_worker import (
    R1,
    RESUMABLE,
    SGD,
    Bench,
    assert_same_weights,
    two_ranks,
)
from tests.support.mixtures import (
    EXPERTS,
    SHARDED,
    assert_matches_sgd_on_the_whole_batch,
    own_output,
    trained_model,
)
from tests.support.models import save_model
from tests.support.tokenizers import tokenizer_for

pytestmark = [two_ranks, pytest.mark.slow]

CHECKPOINTED = {"extra": {"activation_checkpointing": True}}
LAYOUTS = {
    "one-wave": {},
    "waves": {"micro_batch_size": 2, "eval_steps": 2},
    "plain": {"micro_batch_size": 1, "share_prefixes": False, **CHECKPOINTED},
    "sharded": {"micro_batch_size": 1, "eval_steps": 2, **SHARDED},
    "sharded-checkpointed": {"micro_batch_size": 2, **SHARDED, **CHECKPOINTED},
    "sharded-idle": {"batch_size": 1, **SHARDED},
}
# DeepSpeed gathers the first one's experts and router together. It does not know the second.
FAMILIES = ("qwen3_moe", "gpt_oss")


@pytest.fixture(scope="module")
def trained(home, model_folder, tmp_path_factory):
    bench = Bench(home, model_folder, tmp_path_factory.mktemp("mixtures"))
    for family in FAMILIES:
        own = {"router_aux_loss_coef": 0.5, "initializer_range": 0.1}
        folder = save_model(bench.folder / family, family, tokenizer_for(R1), **own)
        options = {"model": folder, "processes": 2}
        bench.add(f"{family}-start", EXPERTS, **options)
        start = bench.jobs[f"{family}-start"].output / "model"  # Its B is not zero.
        for layout, train in LAYOUTS.items():
            bench.add(name := f"{family}-{layout}", SGD, EXPERTS, **options, **train)
            bench.jobs[name] = bench.jobs[name].but(start=start)
        full = {"router_loss": 0.25, "micro_batch_size": 2}
        bench.add(f"{family}-full", SGD, **options, **full, **SHARDED)
    bench.add("unasked", SGD, **options)
    options |= {"router_loss": 0.25, "micro_batch_size": 2}
    for run in ("whole", "resumed"):
        bench.add(f"{run}-dropout", RESUMABLE, work="dropout", **options)
        bench.add(f"{run}-experts", RESUMABLE, EXPERTS, work="experts", **options, **SHARDED)
    bench.add("dense", router_loss=0.25, processes=2)
    return bench.run(ranks=2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_adapted_experts_take_transformers_own_steps_on_two_ranks(trained, family, layout):
    run = trained[f"{family}-{layout}"]

    assert run.figures["path"] == ("plain" if layout == "plain" else "tree")
    assert any("experts" in name for name in run.weights)
    assert_matches_sgd_on_the_whole_batch(run, coefficient=0.5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_full_fine_tune_has_the_routers_loss_that_it_asks_for(trained, family):
    assert_matches_sgd_on_the_whole_batch(trained[f"{family}-full"], coefficient=0.25)


def test_and_none_unless_it_asks(trained):
    assert_matches_sgd_on_the_whole_batch(trained["unasked"], coefficient=0)


def test_the_held_out_loss_is_that_of_the_labels_alone(trained):
    run = trained["gpt_oss-sharded"]
    rows = TokenRows(run.job.holdout)
    sequences = [rows.sequences(each)[0] for each in rows.stable_sample(None)]
    output = own_output(trained_model(run.job, run.job.output / "model"), sequences)

    expected = (output.loss - 0.5 * output.aux_loss).item()
    assert run.history("eval_loss")[-1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", ["dropout", "experts"])
def test_a_resumed_training_ends_at_the_same_weights(trained, kind):
    assert trained[f"resumed-{kind}"].figures["resumed_from"] == 4
    assert_same_weights(trained[f"resumed-{kind}"], trained[f"whole-{kind}"])


def test_a_dense_model_is_refused_a_routers_loss(trained):
    assert "qwen2 model has no router's loss" in trained["dense"].figures["failure"]
