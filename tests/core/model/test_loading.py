"""A model is loaded whole or not at all. The libraries would fill the gaps, and only warn."""

import shutil

import numpy as np
import pytest
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from sft_core.base.errors import BadInput, Failure
from sft_core.model.loading import load_model
from sft_core.model.lora import add_adapter
from sft_core.model.paths import choose_path
from sft_core.model.spec import numerics_for, runtime_for
from tests.support.pipeline import recipe_of
from tests.support.sweep import save_base


def loaded(home, folder):
    recipe = recipe_of("chat", folder, "rows.jsonl", model={"dtype": "float32"})
    return load_model(folder, numerics_for(recipe), runtime_for(home, recipe))


def test_a_checkpoint_without_its_output_layer_is_refused(home, model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")

    with pytest.raises(BadInput, match=r"files lack 'lm_head\.weight'"):
        loaded(home, folder)


def test_an_adapter_whose_weights_match_no_layer_is_refused(home, model_folder, tmp_path):
    config = LoraConfig(target_modules=["q_proj"])
    get_peft_model(loaded(home, model_folder()), config).save_pretrained(tmp_path)
    weights = load_file(file := tmp_path / "adapter_model.safetensors")
    save_file({name.replace(".layers.", ".blocks."): it for name, it in weights.items()}, file)

    with pytest.raises(Failure, match="missing adapter keys"):
        add_adapter(loaded(home, model_folder()), tmp_path)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_attention_is_chosen_for_the_text_whatever_a_tower_supports(home, tmp_path, attention):
    recipe = recipe_of("chat", tmp_path, "rows.jsonl", model={"attention": attention})
    base = save_base("gemma4", tmp_path)
    model = load_model(base, numerics_for(recipe), runtime_for(home, recipe))
    path, _ = choose_path(model, np.arange(1, 99), 99, wanted=True)
    path.close()

    assert (path.name, model.config.text_config._attn_implementation) == ("tree", attention)
