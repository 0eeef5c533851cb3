"""Real trainings under the `deepspeed` launcher. Each fixture starts it once, for many jobs."""

import json
import math
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from sft_core.config.layers import merge
from sft_core.host.hardware import gpus
from sft_core.store.models import Increment
from sft_core.text.token_rows import TokenRows
from sft_core.training.batching import BatchSchedule
from sft_core.training.job import Job, OomFallback
from tests.support.many_jobs import Jobs
from tests.support.mixtures import EXPERTS, SHARDED, assert_matches_sgd_on_the_whole_batch
from tests.support.models import own_losses, save_model, tiny_gemma3, with_own_code
from tests.support.pipeline import Prepared, mix_of, recipe_of
from tests.support.rows import graded, write_jsonl
from tests.support.sweep import save_base
from tests.support.tokenizers import tokenizer_for

R1 = "deepseek_r1_distill"
OTHERS = ("llama", "gpt_neox", "gpt2")
SMALL = {
    "model": {"dtype": "float32"},
    "data": {"holdout": 0.3},
    "lora": {"rank": 4, "alpha": 8, "dropout": 0},
    "train": {
        "max_steps": 3,
        "batch_size": 5,
        "learning_rate": 1e-2,
        "extra": {"logging_steps": 1},
    },
}
# Under plain SGD the change in the weights is the gradient itself.
SGD = {
    "lora": {"rank": 0},
    "train": {
        "learning_rate": 0.1,
        "extra": {
            "optim": "sgd",
            "lr_scheduler_type": "constant",
            "warmup_steps": 0,
            "weight_decay": 0,
            "max_grad_norm": 0,
        },
    },
}
# So little work that the optimizer's step is the fullest moment, as it is for a large model.
WATCHED = {
    "model": {"dtype": "bfloat16"},
    "data": {"prompt_template": "{{ question }}{{ solution }}", "responses": ["No", "Yes"]},
    "lora": {"rank": 0},
    "train": {
        "max_steps": 2,
        "batch_size": 2,
        "extra": {"activation_checkpointing": True},
        "deepspeed": {"zero_optimization": {"reduce_bucket_size": 300_000}},
    },
}
# 3 steps make an epoch, so the checkpoint of step 4 is in the second.
RESUMABLE = {
    "lora": {"dropout": 0.2},
    "data": {"max_rows": 14},
    "train": {"max_steps": 6, "save_steps": 2},
}

two_ranks = pytest.mark.skipif(len(gpus()) == 1, reason="two ranks need no GPU, or two")


@dataclass
class Trained:
    job: Job
    figures: dict

    @property
    def weights(self):
        return load_file(next((self.job.output / "model").glob("*.safetensors")))

    def history(self, key):
        entries = json.loads((self.job.output / "history.json").read_text())
        return [entry[key] for entry in entries if key in entry]


class Bench:
    def __init__(self, home, model_folder, folder):
        self.home, self.model_folder, self.folder = home, model_folder, folder
        self.data = write_jsonl(folder / "graded.jsonl", graded(40))
        self.jobs, self.room, self.most_elements = {}, {}, {}

    def add(self, name, *layers, recipe="cot-verify", model=None, data=None, work=None, **train):
        overrides = SMALL
        for layer in (*layers, {"train": train}):
            overrides = merge(overrides, layer)
        model = model or self.model_folder(R1, "qwen2")
        build = mix_of if isinstance(data, dict) else recipe_of
        step = Prepared(self.home, build(recipe, model, data or self.data, **overrides), True).train
        self.jobs[name] = Job(
            settings=step.settings,
            output=self.folder / name / "output",
            work=self.folder / (work or name),
            **{key: part.path for key, part in step.inputs.items()},
            **step.how,
        )

    def run(self, ranks):
        jobs, self.jobs = self.jobs, {}
        special = {"room": self.room, "most_elements": self.most_elements}
        batch = Jobs(jobs=jobs, released=("text-class",), **special)
        results = batch.run(ranks, self.folder / f"ranks-{ranks}")
        return {name: Trained(job, results[name]) for name, job in jobs.items()}


