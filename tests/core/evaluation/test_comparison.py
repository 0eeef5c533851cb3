"""Who a model is compared with and on which rows, as validation and publishing wire it."""

import logging

import pandas as pd
import pytest

from sft_core.base.errors import Failure
from sft_core.evaluation.gate import held_out_keys, warn_of_few_groups
from sft_core.release.publish import ChampionMoved
from sft_core.store.champions import champion_folder
from sft_core.store.gc import collect_garbage
from sft_core.text.token_rows import TokenRows
from tests.support.league import League
from tests.support.rows import graded, write_jsonl

HINTED = "{{ question }} {{ hint }} {{ solution }}"


def rows(**columns):
    return [
        row | {name: value(number // 2) for name, value in columns.items()}
        for number, row in enumerate(graded(1200))
    ]


@pytest.fixture
def league(tmp_path, model_folder):
    data = write_jsonl(
        tmp_path / "rows.jsonl", rows(topic=lambda n: n // 2, hint=lambda n: "think")
    )
    return League(tmp_path, model_folder(), data)


def test_the_anchor_stops_a_slow_decline_and_moves_up_with_a_better_model(league):
    lenient = {"gate": {"tolerance": 0.05}}
    first, *later = (league.night(each, **lenient) for each in (0.9, 0.88, 0.86))
    held_back = later[-1].decision

    assert [each.decision.promoted for each in later] == [True, False]
    assert [each.bound > each.needed for each in held_back.comparisons] == [True, False]
    assert "over the anchor" in held_back.reason
    assert league.champions.anchor.id == first.candidate.id
    assert league.night(0.95, **lenient).candidate.id == league.champions.anchor.id


def foretell(league):
    found = league.found
    warn_of_few_groups(
        league.recipe, found.held_out.objective, held_out_keys(found.table.rows.path)
    )


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"validation": {"max_rows": 40}}, "raise validation.max_rows"),
        ({"validation": {"max_rows": 160}}, "raise validation.max_rows"),
        ({"validation": {"max_rows": 999}, "data": {"holdout": 0.05}}, "raise data.holdout"),
    ],
)
def test_too_few_groups_are_foretold_with_the_setting_that_gives_more(
    league, caplog, monkeypatch, settings, remedy
):
    monkeypatch.setattr(logging.getLogger("sft_core"), "propagate", True)  # A run turns it off.
    league.night(0.9)
    foretell(league)
    assert not caplog.text

    decision = league.night(0.9, **settings).decision
    foretell(league)

    assert decision.verdict == "inconclusive" and remedy in decision.reason.lower()
    assert f"judge on {decision.groups} groups" in caplog.text and remedy in caplog.text


@pytest.mark.parametrize("notes_row_ids", [True, False])
@pytest.mark.parametrize(
    ("then", "now"), [("topic", None), pytest.param(None, "topic", marks=pytest.mark.slow)]
)
def test_no_model_is_judged_on_a_row_that_it_was_trained_on(league, then, now, notes_row_ids):
    league.notes_row_ids = notes_row_ids
    trained = TokenRows(
        league.prepare(data={"group_by": then})["tokenize"].folder / "train"
    ).examples
    league.night(0.8, data={"group_by": then})
    league.night(0.9, data={"group_by": now})
    held_out = pd.read_parquet(league.found.table.rows.path)
    seen = held_out.id.isin(trained["id"])

    assert league.found.left_out == seen.sum() > 100
    assert set(league.found.held_out.ours.index) == set(held_out.id[~seen])


def test_once_the_old_grouping_is_gone_rows_are_known_by_their_ids_or_it_says_why_not(league):
    league.night(0.8, data={"group_by": "topic"})
    write_jsonl(league.home.root.parent / "rows.jsonl", rows())
    league.night(0.9)
    assert league.found.left_out > 100

    league.publisher.roll_back()
    champion = league.champions.current
    (champion_folder(league.home, "mine", champion.id) / "rows.npy").unlink()
    files = {name: each for name, each in champion.files.items() if name != "rows.npy"}
    list_file = league.home.champions("mine") / "champions.json"
    league.champions.but(history=(champion.but(files=files),)).save(list_file)
    with pytest.raises(Failure, match="group_by=topic, which the data no longer has"):
        league.night(0.9)


def test_a_champion_gets_the_columns_of_its_own_prompt(league):
    league.night(0.8, data={"prompt_template": HINTED})
    decision = league.night(0.9).decision

    assert decision.promoted and decision.comparisons[0].against == "champion"
    assert decision.gain == pytest.approx(0.1, abs=0.01) and league.found.left_out == 0


def test_a_rollback_and_gc_during_validation_leave_it_the_restored_champion_to_beat(league):
    first = league.night(0.7).candidate
    withdrawn = league.night(0.95).candidate
    league.before_scoring = lambda: (league.publisher.roll_back(), collect_garbage(league.home))
    validation = league.night(0.8)

    assert (validation.against, validation.decision.verdict) == (first.id, "promoted")
    collect_garbage(league.home)
    assert not champion_folder(league.home, "mine", withdrawn.id).exists()


def test_a_model_is_not_promoted_over_a_champion_that_it_has_not_faced(league):
    league.night(0.7)
    prepared = league.prepare()
    middling, _ = league.validate(prepared, trained := league.train(prepared, 0.8))
    strong = league.night(0.95).candidate
    with pytest.raises(ChampionMoved):
        league.publisher.promote("run", middling)

    assert middling.decision.promoted and league.champions.current.id == strong.id
    assert league.validate(prepared, trained)[0].decision.verdict == "worse"


def test_the_next_night_does_not_undo_a_rollback(league):
    league.night(0.7)
    prepared = league.prepare(train={"seed": 1})
    trained = league.train(prepared, 0.9)
    league.publisher.promote("run", league.validate(prepared, trained)[0])
    league.publisher.roll_back()

    decision = league.validate(prepared, trained)[0].decision
    assert (decision.verdict, decision.promoted) == ("rolled-back", False)


def test_a_model_that_went_on_from_a_withdrawn_one_is_refused(league):
    league.night(0.7)
    league.night(0.8)
    prepared = league.prepare(train={"init_from": "champion", "seed": 1})
    trained = league.train(prepared, 0.9)
    assert league.validate(prepared, trained)[0].decision.promoted

    league.publisher.roll_back()
    decision = league.validate(prepared, trained)[0].decision
    assert decision.verdict == "rolled-back" and "went on from" in decision.reason


def test_a_champion_that_a_rollback_restores_no_longer_counts_as_withdrawn(league):
    first, second = league.night(0.7), league.night(0.8)
    league.publisher.promote("run", first.but(decision=first.decision.but(verdict="forced")))
    league.publisher.roll_back()
    league.publisher.roll_back()

    assert league.champions.current.id == first.candidate.id
    assert league.champions.rolled_back == (second.candidate.id,)
