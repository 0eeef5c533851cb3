"""Rows that lack their answer, and why a row is set aside."""

import pytest

from sft_core.base.errors import BadInput, Unusable
from sft_core.config.settings import DataSettings
from sft_core.data.file_rows import FileRows
from sft_core.data.parsers.records import Unfinished
from sft_core.data.row_reader import Filtered, Unanswered
from sft_core.data.source import Source

NO_LABEL, NO_RESPONSE = Unanswered(("label",), "No"), Unanswered(("response",), "No")


@pytest.fixture
def read(tmp_path):
    def read(name, text, shapes=(NO_LABEL, NO_RESPONSE), **settings):
        (path := tmp_path / name).write_text(text)
        source = Source.of(DataSettings(path=str(path), **settings))
        return list(FileRows(source, (name, path, "train"), 0, shapes=shapes))

    return read


def test_the_first_shape_that_fits_the_columns_is_taken(read):
    def kinds(text, **options):
        return [row.example.kind for row in read("a.csv", text, **options)]

    both = "question,solution,prompt\nq,s,p\n"

    assert kinds(both) == ["graded"]
    assert kinds(both, shapes=(NO_RESPONSE, NO_LABEL)) == ["pair"]
    assert kinds("prompt\np\n") == ["pair"]
    assert kinds(both, prompt_template="{{ question }} {{ solution }} {{ hint }}") == ["pair"]


@pytest.mark.parametrize("prompt", ["x | y | x", "one; two"])
def test_a_prompt_is_not_taken_for_the_header_of_another_shape(read, prompt):
    [row] = read("a.csv", f"prompt\n{prompt}\n")

    assert row.example.messages[0]["content"] == prompt


def test_if_no_shape_fits_the_error_is_that_of_the_first(read):
    with pytest.raises(BadInput, match=r"has the columns 'ask', 'reply', 'label'\."):
        read("a.csv", "ask,reply\na,b\n")


def test_a_row_that_is_set_aside_has_the_type_of_its_cause(read):
    lines = '{"prompt": "p", "keep": 0}\n{"prompt": "", "keep": 1}\n{"prom'

    rows = read("a.jsonl", lines, where={"keep": [1]})

    assert [row.cause for row in rows] == [Filtered, Unusable, Unfinished]
