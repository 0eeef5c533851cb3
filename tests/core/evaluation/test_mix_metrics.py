"""Validating a model that is trained on rows with a label and rows without."""

import pytest

from sft_core.base.errors import BadInput
from sft_core.evaluation import evaluate
from sft_core.evaluation.gate import check_names, held_out_keys
from sft_core.evaluation.metric_tables import decision_summary, slice_tables
from sft_core.reports import markdown
from tests.support.league import League
from tests.support.rows import graded, write_jsonl


@pytest.fixture
def league(tmp_path, model_folder):
    worked = [{"prompt": f"hello {n}", "response": "world"} for n in range(100)]
    sources = {
        "worked": {"path": str(write_jsonl(tmp_path / "worked.jsonl", worked)), "verdict": False},
        "graded": {"path": str(write_jsonl(tmp_path / "graded.jsonl", graded(100))), "weight": 2},
    }
    return League(tmp_path, model_folder(), {"sources": sources})


def test_the_gate_judges_the_labelled_rows_and_the_others_have_their_own_metrics(league):
    found = league.night(0.9, validation={"max_rows": 80})
    by_source = {each.value: each for each in found.slices}

    assert found.decision.promoted and (found.decision.metric, found.decision.groups) == (
        "accuracy",
        40,
    )
    assert (found.metrics["loss"], found.metrics["plain.loss"]) == (1, 2)
    assert found.candidate.form.kind == "graded"
    assert (
        by_source["graded"].rows == 80
        and by_source["graded"].metrics["accuracy"] == found.metrics["accuracy"]
    )
    assert by_source["worked"].rows > 30 and "accuracy" not in by_source["worked"].metrics
    assert "Held-out rows without a label" in markdown.render(
        decision_summary(found.decision, found.metrics, found.reference)
    )
    shown = markdown.render(slice_tables(found.slices, "accuracy", "Base"), level=3)
    accuracy, loss = shown.split("### Loss per byte by source")
    assert (
        "` graded ` | 80 |" in accuracy and "` worked ` |" in loss and "| 2.000 | 2.000 |" in loss
    )


def test_if_a_model_has_seen_every_labelled_row_the_gate_judges_the_others(league, monkeypatch):
    monkeypatch.setattr(evaluate, "trained_on", lambda *arguments: arguments[3].label >= 0)
    found = league.night(0.9)

    assert found.decision.metric == "loss_per_byte" and found.decision.groups > 30
    assert "loss_per_byte" in found.metrics and "accuracy" not in found.metrics


def test_a_limit_guards_the_rows_without_a_label(league):
    assert league.night(0.9, gate={"max": {"plain.loss": 1.5}}).decision.verdict == "out-of-limits"
    keys = held_out_keys(league.found.table.rows.path)
    check_names(league.recipe, keys)
    with pytest.raises(BadInput, match=r"plain\.loss is not a metric"):
        check_names(league.recipe, keys[keys.label >= 0])


def test_a_champion_with_another_prompt_reads_every_source_its_own_way(league):
    league.night(0.9)
    found = league.night(
        0.9, data={"strip_thinking": True, "prompt_template": "{{ solution }}{{ question }}"}
    )

    assert found.against and league.found.left_out == 0
    assert {each.value for each in found.slices} == {"worked", "graded"}
