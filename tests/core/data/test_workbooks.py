"""Workbooks are written by XlsxWriter, which shares no code with the reader."""

import csv
import shutil
import subprocess
from datetime import date, datetime, time

import pytest
import xlsxwriter

from sft_core.base.errors import BadInput
from sft_core.config.settings import DataSettings
from sft_core.data.pinning import pin_sources
from tests.support.reading import read, texts
from tests.support.rows import write_jsonl

MOMENT = datetime(2024, 3, 7, 15, 4, 9)
SHOWN = [
    (18, "General", "18"),
    (0.1 + 0.2, "General", "0.3"),
    (-0.00001, "General", "-0.00001"),
    (12345678901, "General", "12345678901"),
    (1.1, "0.00", "1.10"),
    (2.5, "0", "3"),
    (1.005, "0.00", "1.01"),
    (7, "000", "007"),
    (0.5, "#.0#", ".5"),
    (1234567.891, "#,##0.0", "1,234,567.9"),
    (0.256, "0.0%", "25.6%"),
    (-1234.5, '"$"#,##0.00', "-$1,234.50"),
    (-1234.5, "#,##0.00_);[Red](#,##0.00)", "(1,234.50)"),
    (0, '0;-0;"none"', "none"),
    (12, "0\\ [$€-407]", "12 €"),
    (3, '0" kg"', "3 kg"),
    (123456789012345, "0", "123456789012345"),
    (MOMENT, "yyyy-mm-dd", "2024-03-07"),
    (MOMENT, "dd/mm/yy hh:mm:ss", "07/03/24 15:04:09"),
    (MOMENT, "d-mmm", "7-Mar"),
    (MOMENT, "[$-409]dddd, mmmm d, yyyy", "Thursday, March 7, 2024"),
    (MOMENT, "h:mm AM/PM", "3:04 PM"),
    (time(0, 3, 5), "mm:ss", "03:05"),
    (True, "General", "TRUE"),
    ("007", "General", "007"),
    ("=1+1", "@", "=1+1"),
]
UNKNOWN = [
    (1 / 3, "General"),
    (123456789012, "General"),
    (0.5, "# ?/?"),
    (1234, "0.00E+00"),
    (5, "0.##"),
    (1234000, "#,##0,"),
    (5551234, "000-0000"),
    (5, '[>3]"many";0'),
    (date(2024, 1, 2), 14),
    (MOMENT, "[$-F800]dddd, mmmm dd, yyyy"),
    (MOMENT, "[$-407]mmmm"),
    (1.5, "[h]:mm"),
]


def workbook(path, cells):
    with xlsxwriter.Workbook(path, {"strings_to_formulas": False}) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["prompt", "response"])
        sheet.set_column(1, 1, 40)
        for row, (value, style, *_) in enumerate(cells, start=1):
            sheet.write(row, 0, "p")
            sheet.write(row, 1, value, book.add_format({"num_format": style}))
    return path


def test_a_number_or_a_date_reads_as_its_cell_shows_it(tmp_path):
    assert texts(read(workbook(tmp_path / "a.xlsx", SHOWN))) == [("p", text) for *_, text in SHOWN]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
def test_libreoffice_shows_the_same(tmp_path):
    as_shown = "csv:Text - txt - csv (StarCalc):44,34,76,1,,1033,false,true,true"
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    file = workbook(tmp_path / "a.xlsx", SHOWN)
    subprocess.run(["soffice", profile, "--convert-to", as_shown, file], cwd=tmp_path, check=True)

    with (tmp_path / "a.csv").open(encoding="utf-8") as lines:
        assert [row["response"].strip() for row in csv.DictReader(lines)] == [t for *_, t in SHOWN]


def test_a_row_is_set_aside_if_what_its_cell_shows_cannot_be_known(tmp_path):
    found = read(workbook(tmp_path / "a.xlsx", UNKNOWN))

    assert len(found) == len(UNKNOWN)
    assert all("the response cannot be read as the workbook shows it" in each for each in found)


