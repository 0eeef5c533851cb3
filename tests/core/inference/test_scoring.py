import pytest
import torch
from transformers import AutoModelForCausalLM

from sft_core.evaluation.evaluator import Evaluator
from sft_core.host.hardware import gpus
from sft_core.text.token_rows import TokenRows
from tests.support.models import own_losses
from tests.support.pipeline import Prepared, recipe_of
from tests.support.rows import graded, write_jsonl


def test_workers_that_share_the_rows_give_each_rows_own_scores(home, model_folder, tmp_path):
    settings = {
        "model": {"dtype": "float32"},
        "data": {"holdout": 0.5},
        "train": {"processes": len(gpus()) or 2},
        "validation": {"max_rows": 21},
    }
    data = write_jsonl(tmp_path / "rows.jsonl", graded(40))
    prepared = Prepared(home, recipe_of("cot-verify", model_folder(), data, **settings), True)
    holdout, outputs = prepared.tokenize.part("holdout"), prepared.done
    with (evaluator := Evaluator(home, prepared.recipe, prepared.do)).engines:
        scores = evaluator.scores(prepared.base, holdout)

    model, rows = AutoModelForCausalLM.from_pretrained(model_folder()), TokenRows(holdout.path)
    assert (outputs["score"].figures["path"], len(scores)) == ("tree", 21)
    for example in rows.stable_sample(21):
        got = scores.loc[rows.examples["id"][example]]
        with torch.no_grad():
            loss, *choices = (
                own_losses(model, each).sum().item()
                for each in rows.sequences(example) + rows.choices(example)
            )
        assert [got.loss, *-got.choices] == pytest.approx([loss, *choices], rel=1e-5)
        assert got.bytes == len(prepared.recipe.data.responses[got.label])
