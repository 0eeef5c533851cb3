"""`sft init`, and then `sft preview`."""

import json
from pathlib import Path

import pandas as pd
import pytest

from deployments.previewing import print_json_lines, print_rows
from sft_core.base.errors import BadInput
from sft_core.commands.init import write_recipe
from sft_core.commands.preview import Preview
from sft_core.config.recipe import Request, resolve
from sft_core.data.tables import HOLDOUT
from sft_core.pipeline.lazy_steps import LazySteps
from tests.support.rows import graded, public_file, write_jsonl
from tests.support.turns import answer, user
from tests.support.verifiers import ready_made, sums


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(*files, out=None, plain=False):
    return write_recipe(list(map(str, files)), out and Path(out), plain, "utf-8", None)


@pytest.fixture
def preview(home, model_folder):
    def run(recipe, *filled_in):
        for value in filled_in:
            recipe.write_text(recipe.read_text().replace(": FILL_IN", f": {value}", 1))
        return Preview(home, resolve(Request(recipe=str(recipe), model=str(model_folder()))))

    return run


@pytest.mark.parametrize(
    ("name", "has_labels"),
    [
        ("alpaca.json", False),
        ("facts.csv", True),
        ("gsm8k_graded.jsonl", True),
        ("gsm8k_problems.jsonl", False),
        ("prompt_completion.jsonl", False),
        ("proofs.csv", False),
        ("sharegpt.json", False),
        ("tool_calls.json", False),
    ],
)
def test_a_public_file_previews_at_once(preview, name, has_labels):
    row = next(iter(preview(init(public_file(name)))))

    assert row.label >= 0 if has_labels else row.label == -1
    assert row.sequences or "too long" in row.rejected


@pytest.mark.parametrize(
    ("rows", "is_on"),
    [
        (sums(100), True),
        (ready_made(sums(100)), True),
        (ready_made(sums(100), "{question} {solution} Is it so?"), False),
        ([{"prompt": f"Say {n}", "response": "Hello"} for n in range(100)], False),
    ],
)
def test_a_verifier_is_trained_against_junk_if_its_solutions_can_be_found(
    home, model_folder, tmp_path, rows, is_on
):
    file = init(write_jsonl(tmp_path / "rows.jsonl", rows))
    resolved = resolve(Request(recipe=str(file), model=str(model_folder())))
    examples = LazySteps(home, resolved, lambda work: work.do(home), until="balance")["balance"]

    assert ("junk" in examples.figures) == ("probes.junk" in resolved.recipe.gate.max) == is_on


def test_positions_stop_at_the_marked_line_which_shows_them(preview):
    recipe = init(public_file("mr_gsm8k.json"))

    assert "These rows have -1 (693×), 0 (144×)" in recipe.read_text()
    with pytest.raises(BadInput, match=r"data\.first_step is still FILL_IN"):
        preview(recipe)
    assert [label for _, label in next(iter(preview(recipe, 0))).steps] == [1, 1, 1]


@pytest.mark.parametrize(
    ("row", "parent"),
    [
        ({"prompt": "Q", "completions": ["a", "b"], "labels": [True, False]}, "step-verify"),
        ({"messages": [user("Q? a"), answer("+"), user("b"), answer("-")]}, "step-verify"),
        ({"messages": [user("Q? a"), answer("Yes")]}, "chat"),
        ({"problem": "Q", "steps": ["a", "b"], "label": True}, "cot-verify"),
        ({"question": "Q", "solution": "a", "label": True, "critique": "Fine."}, "critic"),
        ("prm800k_sample.jsonl", "step-verify"),
        ("math_shepherd_sample.jsonl", "step-verify"),
    ],
)
def test_steps_and_critiques_are_recognized_by_what_the_rows_hold(tmp_path, preview, row, parent):
    is_public = isinstance(row, str)
    recipe = init(public_file(row) if is_public else write_jsonl(tmp_path / "a.jsonl", [row] * 3))

    assert recipe.read_text().startswith(f"extends: {parent} ")
    assert next(iter(preview(recipe))).sequences


@pytest.mark.parametrize(
    "cells",
    [
        {"is_wrong": [True, False]},
        {"label": [0, 2]},
        {"Mark": ["A", "F"]},
        {"at": [-1, 7]},
        {"Error Step": [None, 3]},
    ],
)
def test_a_label_is_never_guessed(tmp_path, preview, cells):
    [(column, values)] = cells.items()
    rows = [{"question": f"q{n}", "solution": "s", column: values[n % 2]} for n in range(12)]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)

    assert "label: FILL_IN" in init(file).read_text()
    assert {row.label for row in preview(init(file, out="plain.yaml", plain=True))} == {-1}


