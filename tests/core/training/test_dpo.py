"""DPO under the `deepspeed` launcher, beside TRL's `DPOTrainer`, which gets the rows as text."""

import json
import math

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

from sft_core.config.layers import merge
from sft_core.data.tables import TRAINING, read_rows
from sft_core.host.hardware import gpus
from sft_core.pipeline.lazy_steps import LazySteps
from sft_core.training.job import Job
from tests.support.engines import engines_in_process
from tests.support.many_jobs import Jobs
from tests.support.pipeline import Prepared, recipe_of
from tests.support.rows import preferred, write_jsonl
from tests.support.sweep import save_base

STEPS, PAIRS, RATE, BETA = 3, 7, 0.05, 0.3
SGD = {"optim": "sgd", "lr_scheduler_type": "constant", "warmup_steps": 0, "max_grad_norm": 0}
# Each step has all the pairs, so their order does not matter, and its change is the gradient.
WHOLE_BATCHES = {
    "model": {"dtype": "float32"},
    "data": {"holdout": 0.3, "max_rows": PAIRS},
    "lora": {"rank": 0},
    "train": {"max_steps": STEPS, "batch_size": PAIRS, "learning_rate": RATE, "beta": BETA},
}
WHOLE_BATCHES["train"]["extra"] = SGD | {"logging_steps": 1}
RESUMABLE = {"batch_size": 3, "max_steps": 6, "save_steps": 2, "extra": {"optim": "adamw_torch"}}
MODULES = {"lora": ["q_proj", "down_proj"], "head": ["q_proj", "lm_head"]}


class Trainings:
    def __init__(self, home, base, folder):
        self.home, self.base, self.folder = home, base, folder
        self.data = write_jsonl(folder / "pairs.jsonl", preferred(30))
        self.jobs, self.figures, self.pairs = {}, {}, None

    def adapter(self, kind):
        """One that has been trained, so that every weight of it gets a gradient."""
        if not (folder := self.folder / kind).exists():
            torch.manual_seed(0)
            config = LoraConfig(
                r=4, lora_alpha=8, target_modules=MODULES[kind], init_lora_weights=False
            )
            model = get_peft_model(AutoModelForCausalLM.from_pretrained(self.base), config)
            model.save_pretrained(folder, save_embedding_layers=False)
        return folder

    def add(self, name, kind="full", work=None, base=None, **train):
        settings = merge(WHOLE_BATCHES, {"train": train})
        if kind != "full":
            lora = {"rank": 4, "alpha": 8, "dropout": 0.5, "modules": MODULES[kind]}
            settings = merge(
                settings, {"lora": lora, "train": {"init_from": str(self.adapter(kind))}}
            )
        steps = Prepared(
            self.home, recipe_of("prefer", base or self.base, self.data, **settings), True
        )
        results = {each: steps[each] for each in ("pin", "grade", "balance", "tokenize")}

        def all_but_training(work):
            return work if work.step == "train" else work.do(self.home)

        asked = LazySteps(self.home, steps.resolved, all_but_training, **results)["train"]
        with engines_in_process():
            how = dict(asked.how) | asked.how["score_reference"]()
        del how["score_reference"]
        paths = {key: part.path for key, part in asked.inputs.items()}
        folders = {
            "output": self.folder / "out" / name,
            "work": self.folder / f"work-{work or name}",
        }
        self.jobs[name] = Job(settings=asked.settings, **folders, **paths, **how)
        self.pairs = [row.example for row in read_rows(steps.balance.folder / TRAINING)]

    def run(self, ranks):
        new = {name: job for name, job in self.jobs.items() if name not in self.figures}
        self.figures |= Jobs(jobs=new).run(ranks, self.folder / f"ranks-{ranks}")
        return self

    def history(self, name, key):
        entries = json.loads((self.jobs[name].output / "history.json").read_text())
        return [entry[key] for entry in entries if key in entry]

    def load(self, kind, trained=None):
        if kind == "full":
            return AutoModelForCausalLM.from_pretrained(trained or self.base)
        base = AutoModelForCausalLM.from_pretrained(self.base)
        return PeftModel.from_pretrained(base, trained or self.adapter(kind), is_trainable=True)


def weights_of(model):
    return torch.cat([it.detach().flatten() for it in model.parameters() if it.requires_grad])