def test_a_sheet_as_people_keep_it(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        book.add_worksheet("Notes").write_row(0, 0, ["Made in", "March"])
        sheet = book.add_worksheet("Rows")
        sheet.write(0, 1, "Graded solutions")
        sheet.write_row(2, 1, ["Question", "Solution", "Score", "When"])
        for row, score in enumerate([2 / 3, 0.1, 1, 1, 1], start=4):
            sheet.write_row(row, 1, [f"q{row}", "one\r\ntwo"])
            sheet.write(row, 3, score, book.add_format({"num_format": "0%"}) if row == 5 else None)
            sheet.write(row, 4, MOMENT, book.add_format({"num_format": 14}))
        sheet.write(4, 7, "a note beside the table")
        sheet.write_formula(6, 3, "=1/1", None, 1)
        sheet.write_formula(7, 3, "=1/0", None, "#DIV/0!")
        sheet.write_formula(8, 3, "=1/1", None, "")
    *usable, error, uncomputed = read(tmp_path / "a.xlsx", label="score is none or score > 0.5")

    assert [(each.fields["solution"], each.label) for each in usable] == [
        ("one\ntwo", label) for label in (1, 0, 1)
    ]
    assert "#DIV/0!" in error and "without its result" in uncomputed


def test_of_several_sheets_with_rows_one_has_to_be_named(tmp_path):
    with xlsxwriter.Workbook(file := tmp_path / "a.xlsx") as book:
        for name in ("train", "test"):
            sheet = book.add_worksheet(name)
            sheet.write_row(0, 0, ["prompt", "response"])
            sheet.write_row(1, 0, [name, "r"])

    assert texts(read(file, config="test")) == [("test", "r")]
    with pytest.raises(BadInput, match=r"sheets 'train', 'test'.*data\.config"):
        read(file)
    with pytest.raises(BadInput, match=r"'dev', but a\.xlsx has the sheets"):
        read(file, config="dev")


def test_a_folders_workbooks_are_read_only_if_it_has_no_other_data(tmp_path, caplog):
    def files():
        return [pin.location for pin in pin_sources(DataSettings(path=str(tmp_path)))]

    book = workbook(tmp_path / "a.xlsx", SHOWN)
    assert files() == [str(book)]

    rows = write_jsonl(tmp_path / "b.jsonl", [{}])
    assert files() == [str(rows)] and "a.xlsx" in caplog.text


def test_every_row_has_the_value_of_a_merged_cell(tmp_path):
    with xlsxwriter.Workbook(file := tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.merge_range("A1:E1", "Graded in May")
        sheet.merge_range("A2:A3", "Question")
        sheet.merge_range("B2:C2", "The model's")
        sheet.merge_range("D2:D3", "Topic")
        sheet.merge_range("E2:E3", "Area")
        sheet.write_row("B3", ["Solution", "Label"])
        sheet.merge_range("A4:A6", "q")
        sheet.write_column("B4", ["a", "b", "c"])
        sheet.merge_range("C4:C5", True)
        sheet.write("C6", False)
        sheet.merge_range("D4:E6", "algebra")
        sheet.write("A5", "text that the merged cell hides")
        sheet.merge_range("A7:E7", "Part two")
        for column, value in zip("ABC", ("r", "d", 1), strict=True):
            sheet.merge_range(f"{column}8:{column}9", value)
        sheet.write_row("A10", ["", "e", 1])
    *usable, heading, tall, unasked = read(file, ("topic", "area"))

    assert [(*each.fields.values(), each.label) for each in (*usable, tall)] == [
        ("q", "a", "algebra", "algebra", 1),
        ("q", "b", "algebra", "algebra", 1),
        ("q", "c", "algebra", "algebra", 0),
        ("r", "d", "", "", 1),
    ]
    assert "one merged cell" in heading and unasked == "the question is empty"


RAISED, LOWERED, STRUCK = {"font_script": 1}, {"font_script": 2}, {"font_strikeout": True}
IN_FONTS = [
    (["10", RAISED, "3"], "10³"),
    (["5 × 10", RAISED, "-12 ", "m"], "5 × 10⁻¹² m"),
    (["H", LOWERED, "2", "O and x", LOWERED, "n+1"], "H₂O and xₙ₊₁"),
    (["the 2", RAISED, "nd", " ", {"bold": True}, "step"], "the 2nd step"),
    (["e", RAISED, "2t"], "'2t' in superscript"),
    (["2", RAISED, "1.5"], "'1.5' in superscript"),
    (["it is ", STRUCK, "12", "13"], "'12' struck out"),
    (["2", {"font_name": "Symbol"}, "p"], "in the font Symbol"),
]


@pytest.mark.parametrize("in_the_cell", [False, True])
def test_a_font_that_changes_what_a_text_says_is_kept_or_sets_the_row_aside(tmp_path, in_the_cell):
    with xlsxwriter.Workbook(file := tmp_path / "a.xlsx", {"constant_memory": in_the_cell}) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["prompt", "response"])
        for row, (runs, _) in enumerate(IN_FONTS, start=1):
            sheet.write(row, 0, "p")
            runs = [each if isinstance(each, str) else book.add_format(each) for each in runs]
            sheet.write_rich_string(row, 1, *runs)

    for found, (_, expected) in zip(texts(read(file)), IN_FONTS, strict=True):
        assert found == ("p", expected) or (isinstance(found, str) and expected in found)


def test_so_does_the_font_or_the_format_of_a_whole_cell(tmp_path):
    cells = [("5", {"num_format": '@" kg"'}), ("a", {"num_format": "_(@_)"}), ("a", STRUCK)]
    with xlsxwriter.Workbook(file := tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["question", "solution", "score"])
        for row, (value, style) in enumerate([*cells, ("s", {}), ("s", {})], start=1):
            sheet.write_row(row, 0, ["q", None, 1])
            sheet.write(row, 1, value, book.add_format(style))
        for row, score in ((4, 1), (5, 1 / 3)):
            sheet.write(row, 2, score, book.add_format(STRUCK))
    with_unit, padded, *struck = read(file, label="score > 0")

    assert [each.fields["solution"] for each in (with_unit, padded)] == ["5 kg", "a"]
    assert all("struck out" in reason for reason in struck) and len(struck) == 3


def test_a_0_or_a_1_that_only_stands_in_for_something_else_is_no_label(tmp_path):
    with xlsxwriter.Workbook(file := tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["question", "solution", "label"])
        for row, label in enumerate([0, "=B2=B2", 0.6], start=1):
            sheet.write_row(row, 0, ["q", "s", label], book.add_format({"num_format": "0"}))
    wrong, uncomputed, rounded = read(file)

    assert wrong.label == 0
    assert "without its result" in uncomputed and "neither true nor false" in rounded
