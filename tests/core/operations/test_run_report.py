import shlex
from datetime import UTC, datetime

import pytest

from deployments.cli import app
from sft_core.commands import models
from sft_core.config.recipe import Request, resolve
from sft_core.operations.run_report import follow_ups
from sft_core.store.runs import Comparison, Decision, RunRecord


def record_of(request, verdict, against="champion"):
    comparison = Comparison(against=against, gain=0, bound=0, upper=0, needed=0)
    figures = {"reason": "", "metric": "accuracy", "groups": 30, "comparisons": [comparison]}
    gate = Decision(promoted=verdict == "promoted", verdict=verdict, **figures)
    options = {"started": datetime.now(UTC), "request": request.model_dump(), "gate": gate}
    return RunRecord(id="0123456789", recipe="chat", state="completed", **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"demo": True, "data": "it's $(mine) 😀.csv", "repo_id": "owner/name"},
        {"model": "owner/base", "data": ["a.csv", "b c.csv"]},
        {"overrides": {"name": "other", "data": {"path": 'say "no".csv', "max_rows": None}}},
    ],
)
def test_the_rollback_that_is_offered_reaches_the_runs_own_champion(options, monkeypatch):
    request = Request(recipe="chat", **options)
    *_, undo = follow_ups(record_of(request, "promoted")).values()
    monkeypatch.setattr("deployments.terminal.show_progress", lambda: None)
    monkeypatch.setattr("deployments.terminal.print_release", (asked := []).append)
    monkeypatch.setattr(models, "roll_back", resolve)
    app(shlex.split(undo)[1:], standalone_mode=False)

    assert asked == [resolve(request)]


def test_a_first_champion_cannot_be_undone_and_a_refused_model_can_be_promoted():
    request = Request(recipe="chat")

    assert list(follow_ups(record_of(request, "promoted", "base model"))) == ["To use it"]
    assert "sft promote 01234567" in follow_ups(record_of(request, "worse")).values()
