"""Model folders, as other tools save them."""

import json
import shutil

import sentencepiece
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.pipeline import Prepared, previewed, recipe_of
from tests.support.rows import graded, write_jsonl
from tests.support.turns import TOOL, answer, user


def test_shards_may_have_any_name_that_the_index_gives(home, model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    (folder / "model.safetensors").unlink()
    model = AutoModelForCausalLM.from_pretrained(model_folder())
    model.save_pretrained(folder, max_shard_size="60KB")
    for shard in list(folder.glob("model-*")):
        shard.rename(folder / shard.name.replace("model-", "layers-"))
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"layers-'))
    data = write_jsonl(tmp_path / "a.jsonl", graded(40))
    recipe = recipe_of("cot-verify", folder, data, data={"holdout": 0.3})
    loaded = AutoModelForCausalLM.from_pretrained(Prepared(home, recipe, True).inputs.weights.path)

    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)


def test_a_sentencepiece_model_alone_gives_its_own_ids(home, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["hello world, the answer is good"] * 9),
        model_prefix=str(tmp_path / "tokenizer"),
        vocab_size=290,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    data = write_jsonl(tmp_path / "data/a.jsonl", [{"text": "the world is good"}])
    [row] = previewed(home, recipe_of("chat", tmp_path, data))
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))

    assert row.sequences[0].ids == own.encode("the world is good", add_bos=True, add_eos=True)


def test_an_edited_template_in_the_models_subfolder_is_the_one_used(home, model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    (template := folder / "additional_chat_templates/tool_use.jinja").parent.mkdir()
    row = {"messages": [user("hello"), answer("world")], "tools": [TOOL]}
    recipe = recipe_of("chat", folder, write_jsonl(tmp_path / "a.jsonl", [row]))

    for word in ("first", "second"):
        template.write_text(word + (folder / "chat_template.jinja").read_text())
        [shown] = previewed(home, recipe)
        assert AutoTokenizer.from_pretrained(folder).decode(shown.sequences[0].ids).startswith(word)
