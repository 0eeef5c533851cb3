"""Which objective a recipe gets, and what `sft plan` says of it."""

import json

import pytest

import sft
from sft_core.base.errors import BadInput
from sft_core.config.recipe import Request
from sft_core.model.folder import ExportMetadata
from sft_core.pipeline.lazy_steps import LazySteps
from sft_core.pipeline.plan import plan
from sft_core.pipeline.tracks import resolve_in
from sft_core.store import Home
from tests.support.lab import Lab
from tests.support.rows import graded, write_jsonl

ROWS = {
    "verifier": graded(60),
    "classifier": [{"statement": f"Question {n}", "label": n % 2} for n in range(120)],
    "chat": [{"prompt": f"Question {n}", "response": "hello"} for n in range(120)],
}


@pytest.fixture
def planned(tmp_path, model_folder, monkeypatch):
    monkeypatch.setattr("sft_core.pipeline.plan.planned_memory", lambda *_: None)  # It is slow.

    def planned(rows, read=True, **settings):
        home, file = Home(tmp_path / "home"), tmp_path / "mine.yaml"
        data = {"path": str(write_jsonl(tmp_path / "rows.jsonl", ROWS[rows]))}
        own = {"model": {"name": str(model_folder())}, "data": data, **settings}
        file.write_text(json.dumps(own))
        resolved = resolve_in(home, Request(recipe=str(file)))
        if read:
            LazySteps(home, resolved, lambda work: work.do(home), until="balance")["balance"]
        found = plan(home, resolved)
        return found.objective, found.objective_from

    return planned


@pytest.mark.parametrize("name", ROWS)
def test_the_rows_decide_and_a_name_must_agree_with_them(planned, name):
    assert planned(name, read=False) == ("chat", "settings")
    assert planned(name) == planned(name, objective=name) == (name, "rows")
    for other in ROWS.keys() - {name}:
        with pytest.raises(BadInput, match=f"objective: {other} needs .* a {name} model"):
            planned(name, objective=other)


def test_a_misspelt_name_is_refused_before_any_row_is_read(planned):
    with pytest.raises(BadInput, match="Did you mean verifier"):
        planned("verifier", read=False, objective="verifer")


@pytest.mark.parametrize("name", ["classifier", "chat"])
def test_a_named_objective_measures_its_base_model_and_stays_with_an_export(
    tmp_path, model_folder, name
):
    settings = {"data": {"verdict": False, "balance": "none"}, "train": {"max_steps": 1}}
    with Lab(tmp_path, model_folder(), ROWS[name], objective=name, **settings) as lab:
        lab.run()
        base = sft.evaluate(lab.recipe, base=True)

    assert base.metrics == pytest.approx(lab.validation.reference)
    assert ExportMetadata.of(lab.validation.candidate).settings()["objective"] == name
