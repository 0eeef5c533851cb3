"""`train.init_from: champion` continues from the champion, or says why it cannot."""

import pytest

from sft_core.base.errors import BadInput
from tests.support.league import League
from tests.support.rows import graded, write_jsonl


def test_a_champion_of_another_shape_is_refused_with_the_difference(tmp_path, model_folder):
    league = League(tmp_path, model_folder(), write_jsonl(tmp_path / "a.jsonl", graded(200)))
    champion = league.night(0.9, lora={"modules": ["q_proj", "v_proj"]}).candidate

    def start(model=None, **lora):
        settings = {"lora": {"modules": ["v_proj", "q_proj"], **lora}, "model": model or {}}
        return league.prepare(train={"init_from": "champion"}, **settings)["pin"].start

    assert start(dropout=0.2).model.revision == champion.id
    with pytest.raises(BadInput, match=r"lora\.rank changed from 256 to 8.*init_from=null"):
        start(rank=8)
    with pytest.raises(BadInput, match=r"model\.name changed"):
        start(model={"name": str(model_folder("llama3"))})