def add_increment(bench, name, start, **options):
    """Of six steps, under a recipe whose own schedule would teach it nothing in that time."""
    slow = {"extra": {"warmup_steps": 1000, "lr_scheduler_type": "constant_with_warmup"}}
    bench.add(name, RESUMABLE, {"train": slow}, **options)
    np.save(order := bench.folder / "order.npy", np.arange(30) % 7)
    own = Increment(ancestors=(), new_rows=2, order="", warmup_steps=1, learning_rate=5e-3)
    job, start = bench.jobs[name], bench.jobs[start].output / "model"
    bench.jobs[name] = job.but(settings=job.settings.but(increment=own), order=order, start=start)


@pytest.fixture(scope="module")
def bench(home, model_folder, tmp_path_factory):
    return Bench(home, model_folder, tmp_path_factory.mktemp("trainings"))


@pytest.fixture(scope="module")
def one(bench):
    bench.add("lora", eval_steps=3)
    bench.add("plain", share_prefixes=False)
    bench.add("eager", {"model": {"attention": "eager"}}, share_prefixes=False)
    bench.add("buckets", deepspeed={"zero_optimization": {"reduce_bucket_size": 100}})
    bench.add("micro", micro_batch_size=2)
    bench.add("checkpointed", extra={"activation_checkpointing": True})
    bench.add("tight")
    OomFallback(checkpointing=True, max_tokens=1).save(bench.jobs["tight"].work / "relief.json")
    for attempt in range(3):
        bench.add(f"short-{attempt}", work="short")
        bench.add(f"hopeless-{attempt}", work="hopeless", micro_batch_size=1)
        bench.room |= {f"short-{attempt}": 130, f"hopeless-{attempt}": 1}
    bench.add("timed", save_steps=None, save_minutes=1e-9, max_steps=6)
    bench.add("sgd", SGD)
    bench.add("whole", RESUMABLE)
    bench.add("resumed", RESUMABLE, work="whole")
    worked = [{"prompt": f"hello {n}", "response": "world"} for n in range(8)]
    mix = {
        "once": {"path": bench.data, "max_rows": 4},
        "thrice": {
            "path": write_jsonl(bench.folder / "b.jsonl", graded(9, 50)),
            "max_rows": 2,
            "weight": 3,
        },
        "half": {
            "path": write_jsonl(bench.folder / "c.jsonl", worked),
            "verdict": False,
            "weight": 0.5,
        },
    }
    bench.add("mix", RESUMABLE, data=mix)
    bench.add("mix-resumed", RESUMABLE, data=mix, work="mix")
    bench.add(
        "mix-plain",
        RESUMABLE,
        {"lora": {"dropout": 0}},
        data=mix,
        share_prefixes=False,
        batch_size=16,
    )
    bench.add("mix-tree", RESUMABLE, {"lora": {"dropout": 0}}, data=mix, batch_size=16)
    bench.add("other-stage", RESUMABLE, work="whole", zero_stage=1)
    bench.add("qlora", {"model": {"quantize": "4bit"}}, max_steps=8)
    bench.add("bf16", {"model": {"dtype": "bfloat16"}}, max_steps=8)
    # It picks on other responses than it learns, whose loss falls at first and then rises.
    bench.add("other", {"data": {"responses": ["hello world", "world hello"], "verdict": False}})
    bench.add("best", max_steps=12, eval_steps=2, keep_best=True)
    patient = {"max_steps": 40, "eval_steps": 2, "keep_best": True, "patience": 2, "save_steps": 2}
    bench.add("patient", {"train": {"extra": {"logging_steps": 100}}}, **patient)
    bench.add("patient-resumed", work="patient", **patient)
    other = bench.jobs.pop("other").holdout
    for name in ("best", "patient", "patient-resumed"):
        bench.jobs[name] = bench.jobs[name].but(holdout=other)
    add_increment(bench, "increment", start="whole")
    add_increment(bench, "increment-resumed", start="whole", work="increment")
    bench.add("nan", SGD, learning_rate=1e30)
    bench.add("still", max_steps=1)
    bench.add("typo", extra={"weight_decai": 0.1})
    bench.add("clash", deepspeed={"gradient_clipping": 7})
    own = with_own_code(shutil.copytree(bench.model_folder(), bench.folder / "own"))
    bench.add("native", model=bench.model_folder())
    bench.add("trusted", {"model": {"trust_remote_code": True}}, model=own)
    bench.add("untrusted", model=own)
    bench.add("no-module", {"lora": {"modules": ["dense"]}})

    tiny_gemma3(len(tokenizer_for(R1))).save_pretrained(seeing := bench.folder / "seeing")
    tokenizer_for(R1).save_pretrained(seeing)
    bench.add("vision", {"lora": {"modules": "all-linear"}}, model=seeing)
    both = {"model": save_base("qwen3_5", bench.folder / "two-classes"), "max_steps": 3}
    for name, work in (("own-class", None), ("text-class", None), ("upgraded", "text-class")):
        bench.add(name, {"lora": {"modules": "all-linear"}}, work=work, save_steps=2, **both)
    bench.add("too-large")
    job = bench.jobs["too-large"]
    small = job.execution.runtime.but(device=job.execution.runtime.device.but(memory=300_000))
    bench.jobs["too-large"] = job.but(execution=job.execution.but(runtime=small))

    grown = tokenizer_for(R1)
    folder = save_model(bench.folder / "grown", "llama", grown)
    grown.add_tokens(["hello"] if "hello" not in grown.get_vocab() else [" hello hello"])
    grown.save_pretrained(folder)
    bench.add("new-tokens", model=folder)

    pairs = [
        {"prompt": f"<user>: hello {n}", "response": "<chatbot>: hello world"} for n in range(40)
    ]
    chat = {"recipe": "chat", "data": write_jsonl(bench.folder / "pairs.jsonl", pairs)}
    falcon = bench.model_folder(None, "falcon")
    mute = save_model(bench.folder / "mute", "llama", tokenizer := tokenizer_for("qwen2_5"))
    weights = load_file(file := mute / "model.safetensors")
    weights["lm_head.weight"][tokenizer.eos_token_id] = 0
    save_file(weights, file)
    for name, modules in (("never-ends", ["all-linear"]), ("ends", ["all-linear", "lm_head"])):
        lora = {"modules": modules, "rank": 16, "alpha": 32}
        bench.add(name, {"lora": lora}, model=mute, max_steps=40, **chat)
    bench.add("chat", {"lora": {"rank": 0}}, model=falcon, max_steps=None, epochs=2, **chat)
    decay = {"extra": {"weight_decay": 1e6, "lr_scheduler_type": "constant"}, "learning_rate": 1e-7}
    bench.add("decay", {"lora": {"rank": 0}}, model=falcon, max_steps=1, **decay, **chat)
    facts = [
        {"statement": row["question"] + row["solution"], "label": row["label"]}
        for row in graded(40)
    ]
    quirky = {
        "recipe": "quirky",
        "data": write_jsonl(bench.folder / "facts.jsonl", facts),
        "model": bench.model_folder(None, "gpt_neox"),
    }
    bench.add("quirky", max_steps=9, eval_steps=4, **quirky)
    bench.add("quirky-full", {"lora": {"rank": 0}}, max_steps=9, **quirky)
    bench.add("many-groups", {"lora": {"rank": 0}}, max_steps=9, **quirky)
    bench.most_elements = {"many-groups": 32 * len(tokenizer_for(None))}
    return bench.run(ranks=1)


