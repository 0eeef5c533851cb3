"""The file of `sft eval --rows`."""

import csv
import json

import pytest

import sft
from tests.support.lab import Lab
from tests.support.rows import graded, write_jsonl

FORMULAS = ["=1+1", "+A1", "-3 apples", "@SUM(A1)", "\t=1+1", " =1+1", "\r=1", "＝1+1", "-1+1"]
NO_FORMULAS = ["-1", "+2.5e-3", "a = b", "'quoted'", "007"]


@pytest.fixture(scope="module")
def lab(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("rows")
    write_jsonl(folder / "data/graded.jsonl", graded(40))
    with Lab(folder, model_folder(), graded(40), data={"path": "data/**/*.jsonl"}) as lab:
        yield lab


@pytest.mark.parametrize("name", ["data/graded.jsonl", "data/scores.jsonl"])
@pytest.mark.parametrize("option", [None, "on", "data"])
def test_it_neither_replaces_the_recipes_data_nor_joins_it(lab, name, option):
    before = {file: file.read_bytes() for file in (lab.folder / "data").iterdir()}
    other_rows = {option: lab.data} if option else {}

    with pytest.raises(sft.BadInput, match="is where data is read from: the recipe mine reads"):
        sft.evaluate(lab.recipe, base=True, rows=lab.folder / name, **other_rows)
    assert {file: file.read_bytes() for file in (lab.folder / "data").iterdir()} == before


def test_text_that_a_spreadsheet_would_compute_stays_text(lab, tmp_path):
    notes = FORMULAS + NO_FORMULAS
    rows = [row | {"=note": note} for row, note in zip(graded(7), notes, strict=True)]
    file = write_jsonl(tmp_path / "notes.jsonl", rows)
    for name in ("out.csv", "out.jsonl"):
        sft.evaluate(lab.recipe, base=True, on=file, rows=tmp_path / name)

    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as lines:
        cells = [row["'=note"] for row in csv.DictReader(lines)]
    assert cells == [f"'{each}" for each in FORMULAS] + NO_FORMULAS
    lines = (tmp_path / "out.jsonl").read_bytes().splitlines()
    assert [json.loads(line)["=note"] for line in lines] == notes