@pytest.mark.parametrize(
    ("row", "marked"),
    [
        (
            {"question": "q", "answer": "7", "generation": "So it is 8", "label": False},
            "solution: FILL_IN",
        ),
        ({"instruction": "q", "output": "8", "is_correct": False}, "where: FILL_IN"),
        ({"question": "q", "steps": ["a"], "step_labels": [True] * 9}, "label: FILL_IN"),
        ({"question": "q", "solution": "s", "Is it O.K.": "no"}, "row['Is it O.K.']: 'no'"),
    ],
)
def test_what_might_train_on_the_wrong_thing_is_marked(tmp_path, row, marked):
    assert marked in init(write_jsonl(tmp_path / "rows.jsonl", [row] * 3)).read_text()


def test_a_test_file_is_not_trained_on_unasked(tmp_path, preview):
    files = [write_jsonl(tmp_path / f"{name}.jsonl", graded(2)) for name in ("train", "gsm_test")]

    with pytest.raises(BadInput, match=r"data\.sources\.gsm_test\.weight is still FILL_IN"):
        preview(init(*files))


def test_unknown_columns_are_marked_and_their_text_stays_in_the_comment(tmp_path, preview):
    recipe = init(
        write_jsonl(
            tmp_path / "rows.jsonl", [{"a": "x\nmodel: evil\u2028y: z", "b\n": "hello"}] * 2
        )
    )

    with pytest.raises(BadInput, match=r"data\.columns\.prompt is still FILL_IN"):
        preview(recipe)
    assert all(row.sequences for row in preview(recipe, "a", "b"))


@pytest.mark.parametrize(
    ("wrap", "records"),
    [
        (lambda rows: {"q-1": rows[:2], "q-2": rows[2:]}, "*[]"),
        (
            lambda rows: {"meta": {"n": 1}, "the data": {"a": rows[:2], "b": rows[2:]}},
            '"the data".*[]',
        ),
        (lambda rows: {"Test": rows * 2, "Train": rows}, "Train[]"),
        (lambda rows: {"v": 1, "sets": [{"rows": rows[:2]}, {"rows": rows[2:]}]}, "sets[].rows[]"),
    ],
)
def test_nested_rows_are_found(tmp_path, preview, wrap, records):
    (tmp_path / "rows.json").write_text(json.dumps(wrap(graded(3))))
    shown = preview(init("rows.json"))

    assert shown.recipe.data.records == records
    assert [row.label for row in shown] == [1, 0] * 3


def test_several_files_become_sources_that_the_preview_names(tmp_path, preview, capsys):
    write_jsonl(tmp_path / "my data/rows.jsonl", graded(2))
    pd.DataFrame({"Problem": ["hello"], "Answer": ["world"]}).to_excel(
        tmp_path / "rows.xlsx", index=False
    )
    write_jsonl(tmp_path / "true.jsonl", [{"item": {"ask": "hello", "reply": "Yes"}}])
    shown = preview(init("my data", "rows.xlsx", "true.jsonl", out="recipes/a (1).yaml"))
    print_json_lines(shown, None)
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    print_rows(shown, 1)
    printed = capsys.readouterr().out

    assert [(each["row"], each["source"]) for each in lines] == list(
        enumerate(["my-data"] * 4 + ["rows", "true"], start=1)
    )
    assert [row.label for row in shown] == [1, 0, 1, 0, -1, 1]
    trained = [sum(label >= 0 for label in each["labels"]) for each in lines]
    assert f"{sum(trained[:4]) / sum(trained):.1%}" in printed.splitlines()[-5]


def test_nothing_is_overwritten(tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", graded(2))
    init(file).write_text("mine")

    for out, why in ((None, "exists, and is left as it is"), (file, "is where data is read from")):
        with pytest.raises(BadInput, match=why):
            init(file, out=out)
    assert (tmp_path / "rows.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("questions", "label"), [(80, "label"), (150, "label"), (150, "ok"), (600, "label")]
)
def test_a_small_file_holds_out_enough_for_the_gate_and_little_more(
    tmp_path, home, model_folder, questions, label
):
    rows = [{**row, label: row["label"]} for row in graded(questions)]
    rows = [{key: row[key] for key in ("question", "solution", label)} for row in rows]
    file = init(write_jsonl(tmp_path / "rows.jsonl", rows))
    file.write_text(file.read_text().replace("label: FILL_IN", "label: ok"))
    resolved = resolve(Request(recipe=str(file), model=str(model_folder())))
    split = LazySteps(home, resolved, lambda work: work.do(home))["balance"]
    groups = pd.read_parquet(split.folder / HOLDOUT).group.nunique()

    assert groups >= resolved.recipe.gate.min_groups
    assert groups < 50 or resolved.recipe.data.holdout == 0.1
    assert "No model can be promoted" not in file.read_text()


def test_data_that_is_too_small_for_the_gate_says_so(tmp_path):
    write_jsonl(tmp_path / "split/train.jsonl", graded(400))
    write_jsonl(tmp_path / "split/validation.jsonl", graded(9, start=400))
    small = write_jsonl(tmp_path / "small.jsonl", graded(40))

    for data, why in ((small, "40 are too few"), ("split", "the validation split has 9")):
        text = init(data).read_text()
        assert "# No model can be promoted yet: the gate needs 30" in text and why in text
