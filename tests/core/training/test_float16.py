"""Real trainings in float16, as on a T4 or a V100, with DeepSpeed's loss scaling."""

import math

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from transformers import AutoModelForCausalLM

from sft_core.host.hardware import gpus
from sft_core.memory.budget import Budget, Footprint
from sft_core.memory.measuring import count_weights
from sft_core.text.token_rows import TokenRows
from sft_core.training.batching import BatchSchedule
from sft_core.training.job import memory_setup
from tests.core.training.test_worker import RESUMABLE, SGD, Bench, assert_same_weights, two_ranks
from tests.support.models import own_losses

# A step has several passes, whose scaled gradients have to add up.
HALF = {"model": {"dtype": "float16"}, "train": {"micro_batch_size": 2}}


def scaled_by(power):
    return {"train": {"deepspeed": {"fp16": {"initial_scale_power": power}}}}


# The first steps overflow, and the scale is still falling at the checkpoint.
OVERFLOWING = HALF, scaled_by(19), {"train": {"max_steps": 6, "save_steps": 3}}


@pytest.fixture(scope="module")
def bench(home, model_folder, tmp_path_factory):
    return Bench(home, model_folder, tmp_path_factory.mktemp("float16"))


@pytest.fixture(scope="module")
def one(bench):
    bench.add("float32")
    bench.add("lora", HALF)
    bench.add("plain", HALF, share_prefixes=False)
    bench.add("full", SGD, HALF)
    bench.add("stage-0", SGD, HALF, zero_stage=0)
    pinned = {"device": "cpu", "pin_memory": True}
    for stage, parts in ((2, ["optimizer"]), (3, ["optimizer", "param"])):
        offload = {"zero_optimization": {f"offload_{part}": pinned for part in parts}}
        bench.add(f"offload-{stage}", SGD, HALF, zero_stage=stage, deepspeed=offload)
    bench.add("overflowing", SGD, *OVERFLOWING)
    bench.add("whole", RESUMABLE, *OVERFLOWING, scaled_by(20))
    bench.add("resumed", RESUMABLE, *OVERFLOWING, scaled_by(20), work="whole")
    bench.add("all-skipped", SGD, HALF, scaled_by(30))
    steep = AutoModelForCausalLM.from_pretrained(bench.jobs["full"].weights)
    # The logits stay small, but the gradient of the last norm's weight overflows at any scale.
    steep.model.norm.weight.data /= 1e5
    steep.lm_head.weight.data *= 1e5
    steep.lm_head.weight.data[:, 0] = 6e4 * steep.lm_head.weight.data[:, 0].sign()
    steep.save_pretrained(bench.folder / "steep")
    bench.add("hopeless", SGD, HALF, scaled_by(2), max_steps=20)
    bench.jobs["hopeless"] = bench.jobs["hopeless"].but(weights=bench.folder / "steep")
    return bench.run(ranks=1)


@pytest.fixture(scope="module")
def two(bench):
    for stage in (1, 2, 3):
        bench.add(f"two-{stage}", SGD, *OVERFLOWING, processes=2, zero_stage=stage)
    return bench.run(ranks=2)


def skipped(trained):
    return [not math.isfinite(norm) for norm in trained.history("grad_norm")]


def assert_matches_float32_by_hand(trained):
    """Plain SGD on the unchanged model, over the steps that did not overflow."""
    job, rows = trained.job, TokenRows(trained.job.rows)
    model = AutoModelForCausalLM.from_pretrained(job.weights).eval()
    start = parameters_to_vector(model.half().float().parameters()).detach()
    schedule = BatchSchedule(rows.examples["group"], job.settings.batch_size, job.settings.seed)
    optimizer, losses = torch.optim.SGD(model.parameters(), job.settings.learning_rate), []
    for step, is_skipped in enumerate(skipped(trained)):
        sequences = (each for number in schedule.examples(step) for each in rows.sequences(number))
        losses.append(torch.cat([own_losses(model, each) for each in sequences]).mean())
        if not is_skipped:
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    saved = AutoModelForCausalLM.from_pretrained(job.output / "model")
    got, expected = (parameters_to_vector(each.parameters()) - start for each in (saved, model))

    assert saved.dtype == torch.float16
    assert trained.history("loss") == pytest.approx([each.item() for each in losses], rel=1e-3)
    assert (got - expected).norm() / expected.norm() < 0.02


@pytest.mark.parametrize(("name", "path"), [("lora", "tree"), ("plain", "plain")])
def test_a_lora_trains_as_it_does_in_float32(one, name, path):
    assert (one[name].figures["dtype"], one[name].figures["path"]) == ("float16", path)
    for key, rounding in (("loss", 1e-3), ("grad_norm", 1e-2)):
        assert one[name].history(key) == pytest.approx(one["float32"].history(key), rel=rounding)


@pytest.mark.parametrize("name", ["full", "stage-0", "offload-2", "offload-3"])
def test_every_weight_takes_the_steps_worked_out_by_hand(one, name):
    assert_matches_float32_by_hand(one[name])


def test_a_step_that_overflows_is_skipped_and_leaves_nothing_behind(one):
    assert skipped(one["overflowing"])[0] and not skipped(one["overflowing"])[-1]
    assert_matches_float32_by_hand(one["overflowing"])


@two_ranks
@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_two_ranks_skip_the_same_steps(two, stage):
    assert any(skipped(two[f"two-{stage}"]))
    assert_matches_float32_by_hand(two[f"two-{stage}"])


def test_a_resumed_run_keeps_its_loss_scale_and_ends_at_the_same_weights(one):
    assert one["resumed"].figures["resumed_from"] == 3
    assert all(skipped(one["whole"])[:3])
    assert_same_weights(one["whole"], one["resumed"])


@pytest.mark.parametrize(
    ("name", "message"), [("all-skipped", "in 3 of 3 steps"), ("hopeless", "a loss scale of 1.")]
)
def test_a_training_that_only_overflows_fails_with_advice(one, name, message):
    assert message in one[name].figures["failure"]
    assert "model.dtype=bfloat16" in one[name].figures["failure"]


@pytest.mark.skipif(bool(gpus()), reason="notes the blocks in place of pinning them")
@pytest.mark.parametrize("name", ["offload-2", "offload-3"])
def test_deepspeed_pins_the_blocks_that_the_estimate_counts(one, name):
    job, pinned = one[name].job, sorted(one[name].figures["pinned"])
    weights = count_weights(AutoModelForCausalLM.from_pretrained(job.weights), 0)
    setup = memory_setup(job.settings, job.execution, job.execution.runtime.device)
    blocks = sorted(Budget(Footprint(weights=weights, activations=None), setup).offloaded_blocks())

    # DeepSpeed keeps the few weights that do not decay in small blocks of their own.
    assert blocks[-5:] == pytest.approx(pinned[-5:], rel=0.02)
    assert sum(blocks) == pytest.approx(sum(pinned), rel=0.01)
