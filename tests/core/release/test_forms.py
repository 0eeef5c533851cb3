"""A release in each form and for each kind of row, checked by plain transformers and PEFT."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import sft
from sft_core.base.errors import Failure
from sft_core.base.frozen import Frozen
from sft_core.evaluation.validation import ReferenceLoss, ReferenceLosses
from sft_core.inference.jobs import merged
from sft_core.inference.replicas import Replicas
from sft_core.model.spec import ModelSpec, numerics_for
from sft_core.release.card import usage_example
from sft_core.release.export import export, export_check_work
from sft_core.store.outputs import Work, list_contents, part_of
from tests.support.engines import children_in_process
from tests.support.models import save_model
from tests.support.pipeline import Prepared, recipe_of
from tests.support.rows import graded, write_jsonl
from tests.support.tokenizers import tokenizer_for

ROWS = {
    "graded": graded(60),
    "statement": [{"statement": f"Is {n} even?", "label": n % 2 == 0} for n in range(99)],
    "pair": [{"prompt": f"hello {n}", "response": "world"} for n in range(99)],
    "text": [{"text": f"hello {n} world"} for n in range(99)],
    "verdict": [{"prompt": f"Is {n} odd?", "response": ("no", "yes")[n % 2]} for n in range(99)],
}


@pytest.fixture
def adapted(home, tmp_path):
    """A candidate whose adapter is random in place of trained, and the same model in memory."""

    def build(recipe, rows, template, dtype="float32", **config):
        base = save_model(tmp_path / "base", "llama", tokenizer_for(template), **config)
        data = write_jsonl(tmp_path / "rows.jsonl", ROWS[rows])
        settings = {"model": {"dtype": dtype}, "lora": {"rank": 4}, "data": {"holdout": 0.3}}
        prepared = Prepared(home, recipe_of(recipe, base, data, **settings), True)
        lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora).eval()

        def save(_settings, output):
            model.save_pretrained(output / "model")
            (output / "groups.npy").touch()
            return {}

        trained = Work("train", str(tmp_path), save, Frozen()).do(home)
        found = prepared.candidate(trained)
        export(tmp_path / "export", found)
        return found, model

    return build


def test_a_merged_model_with_tied_embeddings_has_the_logits_of_base_plus_adapter(home, adapted):
    model, expected = adapted("cot-verify", "graded", "qwen2_5", tie_word_embeddings=True)
    with Replicas() as replicas:
        spec = ModelSpec.of(home, model.recipe, model)
        folder = merged(replicas, model, spec, lambda work: work.do(home)).path
    loaded, ids = AutoModelForCausalLM.from_pretrained(folder), torch.arange(40)[None]

    assert not list(folder.glob("adapter*"))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    torch.testing.assert_close(loaded(ids).logits, expected(ids).logits, atol=1e-4, rtol=0)
    with expected.disable_adapter():
        assert (loaded(ids).logits - expected(ids).logits).abs().max() > 0.1


def test_an_export_that_is_not_the_validated_model_is_caught(home, adapted, tmp_path):
    model, _ = adapted("cot-verify", "graded", "qwen2_5")
    row, folder = ReferenceLoss(ids=[[5, 6, 7]], targets=[[2]], loss=0.01), tmp_path / "export"
    ReferenceLosses(numerics=numerics_for(model.recipe), rows=[row]).save(folder / "witnesses.json")
    parts = (part_of(folder, list_contents(folder), name) for name in ("model", "witnesses.json"))

    with (
        Replicas() as replicas,
        pytest.raises(Failure, match=r"found 0\.0100\. Nothing was uploaded"),
    ):
        export_check_work(replicas, model, ModelSpec.of(home, model.recipe, model), *parts).do(home)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "rows", "template"),
    [
        ("cot-verify", "graded", "deepseek_r1_distill"),
        ("cot-verify", "graded", "qwen3"),
        ("cot-verify", "graded", "mistral"),
        ("cot-verify", "graded", None),
        ("cot-verify", "verdict", "gemma"),
        ("quirky", "statement", "qwen2_5"),
        ("chat", "pair", "llama3"),
        ("chat", "pair", None),
        ("chat", "text", "qwen3"),
    ],
)
def test_the_cards_example_answers_as_predict_does(home, adapted, tmp_path, recipe, rows, template):
    model, _ = adapted(recipe, rows, template)
    names = {"print": (prints := []).append}
    exec(usage_example(model, model.tokenizer.path, str(tmp_path / "export/model"), True), names)
    [printed] = prints
    with children_in_process():
        [answer] = sft.predict(tmp_path / "export/model", [names["row"]])

    if recipe == "chat":
        assert answer["response"] == printed
    else:
        assert answer["probabilities"] == pytest.approx(printed, rel=1e-3)


def test_the_cards_example_takes_a_bfloat16_verdict_in_float32(adapted, tmp_path):
    model, _ = adapted("cot-verify", "graded", "qwen2_5", "bfloat16")
    names = {"print": (prints := []).append}
    exec(usage_example(model, model.tokenizer.path, str(tmp_path / "export/model"), True), names)
    with children_in_process():
        [answer] = sft.predict(tmp_path / "export/model", [names["row"]])

    assert names["model"](torch.tensor([[1]])).logits.dtype == torch.float32
    assert [answer["probabilities"]] == [pytest.approx(each, abs=0.01) for each in prints]