def add_every_stage(bench, architecture):
    options = {"model": bench.model_folder(R1, architecture), "processes": 2, "micro_batch_size": 2}
    for stage in (1, 2, 3):
        bench.add(f"{architecture}-{stage}", SGD, zero_stage=stage, **options)


@pytest.fixture(scope="module")
def two(bench):
    bench.add("two-lora", processes=2, eval_steps=3)
    bench.add("two-idle", SGD, processes=2, batch_size=1, zero_stage=3)
    bench.add("two-plain", SGD, processes=2, share_prefixes=False, micro_batch_size=1)
    add_every_stage(bench, "qwen2")
    for layout in (1, 2, 3, "offload"):
        options = {"offload": True} if layout == "offload" else {"zero_stage": layout}
        options |= {"processes": 2, "micro_batch_size": 2}
        bench.add(f"whole-{layout}", RESUMABLE, **options)
        bench.add(f"resumed-{layout}", RESUMABLE, work=f"whole-{layout}", **options)
    mixture = {"model": bench.model_folder(R1, "gpt_oss"), "processes": 2}
    bench.add("experts-start", EXPERTS, **mixture)
    bench.add("experts", SGD, EXPERTS, router_loss=0.5, micro_batch_size=2, **mixture, **SHARDED)
    start = bench.jobs["experts-start"].output / "model"
    bench.jobs["experts"] = bench.jobs["experts"].but(start=start)
    bench.add("two-offload", SGD, processes=2, micro_batch_size=1, offload=True)
    sizes = {"hidden_size": 128, "intermediate_size": 2048, "num_hidden_layers": 4}
    wide = save_model(bench.folder / "wide", "qwen2", tokenizer_for(R1), **sizes)
    for stage in (1, 2, 3):
        bench.add(f"watched-{stage}", WATCHED, model=wide, processes=2, zero_stage=stage)
    return bench.run(ranks=2)


