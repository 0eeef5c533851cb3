import re
from contextlib import closing

import numpy as np
import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from sft_core.base.errors import BadInput
from sft_core.config.settings import LoraSettings
from sft_core.model import output_layer
from sft_core.model.layers import adapted_layers, trainable
from sft_core.model.loading import build_meta_model
from sft_core.model.lora import Targets, save_renamed
from sft_core.model.paths import PlainPath, TreePath
from sft_core.store.outputs import list_contents
from sft_core.text.token_rows import Tokens
from sft_core.training import checkpoints
from sft_core.training.job import settings_for
from sft_core.training.trainer import split_groups
from sft_core.training.worker import load_adapter
from tests.support.architectures import CAUSAL, CLASSES, tiny
from tests.support.full_size import saved_config
from tests.support.models import own_losses, tiny_gemma3, tiny_model
from tests.support.pipeline import recipe_of
from tests.support.sweep import as_a_stranger

ALL_LINEAR = LoraSettings(rank=2)


def adapted(model, text_only=True, **settings):
    targets = Targets(ALL_LINEAR.but(**settings), model, text_only)
    with targets.adapting():
        adapted = get_peft_model(model, targets.config())
    adapted.said = targets.describe()
    return adapted


def with_random_update(model):
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_it_says_that_experts_are_not_adapted(architecture):
    model = adapted(tiny_model(architecture))
    said, layers = model.said, model.targeted_module_names

    assert f"k_proj, o_proj, q_proj, v_proj: {len(layers)} layers" in said
    assert "does not adapt the experts" in said and not any("mlp" in name for name in layers)
    assert "experts" not in adapted(tiny_model("llama")).said


def test_it_says_so_where_peft_takes_the_linear_layers_names_to_the_experts():
    model = adapted(tiny("deepseek_v3"), dropout=0.1)
    drops = {name for name, each in model.named_modules() if getattr(each, "p", 0) == 0.1}

    assert model.targeted_parameter_names and "the experts:" in model.said
    assert len(drops) == len(model.targeted_module_names)


@pytest.mark.parametrize(
    ("architecture", "modules", "extras"),
    [
        ("qwen3_moe", ["all-linear"], None),
        ("qwen3_moe", ["q_proj", "v_proj"], None),
        ("llama", ["gate_proj", "up_proj", "down_proj", "experts"], None),
        ("qwen3_moe", ["q_proj", "experts"], ("experts",)),
        ("qwen3_moe", ["q_proj", "mlp.experts.down_proj"], ("experts",)),
        ("gpt_oss", ["gate_up_proj"], ("experts",)),
        ("llama", ["q_proj", "lm_head"], ("embeddings",)),
        ("gpt2", ["wte"], ("embeddings",)),
    ],
)
def test_a_trainings_key_changes_only_where_the_releases_left_out_what_it_names(
    tmp_path, architecture, modules, extras
):
    (model := tiny_model(architecture)).config.save_pretrained(tmp_path)
    recipe = recipe_of("cot-verify", tmp_path, "rows.jsonl", lora={"modules": modules})
    layers = adapted_layers(adapted(model, modules=tuple(modules))).items()

    assert settings_for(recipe, tmp_path).lora_extras == extras
    assert any(re.search("experts|lm_head|wte", name) for name, _ in layers) == bool(extras)


@pytest.mark.parametrize(
    ("model_type", "name", "what"),
    [
        ("dbrx", "experts", "the experts"),  # They are slices of one matrix.
        ("mistral_large4", "experts", "the experts"),  # It would not load them again.
        ("dory", "lm_head", "lm_head"),  # It scales each logit.
        ("inkling_text", "embed_tokens", "model.embed_tokens"),  # It has a norm inside.
    ],
)
def test_what_peft_would_adapt_wrongly_is_refused(model_type, name, what):
    with pytest.raises(BadInput, match=f"cannot adapt {what}"):
        adapted(tiny(model_type), modules=("all-linear", name))


