"""A row gets a label only from a cell whose meaning is known."""

import json
import re
import shlex
from decimal import Decimal

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sft_core.base.errors import BadInput
from sft_core.config.recipe import parse_assignments
from sft_core.data.prompt_template import render_prompt
from sft_core.data.row_reader import FILTERED
from tests.support.reading import read, texts
from tests.support.rows import write_jsonl

GRADED = {"question": "q", "solution": "s"}
NOTHING = ["", "N/A", "n/a ", "null", "NULL", "NaN", "None", "NA", "<NA>", "\\N"]
NO_GRADE = ["TBD", "?", "unknown", "not graded", "#N/A", "#DIV/0!"]


def labels(examples):
    return [None if isinstance(each, str) else each.label for each in examples]


@pytest.fixture
def classes(tmp_path):
    def save(names, indices=None, **columns):
        indices = indices or range(len(names))
        table = datasets.Dataset.from_list([(columns or GRADED) | {"label": n} for n in indices])
        table.cast_column("label", datasets.ClassLabel(names=names)).to_parquet(file)
        return file

    file = tmp_path / "a.parquet"
    return save


@pytest.fixture(params=["jsonl", "csv", "xlsx"])
def column(request, tmp_path):
    def save(cells):
        table = pd.DataFrame({**GRADED, "x": pd.Series(cells, dtype=object)})
        if request.param == "jsonl":
            return write_jsonl(file, table.to_dict("records"))
        getattr(table, "to_csv" if request.param == "csv" else "to_excel")(file, index=False)
        return file

    file = tmp_path / f"a.{request.param}"
    return save


def options_in(error):
    found = re.findall(r"""--set ("[^"]*"|'[^']*')""", str(error.value))
    return [parse_assignments(shlex.split(each))["data"] for each in found]


@pytest.mark.parametrize(
    "names",
    [
        ["good", "bad"],
        ["valid", "invalid"],
        ["bad", "good"],
        ["wrong", "unsure"],
        ["correct", "unknown"],
        ["1", "2"],
        ["A", "B", "C"],
    ],
)
def test_classes_of_unknown_meaning_are_refused_with_options_that_work(classes, names):
    with pytest.raises(BadInput, match=f"has the classes '{names[0]}', '{names[1]}'") as error:
        read(file := classes(names))

    assert len(options_in(error)) == len(names)
    for right, option in enumerate(options_in(error)):
        assert [n for n, label in enumerate(labels(read(file, **option))) if label] == [right]
    for expression in ("label", "not label"):
        with pytest.raises(BadInput, match="gives no label"):
            read(classes(names, [1, 1]), label=expression)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["correct", "flawed"], [1, 0]),
        (["-1", "1"], [0, 1]),
        (["LABEL_0", "LABEL_1"], [0, 1]),
        (["correct", "incorrect", "unsure"], [1, 0, None]),
    ],
)
def test_classes_of_known_meaning_are_read_and_a_row_without_one_is_not(classes, names, expected):
    file = classes(names, [*range(len(names)), -1])

    assert labels(read(file)) == labels(read(file, label="not not label")) == [*expected, None]
    assert labels(read(file, label=f"label == '{names[0]}'"))[-1] is None


def test_a_class_inside_an_object_is_known_by_its_name_too(tmp_path):
    features = dict.fromkeys(GRADED, datasets.Value("string"))
    features["review"] = {"grade": datasets.ClassLabel(names=["correct", "incorrect"])}
    rows = [GRADED | {"review": {"grade": n}} for n in (0, 1)]
    datasets.Dataset.from_list(rows, datasets.Features(features)).to_parquet(tmp_path / "a.parquet")

    assert labels(read(tmp_path / "a.parquet", columns={"label": "review.grade"})) == [1, 0]


def test_a_class_picks_a_choice_only_if_it_names_or_numbers_it(classes):
    asked = {"statement": "s", "choices": [" Positive", " Negative"]}

    assert labels(read(classes(["negative", "positive"], **asked))) == [1, 0]
    for numbering in (["A", "B"], ["1", "2"], ["0", "1"]):
        assert labels(read(classes(numbering, **asked))) == [0, 1]
    with pytest.raises(BadInput, match="in the order of the choices") as error:
        read(file := classes(["pos", "neg"], **asked))
    assert labels(read(file, **options_in(error)[0])) == [0, 1]
    with pytest.raises(BadInput, match="Say which class is right"):
        read(classes(["A", "B"], statement="s"))


