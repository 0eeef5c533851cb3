"""Which champion `train.init_from: champion` means."""

import pytest

from sft_core.config.recipe import Request, resolve
from sft_core.pipeline.pins import pin_all
from tests.support.league import League
from tests.support.rows import graded, write_jsonl


@pytest.fixture
def league(tmp_path, model_folder):
    write_jsonl(tmp_path / "new.jsonl", graded(9, start=500))
    return League(tmp_path, model_folder(), write_jsonl(tmp_path / "a.jsonl", graded(100)))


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
