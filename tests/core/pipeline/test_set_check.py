import pytest

from sft_core.base.errors import BadInput
from sft_core.evaluation.scoring import Evaluator
from sft_core.pipeline.steps.tokenize import check_sets
from tests.support.league import League
from tests.support.rows import graded, write_jsonl


@pytest.mark.slow
def test_a_set_that_only_the_champion_cannot_read_is_refused_before_training(
    tmp_path, model_folder
):
    write_jsonl(tmp_path / "rows.jsonl", graded(80))
    write_jsonl(tmp_path / "hard.jsonl", graded(4))
    league = League(tmp_path, model_folder(), tmp_path / "rows.jsonl")
    wordy = {"prompt_template": "Please think. " * 60 + "{{ question }} {{ solution }}"}
    assert league.night(1.0, data=wordy).decision.promoted
    terse = {"prompt_template": "{{ question }} {{ solution }}", "max_length": 200}
    prepared = league.prepare(data=terse, validation={"sets": {"hard": "hard.jsonl"}})

    with pytest.raises(BadInput, match=r"sets\.hard: the champion .*hard\.jsonl: longer than 200"):
        check_sets(
            Evaluator(league.home, league.recipe, league.do), league.track, prepared["download"]
        )


@pytest.mark.slow
def test_validation_uses_the_tokens_that_the_check_made(tmp_path, model_folder):
    write_jsonl(tmp_path / "rows.jsonl", graded(80))
    write_jsonl(tmp_path / "hard.jsonl", graded(4))
    sets = {"sets": {"hard": "hard.jsonl"}}
    league = League(tmp_path, model_folder(), tmp_path / "rows.jsonl", validation=sets)
    prepared, do, keys = league.prepare(), league.do, []
    prepared["download"]
    league.do = lambda work: keys.append(work.key) or do(work)
    check_sets(Evaluator(league.home, league.recipe, league.do), league.track, prepared["download"])
    checked, keys[:] = set(keys), []
    league.validate(prepared, league.train(prepared, 1.0))

    assert len(checked) == 2 and checked <= set(keys)