def test_yes_does_not_pick_between_choices_that_mean_neither_yes_nor_no(tmp_path):
    rows = [
        {"statement": "s", "choices": choices, "label": label}
        for choices, label in ((["good", "bad"], "yes"), (["correct", "flawed"], False))
    ]

    assert labels(read(write_jsonl(tmp_path / "a.jsonl", rows))) == [None, 1]


def test_answers_in_two_unexplained_classes_are_not_all_trained_on(classes):
    file = classes(["good", "bad"], prompt="p", response="r")

    with pytest.raises(BadInput, match="'good', 'bad', and may mark some answers as bad"):
        read(file)
    assert texts(read(file, where={"label": "good"})) == [("p", "r"), FILTERED]


def test_a_cell_that_holds_the_place_of_a_grade_gives_no_label(column):
    missing = NOTHING + NO_GRADE
    for expression, cells in {
        "not x": [False, True],
        "x == 'A'": ["A", "F"],
        "x not in ['D', 'F']": ["A", "F"],
        "x.startswith('A')": ["A+", "F"],
        "'slip' not in x": ["fine", "a slip"],
        "x < 1": [0, 3],
        "solution == x": ["s ", "t"],
    }.items():
        found = labels(read(column(cells + missing), label=expression))
        assert found == [1, 0] + [None] * len(missing), expression


def test_the_expression_may_give_such_a_cell_a_meaning(column):
    file = column([2, *NOTHING, "TBD"])

    assert labels(read(file, label="x is none")) == [0, *[1] * len(NOTHING), None]
    assert labels(read(column(["None", "none", "slip"]), label="x == 'None'")) == [1, 1, 0]
    assert labels(read(column(["TBD", "A"]), label="x in ['A', 'TBD']")) == [1, 1]


def test_whether_an_empty_cell_says_no_depends_on_the_whole_file(column):
    assert labels(read(column([""] * 250 + [True, False]), label="not x"))[::250] == [None, 0]
    assert labels(read(column(["N/A", "a slip"]), label="not x")) == [1, 0]
    assert labels(read(column(["", "N/A", "a slip"]), label="not x")) == [1, None, 0]
    assert labels(read(column(["N/A", True]), label="not x")) == [None, 0]
    assert labels(read(column([False, True, "ask Tuesday"]), label="not x")) == [1, 0, None]


def test_a_word_is_the_same_in_another_case_or_with_spaces_unless_both_are_named(column):
    file = column(["Good", " good ", "GOOD", "bad", 3, "3.0"])

    assert labels(read(file, label="x in ['good', '3']")) == [1, 1, 1, 0, 1, 1]
    assert labels(read(file, label="x == 'Good' and x != 'GOOD'"))[::2] == [1, 0, 0]
    assert labels(read(file, label="true", where={"x": ["good", 3]})) == [1, 1, 1, None, 1, 1]


def test_a_prompt_may_not_show_the_label(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [GRADED | {"label": 1, "got": 4, "gold": 4}])

    for variable, settings in (("label", {}), ("got", {"label": "got == 4"})):
        with pytest.raises(BadInput, match=f"uses '{variable}', from which the label comes"):
            read(file, ("solution", variable), **settings)
    assert labels(read(file, ("solution", "gold"), label="got == gold")) == [1]


def test_a_number_inside_a_column_reaches_the_prompt_as_it_is_written(tmp_path):
    row = json.dumps(GRADED | {"label": 1, "key": {"all": "ALL"}})
    (file := tmp_path / "a.jsonl").write_text(row.replace('"ALL"', "[0.00004, 1.10, 2.5, 1E3]"))
    [example] = read(file, ("key",))
    template = "{{ key.all[0] }} {{ key.all }} {{ key.all[1] > 1 }}"

    assert render_prompt(template, example.fields) == "0.00004 [0.00004, 1.10, 2.5, 1E3] True"


def test_a_narrow_float_or_a_decimal_is_the_number_that_was_stored(tmp_path):
    single = pa.array([0.7], pa.float32())
    nested = pa.array([{"all": [0.7]}], pa.struct({"all": pa.list_(pa.float32())}))
    cells = {"question": single, "solution": [Decimal("0.00000004")], "scores": nested}
    pq.write_table(pa.table(cells), tmp_path / "a.parquet")
    [example] = read(tmp_path / "a.parquet", label="scores.all[0] >= 0.7")

    assert (example.fields, example.label) == ({"question": "0.7", "solution": "0.00000004"}, 1)


def test_answers_that_a_column_calls_incorrect_are_not_trained_on_unasked(tmp_path):
    rows = [{"prompt": "p", "response": "r", "Is Correct": each} for each in (True, False)]

    with pytest.raises(BadInput, match=r"--set data\.where\.is_correct=true"):
        read(write_jsonl(tmp_path / "a.jsonl", rows))