@pytest.fixture(scope="module")
def others(bench):
    for architecture in OTHERS:
        add_every_stage(bench, architecture)
    return bench.run(ranks=2)


def assert_matches_sgd_by_hand(trained):
    """Row by row through the unchanged model, with no Trainer and no DeepSpeed."""
    job, rows = trained.job, TokenRows(trained.job.rows)
    model = AutoModelForCausalLM.from_pretrained(job.weights).eval()
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    schedule = BatchSchedule(rows.examples["group"], job.settings.batch_size, job.settings.seed)
    optimizer, losses = torch.optim.SGD(model.parameters(), job.settings.learning_rate), []
    for step in range(job.settings.max_steps):
        sequences = [
            each for example in schedule.examples(step) for each in rows.sequences(example)
        ]
        loss = torch.cat([own_losses(model, sequence) for sequence in sequences]).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    saved = AutoModelForCausalLM.from_pretrained(job.output / "model")
    got, expected = (
        torch.nn.utils.parameters_to_vector(m.parameters()) - start for m in (saved, model)
    )
    assert trained.history("loss") == pytest.approx(losses, rel=1e-5)
    assert (got - expected).norm() / expected.norm() < 1e-5


def assert_same_training(first, second):
    assert first.history("loss") == pytest.approx(second.history("loss"), abs=1e-5)
    assert first.history("grad_norm") == pytest.approx(second.history("grad_norm"), rel=1e-4)
    assert first.figures["tokens"] == second.figures["tokens"]


def assert_same_weights(first, second):
    exact = {} if gpus() else {"rtol": 0, "atol": 0}  # CUDA's sums come in no fixed order.
    torch.testing.assert_close(first.weights, second.weights, **exact)


def test_one_rank_takes_the_steps_worked_out_by_hand(one):
    assert_matches_sgd_by_hand(one["sgd"])


@two_ranks
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_two_ranks_take_them_too_at_every_zero_stage(two, stage):
    assert two[f"qwen2-{stage}"].figures["path"] == "tree"
    assert_matches_sgd_by_hand(two[f"qwen2-{stage}"])


@two_ranks
@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("architecture", OTHERS)
def test_so_they_do_with_other_architectures(others, architecture, stage):
    assert others[f"{architecture}-{stage}"].figures["path"] == "tree"
    assert_matches_sgd_by_hand(others[f"{architecture}-{stage}"])


@two_ranks
@pytest.mark.parametrize("name", ["two-idle", "two-plain", "two-offload"])
def test_an_idle_rank_the_plain_path_and_offloading_change_nothing(two, name):
    assert_matches_sgd_by_hand(two[name])


@two_ranks
def test_sharded_experts_learn_from_the_routers_loss_of_the_whole_step(two):
    assert_matches_sgd_on_the_whole_batch(two["experts"], coefficient=0.5)