@pytest.mark.parametrize("kind", [TreePath, PlainPath])
@pytest.mark.parametrize(("architecture", "tied"), [("gemma2", True), ("llama", False)])
def test_an_adapted_output_layer_has_pefts_losses_and_gradients(
    monkeypatch, kind, architecture, tied
):
    monkeypatch.setattr(output_layer, "CPU_CHUNK_LOGITS", 3 * 64)
    base = tiny_model(architecture, tie_word_embeddings=tied)
    model = with_random_update(adapted(base, modules=("q_proj", "embed_tokens", "lm_head")))
    ids = [[3, 4, 5, 6, 7, 8], [3, 4, 5, 9, 2], [3, 4, 5, 6, 7, 8], [1, 2, 3]]
    rows = [Tokens.spanning(np.array(each, np.int32), [(2, len(each))]) for each in ids]
    weights, expected = list(trainable(model).values()), [own_losses(model, row) for row in rows]
    gradients = torch.autograd.grad(torch.cat(expected).sum(), weights)

    with closing(kind(base)) as path:
        ours = torch.autograd.grad(path.summed_loss(rows), weights)
        losses = torch.from_numpy(np.concatenate(path.losses(rows, in_float32=True)))
    torch.testing.assert_close(ours, gradients, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(losses, torch.cat(expected), atol=1e-5, rtol=0)


def test_training_goes_on_from_a_released_adapter_of_a_text_only_class(tmp_path):
    tiny("qwen3_5_moe").save_pretrained(base := tmp_path / "base")
    released = with_random_update(adapted(AutoModelForCausalLM.from_pretrained(base)))
    released.save_pretrained(tmp_path)
    today = adapted(as_a_stranger(base), modules=("all-linear", "experts", "lm_head"))
    load_adapter(today, tmp_path)
    ids = torch.arange(9)[None]

    torch.testing.assert_close(today(input_ids=ids).logits, released(input_ids=ids).logits)


def test_training_goes_on_from_a_released_adapter_that_covers_the_vision_tower(tmp_path):
    released, today = adapted(tiny_gemma3(), text_only=False), adapted(tiny_gemma3())
    assert any("vision_tower" in name for name in released.targeted_module_names)
    for name, parameter in released.named_parameters():
        if "lora_B" in name and "language_model" in name:
            torch.nn.init.normal_(parameter)
    released.save_pretrained(tmp_path)
    load_adapter(today, tmp_path)
    ids = torch.arange(9)[None]

    torch.testing.assert_close(today(input_ids=ids).logits, released(input_ids=ids).logits)


def test_a_released_checkpoint_is_resumed_with_the_layers_that_it_had(tmp_path):
    layout, folder = checkpoints.Layout(processes=1, zero_stage=2), tmp_path / "checkpoint-1"
    folder.mkdir()
    released = checkpoints.CheckpointManifest(
        step=1, layout=layout, totals=checkpoints.Totals(), files=list_contents(folder)
    ).model_dump_json(exclude={"text_only", "own_class"})
    (folder / "seal.json").write_text(released)
    assert not checkpoints.newest_intact(tmp_path, layout).text_only

    checkpoints.finish(tmp_path, 1, layout, checkpoints.Totals())
    assert checkpoints.newest_intact(tmp_path, layout).text_only


@pytest.mark.parametrize(("shards", "count"), [(1, 4), (2, 2), (4, 1)])
def test_no_shard_of_the_7b_is_past_an_int32(tmp_path, shards, count):
    parameters = list(build_meta_model(saved_config(tmp_path, "7b"), "bfloat16").parameters())
    groups = split_groups([{"params": parameters, "weight_decay": 0.1}], shards)

    assert [id(each) for group in groups for each in group["params"]] == list(map(id, parameters))
    assert [group["weight_decay"] for group in groups] == [0.1] * count
    assert all(sum(p.numel() for p in group["params"]) / shards < 2**31 for group in groups)


def test_a_single_tensor_past_an_int32_is_refused():
    with pytest.raises(BadInput, match=r"train\.adam_8bit"):
        split_groups([{"params": [torch.empty(2**31, device="meta")]}], shards=1)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [k for k, it in CAUSAL.items() if CLASSES[k] != it])
def test_every_text_only_class_gives_the_same_adapter_as_the_bases_own(tmp_path, model_type):
    tiny(model_type).save_pretrained(base := tmp_path / "base")
    pair, ids = [], torch.arange(1, 20)[None]
    text_only, told = AutoModelForCausalLM.from_pretrained(base, output_loading_info=True)
    if told["missing_keys"]:
        pytest.skip("its text-only class does not load the checkpoint")
    for model in (text_only, as_a_stranger(base)):
        torch.manual_seed(0)
        pair.append(with_random_update(adapted(model)))
    released, today = pair
    released.save_pretrained(tmp_path)
    (renamed := tmp_path / "renamed").mkdir()

    assert save_renamed(as_a_stranger(base), tmp_path, renamed)
    for model in (today, as_a_stranger(base, renamed)):
        torch.testing.assert_close(model(input_ids=ids).logits, released(input_ids=ids).logits)
