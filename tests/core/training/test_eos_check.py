"""Rows of an output layer that were never trained, in real models and in random ones."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from sft_core.base.errors import BadInput
from sft_core.text.token_rows import TokenRows
from sft_core.training.worker import check_eos_is_trained, is_untrained
from tests.support.models import tiny_model
from tests.support.pipeline import Prepared, recipe_of
from tests.support.rows import graded, write_jsonl
from tests.support.tokenizers import SMOL


def untrained(model, *tokens):
    weight = model.get_output_embeddings().weight.detach()
    return [is_untrained(weight, each, model.config.initializer_range) for each in tokens]


@pytest.mark.parametrize("from_the_mean", [True, False])
@pytest.mark.parametrize(
    ("name", "end"), [(SMOL, 2), pytest.param("EleutherAI/pythia-160m", 0, marks=pytest.mark.slow)]
)
def test_a_real_models_end_token_passes_and_a_new_or_unused_one_does_not(name, end, from_the_mean):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    size, unused = model.config.vocab_size, 9 if name == SMOL else 50_300
    model.resize_token_embeddings(size + 1, mean_resizing=from_the_mean)

    assert untrained(model, end, unused, size) == [False, True, True]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox"])
def test_in_a_random_model_no_row_stands_out(architecture):
    assert not any(untrained(tiny_model(architecture, 450), *range(450)))


def test_a_chat_lora_is_refused_and_a_verifier_is_not(home, model_folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(model_folder())

    def check(recipe, rows):
        data = write_jsonl(tmp_path / f"{recipe}.jsonl", rows)
        prepared = Prepared(home, recipe_of(recipe, model_folder(), data, data={"holdout": 0.3}))
        tokens = TokenRows(prepared.tokenize.folder / "train")
        model.lm_head.weight.data[tokens.sequences(0)[0].ids[-1]] = 0
        check_eos_is_trained(model, tokens, prepared.inputs.tokenizer.path)

    check("cot-verify", graded(40))
    with pytest.raises(BadInput, match=r"never trained on <\|im_end\|>.*lora\.rank=0"):
        check("chat", [{"prompt": str(n), "response": "hello"} for n in range(40)])
