"""Which model a name means, and which champion `train.init_from: champion` continues from."""

from typing import get_args

import pytest

from sft_core.base.errors import BadInput
from sft_core.config.recipe import Request, resolve
from sft_core.pipeline.model_refs import ModelRef, RefKind
from sft_core.pipeline.pins import pin_all
from tests.support.league import League
from tests.support.rows import graded, write_jsonl


@pytest.fixture
def league(tmp_path, model_folder):
    write_jsonl(tmp_path / "new.jsonl", graded(9, start=500))
    return League(tmp_path, model_folder(), write_jsonl(tmp_path / "a.jsonl", graded(100)))


@pytest.mark.parametrize(
    ("text", "kind", "name"),
    [
        ("base", "base", ""),
        ("champion", "champion", ""),
        ("champion:/a/b.yaml", "champion of", "/a/b.yaml"),
        ("v12", "tag", "v12"),
        ("v2-1a2b3c4d", "tag", "v2-1a2b3c4d"),
        ("ba5e-1", "run", "ba5e-1"),
    ],
)
def test_a_name_is_of_one_kind_and_is_read_only_where_that_kind_is_taken(text, kind, name):
    others = set(get_args(RefKind)) - {kind}

    assert ModelRef.parse(text, *others, kind) == ModelRef(kind=kind, name=name)
    assert ModelRef.parse(text, *others) is None


def test_a_run_on_other_data_goes_on_from_the_recipes_champion_or_else_its_own(league, tmp_path):
    def trial(**data):
        overrides = {"train": {"init_from": "champion"}, "data": data}
        file, new = (str(tmp_path / name) for name in ("mine.yaml", "new.jsonl"))
        return resolve(Request(recipe=file, data=new, overrides=overrides))

    league.prepare()
    assert pin_all(league.home, trial()).start is None

    for league.track in (trial().track, "mine"):
        prepared = league.prepare()
        validation, _ = league.validate(prepared, league.train(prepared, 0.9))
        league.publisher.promote("run", validation)

        for resolved in (trial(), trial(tuning=0.2)):
            assert pin_all(league.home, resolved).start.model.revision == validation.candidate.id


def test_a_demo_on_other_data_goes_on_from_the_demos_champion():
    demo = resolve(Request(recipe="cot-verify", demo=True))
    trial = resolve(Request(recipe="cot-verify", demo=True, data="demo:statements"))

    assert demo.tracks_to_continue == (demo.track,)
    assert trial.tracks_to_continue == (demo.track, trial.track)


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