@two_ranks
def test_a_qwen2_lora_with_the_r1_template_has_the_same_loss_on_two_ranks_as_on_one(one, two):
    assert_same_training(one["lora"], two["two-lora"])
    assert one["lora"].history("eval_loss") == pytest.approx(
        two["two-lora"].history("eval_loss"), abs=1e-5
    )


@pytest.mark.parametrize("name", ["plain", "eager", "buckets", "micro", "checkpointed", "tight"])
def test_how_a_step_is_computed_does_not_change_it(one, name):
    assert_same_training(one["lora"], one[name])


def test_a_model_with_code_of_its_own_trains_as_the_one_that_it_copies(one):
    assert_same_training(one["native"], one["trusted"])


def test_activations_are_checkpointed_only_when_memory_is_short(one):
    assert one["lora"].figures["checkpointed_passes"] == 0
    assert one["tight"].figures["checkpointed_passes"] == 15


def test_out_of_memory_brings_checkpointing_and_then_smaller_passes_of_the_same_batch(one):
    first, second, third = (one[f"short-{attempt}"] for attempt in range(3))

    assert "The next attempt checkpoints its activations" in first.figures["failure"]
    assert "The next attempt holds at most" in second.figures["failure"]
    assert_same_training(one["lora"], third)


def test_when_one_row_does_not_fit_even_so_the_step_fails_with_advice(one):
    assert "even for one row" in one["hopeless-1"].figures["failure"]
    assert "train.zero_stage=3" in one["hopeless-1"].figures["failure"]


def test_checkpoints_come_by_time_too_and_two_are_kept(one):
    kept = sorted(path.name for path in one["timed"].job.work.glob("checkpoint-*"))

    assert kept == ["checkpoint-4", "checkpoint-5"]
    assert not list(one["lora"].job.work.glob("checkpoint-*"))


def test_the_figures_count_what_was_trained(one):
    trained, rows = one["lora"], TokenRows(one["lora"].job.rows)
    schedule = BatchSchedule(rows.examples["group"], 5, 42)
    examples = [example for step in range(3) for example in schedule.examples(step)]

    assert trained.figures["tokens"] == sum(len(rows.sequences(each)[0].ids) for each in examples)
    assert trained.figures["trainable_parameters"] == 2 * 4 * (2 * (32 + 32) + 2 * (32 + 16))
    assert (
        trained.figures["sharing_ratio"] > 1.3 > 1 >= one["plain"].figures["sharing_ratio"] - 0.02
    )
    assert trained.figures["peak_memory_bytes"] > 0


def test_a_run_resumed_in_its_second_epoch_ends_at_the_same_weights(one):
    assert one["resumed"].figures["resumed_from"] == 4
    assert one["resumed"].figures["tokens"] == one["whole"].figures["tokens"]
    assert_same_weights(one["whole"], one["resumed"])


def test_a_weighted_mix_resumes_to_the_same_weights(one):
    assert one["mix-resumed"].figures["resumed_from"] == 4
    assert_same_weights(one["mix"], one["mix-resumed"])


def test_a_row_that_a_step_has_three_times_counts_three_times_in_a_tree(one):
    rows = TokenRows(one["mix-tree"].job.rows)

    assert len(rows) - len(rows.distinct) == 4 and len(rows) <= 16
    assert one["mix-tree"].history("loss") == pytest.approx(
        one["mix-plain"].history("loss"), rel=1e-4
    )


@two_ranks
@pytest.mark.parametrize("layout", [1, 2, 3, "offload"])
def test_two_ranks_resume_and_save_whole_weights(two, layout):
    whole, resumed = two[f"whole-{layout}"], two[f"resumed-{layout}"]

    assert resumed.figures["resumed_from"] == 4
    assert_same_weights(whole, resumed)
    assert all(4 in weight.shape and weight.any() for weight in resumed.weights.values())


@pytest.mark.skipif(bool(gpus()), reason="follows the tensors on a CPU")
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_holds_what_the_estimate_says_on_two_ranks(two, stage):
    figures = two[f"watched-{stage}"].figures
    print(figures["estimated_memory_bytes"], figures["peak_of_tensors"])

    assert figures["estimated_memory_bytes"] == pytest.approx(figures["peak_of_tensors"], rel=0.1)


