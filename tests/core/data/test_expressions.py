"""`label`, `records` and dotted columns."""

import json

import datasets
import pandas as pd
import pytest

from sft_core.base.errors import BadInput
from sft_core.data.parsers import json_files
from sft_core.host.sandbox import SandboxLimits
from tests.support.reading import read, texts
from tests.support.rows import write_jsonl

CELLS = {
    "First Error": [-1, 0, 1, 10],
    "slip": [None, 0, None, 3],
    "score": [0.9, 0.5, 0.05, 10.0],
    "flawed": [False, True, False, True],
    "grade": ["ok", "bad", "1", "ok"],
    "gold": [0.9, 5, 0.05, 10],
    "whole": [1, 5, 0, 10],
    "note": [None, "a slip", "", "late"],
    "checked": [True, None, False, True],
    "typed": ["−1", "TBD", "N/A", "2"],
}


def labels(examples):
    return [each if isinstance(each, str) else each.label for each in examples]


@pytest.fixture(params=["jsonl", "csv", "parquet", "xlsx"])
def file(request, tmp_path):
    table = pd.DataFrame({"question": list("abcd"), "solution": "s", **CELLS})
    path = tmp_path / f"rows.{request.param}"
    if request.param == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, f"to_{request.param.replace('xlsx', 'excel')}")(path, index=False)
    return path


def test_an_expression_means_the_same_in_every_file_format(file):
    for expression, expected in {
        "first_error == -1": [1, 0, 0, 0],
        "first_error < 2": [1, 1, 1, 0],
        "first_error not in [0, 10]": [1, 0, 1, 0],
        "first_error + 1 == 0": [1, 0, 0, 0],
        "row['First Error'] != -1": [0, 1, 1, 1],
        "slip is none": [1, 0, 1, 0],
        "slip == 3 or slip == none": [1, 0, 1, 1],
        "score * 2 > 1": [1, 0, 0, 1],
        "score > first_error": [1, 1, 0, 0],
        "not flawed": [1, 0, 1, 0],
        "flawed is false": [1, 0, 1, 0],
        "1 - flawed": [1, 0, 1, 0],
        "grade in ['ok', '1']": [1, 0, 1, 1],
        "grade.upper().startswith('O')": [1, 0, 0, 1],
        "true": [1, 1, 1, 1],
        "score == gold and score == whole": [0, 0, 0, 1],
        "first_error | abs == 1 and -first_error | round > 0": [1, 0, 0, 0],
        "not note": [1, 0, 1, 0],
        "note | default('') == ''": [1, 0, 1, 0],
        "typed in [-1, 'N/A', 'TBD']": [1, 1, 1, 0],
    }.items():
        assert labels(read(file, label=expression)) == expected, expression


def test_a_cell_that_is_empty_or_of_another_kind_is_not_taken_for_one_that_differs(file):
    for expression, expected in {
        "slip == 0": [None, 1, None, 0],
        "row['slip'] != 0": [None, 0, None, 1],
        "slip | int < 2": [None, 1, None, 0],
        "slip == 0 and note is not none": [None, 1, None, 0],
        "note | lower == 'late'": [None, 0, None, 1],
        "not checked": [0, None, 1, 0],
        "typed == -1": [1, None, None, 0],
        "typed is none": [0, None, 1, 0],
        "typed | int < 0": [1, None, None, 0],
    }.items():
        found = [
            None if isinstance(each, str) else each.label for each in read(file, label=expression)
        ]
        assert found == expected, expression
    with pytest.raises(BadInput, match="is not to be compared with -1"):
        read(file, label="flawed == -1")


def test_a_list_or_an_object_in_a_csv_is_one(tmp_path):
    cells = {"errors": [[], [2]], "meta": [{"index": -1, "items": 1}, {"index": 2, "items": 0}]}
    pd.DataFrame({"question": "q", "solution": "s", **cells}).to_csv(tmp_path / "a.csv")

    for expression in ("not errors", "errors == []", "meta.index == -1", "meta.items == 1"):
        assert labels(read(tmp_path / "a.csv", label=expression)) == [1, 0], expression


def test_a_key_or_a_grade_may_first_appear_far_down_the_file(tmp_path):
    rows = [{"question": "q", "solution": "s"}] * 250 + [
        {"question": "q", "solution": "s", "slip": 1}
    ]
    file = write_jsonl(tmp_path / "a.jsonl", rows)

    assert labels(read(file, label="slip is none")) == [1] * 250 + [0]
    assert labels(read(file, label="slip == 1"))[-1] == 1


def test_rows_that_take_no_label_say_so(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "p", "response": "r", "ok": 1}])

    with pytest.raises(BadInput, match="prompt/response, which take no label"):
        read(file, label="ok")


def test_a_class_label_is_its_name_and_its_number(tmp_path):
    rows = {"question": ["a", "b"], "solution": ["s", "s"], "v": ["correct", "wrong"]}
    datasets.Dataset.from_dict(rows).class_encode_column("v").to_parquet(tmp_path / "a.parquet")

    for expression in ("v == 'correct'", "v == 0", "v", "not not v"):
        assert labels(read(tmp_path / "a.parquet", label=expression)) == [1, 0], expression


