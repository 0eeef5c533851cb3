"""`sft eval --on`, with real weights."""

import csv
import json
import math

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

import sft
from sft_core.inference.engine import Engine
from tests.support.lab import Lab
from tests.support.rows import graded, public_file, write_jsonl
from tests.support.verifiers import worded


@pytest.fixture(scope="module")
def lab(tmp_path_factory, model_folder):
    with Lab(tmp_path_factory.mktemp("eval"), model_folder(), graded(100)) as lab:
        lab.champion, lab.weak = lab.run(promote=True), lab.run(train={"max_steps": 2})
        lab.champions = (lab.home.champions("mine") / "champions.json").read_bytes()
        rows = [row | {"n": n % 3, "kind": "ab"[n % 2]} for n, row in enumerate(worded(40))]
        lab.new = write_jsonl(lab.folder / "new.jsonl", rows)
        yield lab


def assert_scikit_learn_agrees(metrics, rows):
    assert metrics["accuracy"] == pytest.approx(
        sk.balanced_accuracy_score(rows.label, rows.prediction)
    )
    assert metrics["auroc"] == pytest.approx(sk.roc_auc_score(rows.label, rows.score))
    assert metrics["brier"] == pytest.approx(sk.brier_score_loss(rows.label, rows.score))
    assert metrics["recall_0"] == pytest.approx(
        sk.recall_score(rows.label, rows.prediction, pos_label=0)
    )
    assert metrics["loss"] == pytest.approx(rows.loss.sum() / rows.tokens.sum())