def test_a_checkpoint_of_another_layout_is_kept_and_the_setting_is_named(one):
    assert "train.zero_stage=2" in one["other-stage"].figures["failure"]
    assert (one["whole"].job.work / "checkpoint-4").exists()


def test_deepspeed_still_has_the_private_switch_that_spares_a_compilation():
    import deepspeed

    assert "deepspeed_shm_comm" in deepspeed.ops.__compatible_ops__ or gpus()


def test_the_adapter_loads_by_itself(one, tmp_path):
    folder = shutil.copytree(one["lora"].job.output / "model", tmp_path / "adapter")
    model = AutoPeftModelForCausalLM.from_pretrained(folder)

    assert model.base_model.model.model.layers[0].self_attn.q_proj.lora_B["default"].weight.any()


@pytest.mark.parametrize("name", ["qlora", "bf16", "chat", "quirky", "quirky-full"])
def test_each_recipes_code_path_learns_on_its_own_architecture(one, name):
    losses = one[name].history("loss")

    assert losses[-1] < 0.97 * losses[0]


def test_every_built_in_recipes_architecture_takes_the_tree(one):
    assert (one["chat"].figures["path"], one["quirky"].figures["path"]) == ("tree", "tree")


def test_the_cosine_schedule_is_as_long_as_the_training(one):
    steps = 2 * math.ceil(len(TokenRows(one["chat"].job.rows)) / 5)
    expected = [1e-2 * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]

    assert one["chat"].history("learning_rate") == pytest.approx(expected)


def test_falcons_norms_get_no_weight_decay(one):
    before, after = load_file(one["decay"].job.weights / "model.safetensors"), one["decay"].weights
    shrunk = {
        name: float(after[name].norm() / before[name].norm()) for name in before if "weight" in name
    }

    assert shrunk["transformer.ln_f.weight"] == pytest.approx(1, abs=1e-4)
    assert shrunk["transformer.h.0.input_layernorm.weight"] == pytest.approx(1, abs=1e-4)
    assert shrunk["transformer.h.0.mlp.dense_h_to_4h.weight"] == pytest.approx(0.9, abs=1e-3)


def test_eight_bit_adam_is_used_only_when_every_weight_is_trained(one):
    assert "8bit" in one["quirky-full"].figures["optimizer"]
    assert "8bit" not in one["quirky"].figures["optimizer"]


def test_eight_bit_adam_never_gets_a_tensor_larger_than_it_can_count(one, bench):
    whole, split = one["quirky-full"], one["many-groups"]

    assert split.figures["largest_step"] <= bench.most_elements["many-groups"]
    assert bench.most_elements["many-groups"] < whole.figures["largest_step"]
    assert split.history("loss") == pytest.approx(whole.history("loss"), rel=0.02)
    assert split.history("learning_rate") == whole.history("learning_rate")


def test_ranks_wait_for_a_checkpoint_longer_than_a_stall_may_last(one):
    assert one["lora"].figures["peer_timeout_minutes"] >= 24 * 60


def test_a_vision_tower_gets_no_adapter_and_the_rest_loads_by_itself(one):
    model = AutoPeftModelForCausalLM.from_pretrained(one["vision"].job.output / "model")
    adapters = {name: each for name, each in model.named_parameters() if "lora_B" in name}

    assert len(adapters) == 2 * 7 and all("language_model" in name for name in adapters)
    assert all(each.any() for each in adapters.values())
    assert "text does not pass through" in one["vision"].figures["adapts"]


@pytest.mark.skipif(bool(gpus()), reason="a GPU tells its own size")
def test_a_row_that_cannot_fit_is_refused_before_the_first_step(one):
    assert "Training, with a row of" in one["too-large"].figures["failure"]


def held_out_loss(trained):
    base = AutoModelForCausalLM.from_pretrained(trained.job.weights)
    model = PeftModel.from_pretrained(base, trained.job.output / "model")
    rows = TokenRows(trained.job.holdout)
    return (
        torch.cat([own_losses(model, rows.sequences(i)[0]) for i in range(len(rows))]).mean().item()
    )


