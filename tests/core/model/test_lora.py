import pytest
import torch
from peft import get_peft_model

from sft_core.base.errors import BadInput
from sft_core.config.settings import LoraSettings
from sft_core.memory.skeleton import skeleton
from sft_core.model.lora import Targets
from sft_core.store.contents import list_contents
from sft_core.training import checkpoints
from sft_core.training.adapters import load_adapter
from sft_core.training.eight_bit import split_groups
from tests.support.full_size import saved_config
from tests.support.models import tiny_gemma3, tiny_model

ALL_LINEAR = LoraSettings(rank=2)


def adapted(model, text_only=True):
    return get_peft_model(model, Targets(ALL_LINEAR, model, text_only).config())


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_it_says_that_experts_are_not_adapted(architecture):
    model = tiny_model(architecture)
    said = Targets(ALL_LINEAR, model).describe()
    layers = adapted(model).targeted_module_names

    assert f"k_proj, o_proj, q_proj, v_proj: {len(layers)} layers" in said
    assert "does not adapt the experts" in said and not any("mlp" in name for name in layers)
    assert "experts" not in Targets(ALL_LINEAR, tiny_model("llama")).describe()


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
    released = checkpoints.Seal(
        step=1, layout=layout, totals=checkpoints.Totals(), files=list_contents(folder)
    ).model_dump_json(exclude={"text_only"})
    (folder / "seal.json").write_text(released)
    assert not checkpoints.newest_intact(tmp_path, layout).text_only

    checkpoints.finish(tmp_path, 1, layout, checkpoints.Totals())
    assert checkpoints.newest_intact(tmp_path, layout).text_only


@pytest.mark.parametrize(("shards", "count"), [(1, 4), (2, 2), (4, 1)])
def test_no_shard_of_the_7b_is_past_an_int32(tmp_path, shards, count):
    parameters = list(skeleton(saved_config(tmp_path, "7b"), "bfloat16").parameters())
    groups = split_groups([{"params": parameters, "weight_decay": 0.1}], shards)

    assert [id(each) for group in groups for each in group["params"]] == list(map(id, parameters))
    assert [group["weight_decay"] for group in groups] == [0.1] * count
    assert all(sum(p.numel() for p in group["params"]) / shards < 2**31 for group in groups)


def test_a_single_tensor_past_an_int32_is_refused():
    with pytest.raises(BadInput, match=r"train\.adam_8bit"):
        split_groups([{"params": [torch.empty(2**31, device="meta")]}], shards=1)