def test_a_row_on_which_the_expression_fails_is_set_aside_alone(tmp_path):
    metas = [{"error": None}, {"error": 2}, {"eror": 2}, "text"]
    rows = [{"question": "q", "solution": "s", "meta": meta} for meta in metas]
    found = labels(read(write_jsonl(tmp_path / "a.jsonl", rows), label="meta.error is none"))

    assert found[:2] == [1, 0]
    assert all(reason.startswith("data.label fails on this row") for reason in found[2:])


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("error ==", "is no expression"),
        ("{{ error }}", "without braces"),
        ("eror == 1", "uses 'eror', but the columns are"),
        ("error.startswith('a')", "gives no label.*row 1"),
        ("question", "neither true nor false"),
        ("question.__class__.__mro__", "unsafe"),
        ("question.strip() * 10 ** 10", "2 seconds and 512 MB"),
        ("error ** (9 ** 9) > 0", "2 seconds and 512 MB"),
    ],
)
def test_a_bad_expression_is_refused_with_a_row(tmp_path, expression, message):
    rows = [{"question": "Why?", "solution": "s", "error": 7}] * 2

    with pytest.raises(BadInput, match=rf"data\.label.*{message}.*'question': 'Why\?'"):
        read(write_jsonl(tmp_path / "a.jsonl", rows), label=expression)


def test_positions_are_refused_with_the_expression_to_write_and_also_from_an_expression(tmp_path):
    rows = [{"question": "q", "solution": "s", "label": each} for each in (-1, 0, 1, 2)]
    file = write_jsonl(tmp_path / "a.jsonl", rows)

    with pytest.raises(BadInput, match=r"--set 'data\.label=label == -1'"):
        read(file)
    with pytest.raises(BadInput, match="positions or scores"):
        read(file, label="label")
    assert labels(read(file, label="label == -1")) == [1, 0, 0, 0]


def test_records_finds_rows_and_leaves_their_numbers_as_written(tmp_path):
    (file := tmp_path / "a.json").write_text(
        '{"x": [{"prompt": "a", "response": 1.10}, 7], "y": [{"prompt": "b", "response": -2.50}]}'
    )

    assert texts(read(file, records="*[]")) == [
        ("a", "1.10"),
        "the row is not an object with named fields",
        ("b", "-2.50"),
    ]
    assert texts(read(file, records="y[?abs(response) > `2`]")) == [("b", "-2.50")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_in_json_lines_records_applies_to_each_line(tmp_path, name):
    pairs = [{"prompt": text, "response": "r"} for text in "ab"]
    file = write_jsonl(
        tmp_path / name, [{"rows": pairs}, {"other": 1}, {"rows": []}, {"rows": pairs[:1]}]
    )
    a, b, missing, again = texts(read(file, records="rows"))

    assert (a, b, again) == (("a", "r"), ("b", "r"), ("a", "r")) and "finds no rows" in missing


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("rows", r"finds no rows: 'rows' gives nothing in \{'x': \[\{'prompt': 'a'"),
        ("*", r"add \[\] to flatten it"),
        ("x[", "data.records fails.*prompt"),
        ("x" + " | [@, @][]" * 40, "data.records may take 1 seconds and 200 MB"),
    ],
)
def test_bad_records_are_refused_with_the_start_of_the_file(
    tmp_path, monkeypatch, expression, message
):
    monkeypatch.setattr(json_files, "FOR_A_ROW", SandboxLimits(seconds=1, megabytes=200))
    (file := tmp_path / "a.json").write_text(json.dumps({"x": [{"prompt": "a", "response": "b"}]}))

    with pytest.raises(BadInput, match=message):
        read(file, records=expression)


def test_a_dotted_column_goes_into_objects_lists_and_a_csvs_json(tmp_path):
    rows = [{"Item": {"Ask": text, "replies": ["r", "s"], "lang": text}} for text in ("en", "de")]
    write_jsonl(tmp_path / "a.jsonl", rows)
    pd.DataFrame({"id": 1, "Item": [json.dumps(row["Item"]) for row in rows]}).to_csv(
        tmp_path / "a.csv"
    )
    columns = {"prompt": "item.ask", "response": "item.replies.1"}

    for name in ("a.jsonl", "a.csv"):
        found = read(tmp_path / name, columns=columns, where={"item.lang": "en"})
        assert texts(found) == [("en", "s"), "left out by data.where"]
    with pytest.raises(BadInput, match=r"data.columns.prompt is 'item.asks'.*'Ask': 'en'"):
        read(tmp_path / "a.jsonl", columns=columns | {"prompt": "item.asks"})


def test_a_column_that_has_a_dot_in_its_name_wins(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"a.b": "own", "a": {"b": "inner"}, "response": "r"}])

    assert texts(read(file, columns={"prompt": "a.b"})) == [("own", "r")]