def test_evaluation_runs_and_is_a_mean_over_tokens(one):
    assert len(one["quirky"].history("eval_loss")) == 3  # steps 4, 8 and the last
    assert one["lora"].history("eval_loss") == pytest.approx([held_out_loss(one["lora"])], rel=1e-5)


def test_keep_best_ends_with_the_weights_of_the_lowest_held_out_loss(one):
    losses = one["best"].history("eval_loss")

    assert losses[0] > min(losses) < losses[-1]
    assert one["best"].figures["best_step"] == 2 * (losses.index(min(losses)) + 1)
    assert held_out_loss(one["best"]) == pytest.approx(min(losses), rel=1e-4)


def test_patience_stops_once_the_loss_has_stopped_falling_and_keeps_the_best(one):
    losses, figures = one["patient"].history("eval_loss"), one["patient"].figures

    assert losses.index(min(losses)) == len(losses) - 3
    assert figures["steps"] == 2 * len(losses) == figures["best_step"] + 4 < 40
    assert (
        figures["loss"] == one["patient"].history("loss")[-1] != one["patient"].history("loss")[0]
    )
    assert held_out_loss(one["patient"]) == pytest.approx(min(losses), rel=1e-4)


def test_patience_stops_a_resumed_training_at_the_same_step(one):
    whole, resumed = one["patient"].figures, one["patient-resumed"].figures

    assert (resumed["resumed_from"], resumed["steps"]) == (whole["steps"] - 2, whole["steps"])
    torch.testing.assert_close(
        one["patient-resumed"].weights, one["patient"].weights, rtol=0, atol=0
    )


def test_an_increment_has_its_own_examples_and_schedule_and_resumes_to_the_same_weights(one):
    whole, resumed = one["increment"], one["increment-resumed"]
    rows, order = TokenRows(whole.job.rows), np.load(whole.job.order)

    assert whole.history("learning_rate") == pytest.approx([0, 5e-3, 4e-3, 3e-3, 2e-3, 1e-3])
    assert whole.figures["tokens"] == sum(len(rows.sequences(each)[0].ids) for each in order)
    assert resumed.figures["resumed_from"] == 4
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["whole", "chat", "mix-tree", "quirky"])
def test_a_schedule_knows_beforehand_how_many_tokens_it_trains(one, name):
    rows = TokenRows(one[name].job.rows)

    assert (
        BatchSchedule.of(rows, one[name].job.settings).tokens(rows) == one[name].figures["tokens"]
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nan", "The loss is nan at step 2"),
        ("still", "The adapter is still zero"),
        (
            "typo",
            "train.extra.weight_decai is not an argument of SFTConfig. Did you mean weight_decay?",
        ),
        ("no-module", "the model has none of dense. It has down_proj"),
        ("new-tokens", "embeddings"),
        ("clash", "train.deepspeed disagrees"),
        ("untrusted", "model.trust_remote_code"),
    ],
)
def test_a_training_that_cannot_be_right_fails_and_says_why(one, name, message):
    assert message in one[name].figures["failure"]


def test_a_released_checkpoint_of_a_text_only_class_resumes_to_todays_weights(one):
    today = {key.replace("language_model.", ""): it for key, it in one["own-class"].weights.items()}

    assert (
        one["upgraded"].figures["resumed_from"] == 2
        and today.keys() != one["own-class"].weights.keys()
    )
    torch.testing.assert_close(one["upgraded"].weights, today, atol=1e-6, rtol=0)


def test_a_lora_on_the_output_layer_learns_an_end_token_that_its_base_never_saw(one):
    job = one["ends"].job
    row, base = (
        TokenRows(job.rows).sequences(0)[0],
        AutoModelForCausalLM.from_pretrained(job.weights),
    )
    model = PeftModel.from_pretrained(base, job.output / "model")

    assert "Add embed_tokens and lm_head" in one["never-ends"].figures["failure"]
    assert model(torch.tensor(row.ids[None, :-1])).logits[0, -1].argmax() == row.ids[-1]