@pytest.fixture(scope="module")
def trainings(home, model_folder, tmp_path_factory):
    return Trainings(home, model_folder("mistral"), tmp_path_factory.mktemp("dpo"))


@pytest.fixture(scope="module")
def one(trainings, model_folder):
    for kind in ("full", "lora", "head"):
        trainings.add(kind, kind)
    trainings.add("full-plain", share_prefixes=False)
    trainings.add(
        "lora-singly", "lora", micro_batch_size=1, extra={"activation_checkpointing": True}
    )
    trainings.add("whole", "lora", eval_steps=1, **RESUMABLE)
    trainings.add("resumed", "lora", work="whole", eval_steps=1, **RESUMABLE)
    trainings.add("dropout", base=model_folder("mistral", "gpt2"), max_steps=1)
    trainings.add(
        "experts",
        base=save_base("mixtral", trainings.folder / "moe"),
        router_loss=0.01,
        micro_batch_size=2,
    )
    return trainings.run(ranks=1)


@pytest.fixture(scope="module")
def two(trainings):
    if len(gpus()) == 1:
        pytest.skip("two ranks need no GPU, or two")
    for kind in ("full", "lora"):
        trainings.add(f"{kind}-zero2", kind, processes=2)
        trainings.add(f"{kind}-zero3", kind, processes=2, zero_stage=3, micro_batch_size=1)
    return trainings.run(ranks=2)


@pytest.fixture(scope="module")
def by_trl(one):
    """For each kind, the losses and the change in the weights."""

    def train(kind):
        rows = [
            {"prompt": it.messages[:-1], "chosen": it.messages[-1:], "rejected": it.rejected}
            for it in one.pairs
        ]
        arguments = DPOConfig(
            output_dir=one.folder / "trl",
            use_cpu=True,
            bf16=False,
            beta=BETA,
            learning_rate=RATE,
            max_steps=STEPS,
            per_device_train_batch_size=PAIRS,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            **SGD,
        )
        start = weights_of(model := one.load(kind))
        tokenizer = AutoTokenizer.from_pretrained(one.base)
        reference = one.load(kind) if kind == "full" else None
        dataset = Dataset.from_list(rows)
        trainer = DPOTrainer(
            model, reference, arguments, train_dataset=dataset, processing_class=tokenizer
        )
        trainer.train()
        losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
        return losses, weights_of(model) - start

    return {kind: train(kind) for kind in ("full", "lora")}


def assert_equals_trl(trainings, by_trl, name):
    losses, expected = by_trl[kind := name.partition("-")[0]]
    trained = trainings.load(kind, trainings.jobs[name].output / "model")
    change = weights_of(trained) - weights_of(trainings.load(kind))

    assert trainings.history(name, "loss") == pytest.approx(losses, abs=1e-5)
    assert losses[-1] < 0.9 * losses[0]
    assert (change - expected).norm() / expected.norm() < 1e-5


@pytest.mark.parametrize("name", ["full", "full-plain", "lora", "lora-singly"])
def test_the_loss_and_the_gradients_are_trls_on_one_rank(one, by_trl, name):
    assert_equals_trl(one, by_trl, name)


@pytest.mark.parametrize("name", ["full-zero2", "full-zero3", "lora-zero2", "lora-zero3"])
def test_the_loss_and_the_gradients_are_trls_on_two_ranks(two, by_trl, name):
    assert_equals_trl(two, by_trl, name)


def test_a_prompt_is_computed_once_even_one_pair_at_a_time(one):
    assert one.figures["lora-singly"]["sharing_ratio"] > 1.4
    assert one.figures["full-plain"]["sharing_ratio"] < 1.05


@pytest.mark.parametrize("name", ["head", "dropout", "experts"])
def test_a_model_starts_as_its_reference_is(one, name):
    assert one.history(name, "loss")[0] == pytest.approx(math.log(2), abs=1e-5)


def test_a_resumed_training_ends_at_the_same_weights_and_held_out_loss(one):
    whole, resumed = (
        load_file(one.jobs[name].output / "model/adapter_model.safetensors")
        for name in ("whole", "resumed")
    )
    held_out = one.history("whole", "eval_loss")

    assert one.figures["resumed"]["resumed_from"] == 4
    assert all(whole[name].equal(resumed[name]) for name in whole)
    assert held_out == one.history("resumed", "eval_loss") and held_out[-1] < math.log(2) / 2
