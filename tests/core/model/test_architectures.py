"""Every architecture that transformers lists trains and loads again, or is refused by the plan.

`pytest -s -m slow` on this file prints what became of each.
"""

import json
import re

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from sft_core.host.hardware import gpus
from tests.support.architectures import CLASSES
from tests.support.sweep import PROCESSOR, Sweep, as_a_stranger

FAMILIES = ("gemma4", "qwen3_5", "nemotron_h", "mistral3", "gpt_oss", "roberta")
TABLES = {"lora": {"modules": ["q_proj", "embed_tokens", "lm_head"]}}
EXPERTS = {"lora": {"modules": ["all-linear", "experts"]}}
VARIANTS = {
    "tied": ("gemma3_text", TABLES),
    "untied": ("gpt_neox", TABLES),
    "experts": ("qwen3_5_moe", EXPERTS),
    "projections": ("qwen3_moe", {"lora": {"modules": ["gate_proj", "up_proj", "down_proj"]}}),
    "whole": ("qwen3_5", {"lora": {"rank": 0}, "train": {"extra": {"weight_decay": 1.0}}}),
}
UNSUITED = {
    "xlm": "sees the tokens that it is to predict",
    "blip-2": "does not run on text alone.*pixel_values",
    "udop": "an encoder and a decoder",
    "deepseek_ocr2": "PEFT cannot load the adapter",
}
NEEDS_TIMM = {"fast_vlm", "gemma3n", "perception_lm"}
NOT_BUILDABLE = NEEDS_TIMM | {"gemma4_assistant", "musicgen", "musicgen_melody", "shieldgemma2"}


@pytest.fixture(scope="module")
def swept(home, tmp_path_factory):
    sweep = Sweep(home, tmp_path_factory.mktemp("sweep"))
    for name in (*FAMILIES, *UNSUITED):
        sweep.add(name)
    for name, (model_type, settings) in VARIANTS.items():
        sweep.add(name, model_type, **settings)
    sweep.run()
    return sweep


def adapter_of(swept, name):
    return load_file(swept.folder / name / "export/model/adapter_model.safetensors")


@pytest.mark.parametrize("name", [*FAMILIES, *VARIANTS])
def test_both_exports_load_under_the_bases_class_with_our_scores(swept, name):
    assert swept.outcomes[name].kind == "right", swept.outcomes[name].why


def test_a_model_is_decoded_without_a_cache_only_if_that_would_change_what_it_writes(swept):
    assert [name for name in FAMILIES if not swept.outcomes[name].figures["has_cache"]] == [
        "roberta"
    ]


@pytest.mark.parametrize(("name", "reason"), UNSUITED.items())
def test_the_plan_refuses_what_the_libraries_alone_cannot_train(swept, name, reason):
    assert swept.outcomes[name].kind == "refused"
    assert re.search(reason, swept.outcomes[name].why)


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5", "mistral3"])
def test_pefts_auto_class_loads_the_adapter_of_a_multimodal_model(swept, name):
    base, adapter = swept.folder / name / "base", swept.folder / name / "export/model"
    theirs, ids = AutoPeftModelForCausalLM.from_pretrained(adapter), torch.arange(1, 20)[None]

    assert all(".language_model." in key for key in adapter_of(swept, name))
    assert torch.equal(theirs(ids).logits, as_a_stranger(base, adapter)(ids).logits)


def test_a_state_space_layer_is_adapted_as_far_as_peft_can(swept):
    adapts = swept.outcomes["nemotron_h"].figures["adapts"]

    assert "in_proj" in adapts and "PEFT cannot adapt: out_proj" in adapts


@pytest.mark.parametrize(("name", "table"), [("tied", "embed_tokens"), ("untied", "embed_in")])
def test_the_embeddings_and_the_output_layer_both_learn(swept, name, table):
    moved = [key for key, weight in adapter_of(swept, name).items() if weight.any()]

    assert any(key.endswith(f"{table}.lora_embedding_A") for key in moved)
    assert any(key.endswith("lora_B.weight") and ".layers." not in key for key in moved)


@pytest.mark.parametrize(("name", "layers"), [("experts", 3), ("projections", 2)])
def test_experts_learn_with_the_routers_loss_even_if_the_recipe_has_dropout(swept, name, layers):
    halves = [each for key, each in adapter_of(swept, name).items() if ".experts." in key]
    [step, *_] = json.loads((swept.folder / name / "output/history.json").read_text())

    assert len(halves) == layers * 4 and all(each.any() for each in halves)  # Two stacks each.
    assert step["router_loss"] > 0


def test_a_full_fine_tune_keeps_its_tower_as_it_was_and_its_processor(swept):
    base, export = swept.folder / "whole/base", swept.folder / "whole/export/model"
    before, after = (as_a_stranger(each).state_dict() for each in (base, export))
    moved = {name for name in before if not torch.equal(before[name], after[name])}

    assert moved and not any("visual" in name for name in moved)
    assert json.loads((export / "preprocessor_config.json").read_text()) == PROCESSOR


@pytest.mark.slow
@pytest.mark.skipif(len(gpus()) == 1, reason="two ranks need no GPU, or two")
def test_what_is_read_without_a_call_is_gathered_under_zero_3(home, tmp_path):
    nothing_kept = {"zero_optimization": {"stage3_param_persistence_threshold": 0}}
    train = {"processes": 2, "zero_stage": 3, "deepspeed": nothing_kept}
    sweep = Sweep(home, tmp_path)
    sweep.add("gemma4", lora={"rank": 0}, train=train)
    sweep.add("gpt_oss", lora={"modules": ["experts"]}, train=train)
    sweep.add(
        "nemotron_h", lora={"modules": ["all-linear", "embed_tokens", "lm_head"]}, train=train
    )

    assert {name: it.why for name, it in sweep.run(ranks=2).items() if it.kind != "right"} == {}


@pytest.mark.slow
@pytest.mark.parametrize("part", range(12))
def test_every_architecture_is_right_or_rightly_refused(home, tmp_path, part):
    sweep = Sweep(home, tmp_path)
    for name in sorted(CLASSES)[part::12]:
        sweep.add(name)
    outcomes = sweep.run()
    for name, outcome in outcomes.items():
        print(f"\n{name}\t{outcome.kind}\t{' '.join(outcome.why.split())[:200]}", end="")

    assert not {name: each.why for name, each in outcomes.items() if each.kind == "wrong"}
    assert {
        name for name, each in outcomes.items() if each.kind == "not buildable"
    } <= NOT_BUILDABLE