@pytest.mark.parametrize("public", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_scikit_learn_gets_the_metrics_from_the_rows_and_another_slice_loads_no_model(
    lab, tmp_path, monkeypatch, public
):
    file, by = (public_file("gsm8k_graded.jsonl"), "solver") if public else (lab.new, "kind")
    whole = sft.evaluate(lab.recipe, on=file, rows=tmp_path / "rows.jsonl")
    monkeypatch.setattr(Engine, "use", None)
    sliced = sft.evaluate(lab.recipe, on=file, by=by)
    rows = pd.read_json(tmp_path / "rows.jsonl", lines=True, precise_float=True)

    assert whole.rows == len(rows) > 100
    assert whole.rows + sum(whole.left_out.values()) == len(file.read_bytes().splitlines())
    assert (whole.against, whole.gate, whole.metrics) == (None, None, sliced.metrics)
    assert_scikit_learn_agrees(whole.metrics, rows)
    assert [each.value for each in sliced.slices] == sorted(set(rows[by]))
    for each in sliced.slices:
        assert_scikit_learn_agrees(each.metrics, rows[rows[by] == each.value])


def test_it_counts_the_rows_that_were_trained_on_and_can_leave_them_out(lab):
    held_out = sft.evaluate(lab.recipe)
    everything = sft.evaluate(lab.recipe, on=lab.data)
    unseen = sft.evaluate(lab.recipe, on=lab.data, unseen=True)

    assert everything.trained_on == 200 - held_out.rows == unseen.left_out["trained on"] > 0
    # Only the held-out rows calibrate a model, and have training rows for the blind baseline.
    same = [name for name in unseen.metrics if not name.startswith("blind_")]
    assert held_out.metrics.keys() - unseen.metrics.keys() == {"prior", "calibrated_error"}
    assert [unseen.metrics[n] for n in same] == pytest.approx(
        [held_out.metrics[n] for n in same], abs=1e-4
    )
    assert sft.evaluate(lab.recipe, on=lab.data, base=True).trained_on == 0


def test_a_row_that_was_trained_on_is_known_inside_an_instruction(lab, tmp_path):
    rows = [row | {"question": f"Solve: {row['question']}"} for row in graded(100)]
    wrapped = sft.evaluate(lab.recipe, on=write_jsonl(tmp_path / "w.jsonl", rows), unseen=True)

    assert wrapped.left_out == {"trained on": sft.evaluate(lab.recipe, on=lab.data).trained_on}


def test_each_way_to_name_a_model_gives_that_models_scores(lab, tmp_path):
    def loss(**options):
        return sft.evaluate(lab.recipe, on=lab.new, **options).metrics["loss"]

    losses = {"base": loss(base=True), "champion": loss(), lab.weak[:8]: loss(run=lab.weak)}
    assert len(set(losses.values())) == 3
    for name, expected in (losses | {"v1": losses["champion"]}).items():
        file = tmp_path / "rows.jsonl"
        found = sft.evaluate(lab.recipe, on=lab.new, run=lab.weak, against=name, rows=file)
        rows = pd.read_json(file, lines=True)
        gain = rows.correct.astype(int) - rows.reference_correct

        assert found.reference["loss"] == expected
        assert found.differences[0].difference == pytest.approx(
            gain.groupby(rows.label).mean().mean()
        )
        assert (
            found.differences[0].low <= found.differences[0].difference <= found.differences[0].high
        )
    assert (lab.home.champions("mine") / "champions.json").read_bytes() == lab.champions


def test_a_rows_own_text_and_columns_come_back_as_they_were(lab, tmp_path):
    text = 'one, "two"\r\n=3 <b> é\u2028'
    rows = [
        row | {"note": text, "score": 7, "source_score": math.nan, "tags": ["a"]}
        for row in graded(2, start=500)
    ]
    file = write_jsonl(tmp_path / "odd.jsonl", rows)
    for name in ("out.jsonl", "out.csv"):
        sft.evaluate(lab.recipe, on=file, rows=tmp_path / name)
    first = json.loads((tmp_path / "out.jsonl").read_bytes().splitlines()[0])
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as lines:
        cells = next(csv.DictReader(lines))

    assert (first["note"], first["source_source_score"], first["tags"]) == (text, 7, ["a"])
    assert first["source_score"] is None
    assert (cells["note"], cells["tags"], float(cells["score"])) == (text, '["a"]', first["score"])


def test_a_file_may_have_the_recipes_columns_the_standard_ones_or_its_own(lab, tmp_path):
    rows = graded(5, start=600)
    renamed = [{"q": r["question"], "s": r["solution"], "ok": r["label"]} for r in rows]
    standard, own = (
        write_jsonl(tmp_path / "a.jsonl", rows),
        write_jsonl(tmp_path / "b.jsonl", renamed),
    )
    columns = {"question": "q", "solution": "s", "label": "ok"}
    found = [
        sft.evaluate(lab.recipe, on=file, overrides=overrides).metrics
        for file, overrides in (
            (standard, {}),
            (standard, {"data": {"columns": columns, "group_by": "topic"}}),
            (own, {"data.columns": columns}),
            (own, {"validation.sets.on.columns": columns}),
            ("named", {"validation.sets.named": str(standard)}),
        )
    ]

    assert all(each == found[0] for each in found)


def test_a_repeat_is_scored_once_and_one_with_another_label_is_counted_apart(lab, tmp_path):
    right, wrong = graded(1, start=800)
    file = write_jsonl(tmp_path / "twice.jsonl", [right, wrong, right, wrong | {"label": True}])

    assert sft.evaluate(lab.recipe, on=file).left_out == {
        "repeats": 1,
        "repeats with another label": 1,
    }


def test_a_folders_split_can_be_named(lab, tmp_path):
    for split, questions in (("train", 3), ("test", 2)):
        write_jsonl(tmp_path / f"{split}.jsonl", graded(questions, start=700))
    found = sft.evaluate(lab.recipe, on=tmp_path, split="test")

    assert (found.files, found.rows) == ((str(tmp_path / "test.jsonl"),), 4)


def test_the_recipes_limit_on_rows_is_not_for_a_named_file(lab):
    (short := lab.folder / "short.yaml").write_text(
        "{extends: mine.yaml, name: mine, validation: {max_rows: 10}}"
    )
    assert sft.evaluate(short, on=lab.new).rows > 100
    assert sft.evaluate(short, on=lab.new, overrides={"validation.max_rows": 12}).rows == 12


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"run": "ffffffffff"}, "No run has an id"),
        ({"against": "best"}, "--against takes base, champion"),
        ({"against": "v9"}, "no model with the tag"),
        ({"by": "knid"}, "--by names 'knid'.*Did you mean kind"),
        ({"rows": "out.txt"}, "should end in .jsonl or .csv"),
        ({"rows": "new.jsonl"}, "is where data is read from"),
        ({"rows": "rows.jsonl"}, "is where data is read from"),
        ({"rows": "a.csv", "overrides": {"validation.sets.a": "a.csv"}}, "where data is read"),
        ({"rows": "n.jsonl", "on": "n*.jsonl"}, "is where data is read from"),
        ({"rows": "nowhere/out.jsonl"}, "there is no folder"),
        ({"on": "missing.jsonl"}, "there is no file or folder"),
        ({"on": None, "split": "test"}, "--split chooses"),
    ],
)
def test_a_bad_option_is_named_before_any_scoring(lab, monkeypatch, options, error):
    monkeypatch.chdir(lab.folder)
    monkeypatch.setattr(Engine, "use", None)
    with pytest.raises(sft.BadInput, match=error):
        sft.evaluate(lab.recipe, **{"on": lab.new} | options)


def test_a_model_of_ready_made_prompts_gets_graded_rows_in_those_prompts(tmp_path, model_folder):
    def ready(row):
        prompt = (
            f"Check.\n## Question:\n{row['question']}\n## Proposed Solution:\n{row['solution']}"
        )
        return {"prompt": prompt, "response": "Yes" if row["label"] else "No"}

    with Lab(tmp_path, model_folder(), list(map(ready, graded(40)))) as lab:
        lab.run(promote=True, train={"max_steps": 3})
        files = lab.data, write_jsonl(tmp_path / "graded.jsonl", graded(40))
        found = [sft.evaluate(lab.recipe, on=it, rows=it.with_suffix(".csv")) for it in files]
    as_trained, as_graded = (pd.read_csv(it.with_suffix(".csv")) for it in files)

    assert np.allclose(as_graded.score, as_trained.score, atol=1e-5)
    assert as_graded.trained_on.equals(as_trained.trained_on)
    assert 0 < found[1].trained_on < found[1].rows
