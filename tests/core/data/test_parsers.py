import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core.base.errors import BadInput
from sft_core.data.parsers import json_files
from sft_core.data.parsers.records import MAX_ROW_CHARACTERS, UNFINISHED
from tests.support.reading import read, texts
from tests.support.rows import write_jsonl

ROWS = [("a, b; c", 'say "hi"'), ("two\nlines\t中", "None"), ("NA", "007"), ("null", " 1.50 ")]
RECORDS = [{"prompt": prompt, "response": response} for prompt, response in ROWS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS).encode()


def as_csv(rows, header=("prompt", "response"), separator=",", ending="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=ending).writerows([header, *rows])
    return text.getvalue()


def as_typed(rows, separator=",", quote_all=False):
    """With a space after each separator, and quotes where a CSV needs them."""

    def cell(text):
        is_quoted = quote_all or not set(text).isdisjoint(f'{separator}"\n')
        return '"' + text.replace('"', '""') + '"' if is_quoted else text

    lines = (f"{separator} ".join(map(cell, row)) for row in [("prompt", "response"), *rows])
    return "".join(f"{line}\n" for line in lines)


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("rows.jsonl", content)
    return buffer.getvalue()


def as_arrow(new_writer):
    table, buffer = pa.Table.from_pylist(RECORDS), io.BytesIO()
    with new_writer(buffer, table.schema) as writer:
        writer.write_table(table)
    return buffer.getvalue()


AS_PEOPLE_SAVE_IT = {
    "clean.csv": as_csv(ROWS),
    "semicolons.csv": as_csv(ROWS, separator=";"),
    "tabs.tsv": as_csv(ROWS, separator="\t"),
    "tabs.csv": as_csv(ROWS, separator="\t"),
    "HEADER.CSV": as_csv(ROWS, (" Prompt", "RESPONSE ")),
    "bom.csv": "\ufeff" + as_csv(ROWS),
    "crlf.csv": as_csv(ROWS).replace("\n", "\r\n"),
    "cr.csv": as_csv(ROWS).replace("\n", "\r"),
    "gaps.csv": "\n" + as_csv([ROWS[0], (), ("", ""), *ROWS[1:]]) + "\n,\n",
    "title.csv": "Export of prompts, May\n,\n" + as_csv(ROWS),
    "hint.csv": "sep=;\n" + as_csv(ROWS, separator=";"),
    "index.csv": pd.DataFrame(RECORDS).to_csv(),
    "spare.csv": as_csv([(*row, "", "") for row in ROWS], ("prompt", "response", "", "")),
    "typed.csv": as_typed(ROWS),
    "typed-quotes.csv": "Export, May\n" + as_typed(ROWS, ";", quote_all=True),
    "typed-tight-quotes.csv": as_typed(ROWS).replace(', "', ',"'),
    "fenced.csv": f"```csv\n{as_csv(ROWS)}```\n",
    "fenced.jsonl": b"```jsonl\n// From May\n" + LINES + b"```",
    "spaced-header.csv": as_csv(ROWS, ("prompt", " response")),
    "clean.jsonl": LINES,
    "windows.jsonl": b"\xef\xbb\xbf\r\n" + LINES.replace(b"}\n", b"}\r\n\r\n"),
    "unterminated.jsonl": LINES.rstrip(),
    "keys.jsonl": LINES.replace(b'"prompt"', b'"Prompt "', 2),
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "lines.json": LINES,
    "array.jsonl": json.dumps(RECORDS, indent=1),
    **dict.fromkeys(
        ("indented.json", "indented.jsonl"),
        "\n".join(json.dumps(each, indent=2) for each in RECORDS),
    ),
    **{
        f"pandas-{orient}.json": pd.DataFrame(RECORDS).to_json(orient=orient)
        for orient in ("columns", "index", "split", "table")
    },
    "file.arrow": as_arrow(pa.ipc.new_file),
    "stream.arrow": as_arrow(pa.ipc.new_stream),
    "lines.json.zst": pa.compress(LINES, "zstd", asbytes=True),
    "table.parquet": pd.DataFrame(RECORDS).to_parquet(),
    "rows.jsonl.gz": gzip.compress(LINES),
    "rows.jsonl.xz": lzma.compress(LINES),
    "rows.jsonl.zst": pa.compress(LINES, "zstd", asbytes=True),
    "rows.jsonl.zip": zipped(LINES),
    "rows.csv.bz2": bz2.compress(as_csv(ROWS).encode()),
    "table.parquet.gz": gzip.compress(pd.DataFrame(RECORDS).to_parquet()),
}


@pytest.mark.parametrize("name", AS_PEOPLE_SAVE_IT)
def test_the_same_characters_arrive_however_the_table_was_saved(name, tmp_path):
    assert texts(read(saved(tmp_path, name, AS_PEOPLE_SAVE_IT[name]))) == ROWS


cells = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), max_size=12).filter(
    str.strip
)


@settings(max_examples=60)
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_text_survives_a_csv(tmp_path_factory, rows, separator):
    path = saved(tmp_path_factory.getbasetemp(), "any.csv", as_csv(rows, separator=separator))

    assert texts(read(path)) == rows


@settings(max_examples=150, derandomize=True)
@given(st.lists(st.tuples(*[st.text('a ,;"\n', max_size=6).filter(str.strip)] * 2), min_size=1))
def test_any_text_survives_a_csv_with_a_space_after_each_separator(tmp_path_factory, rows):
    path = saved(tmp_path_factory.getbasetemp(), "typed.csv", as_typed(rows))

    assert texts(read(path)) == rows


def test_columns_that_were_lined_up_lose_their_padding_and_a_leading_space_is_text(tmp_path):
    lined_up = "prompt   | response\none      | a\nthe next | b c \n"

    assert texts(read(saved(tmp_path, "a.csv", lined_up))) == [("one", "a"), ("the next", "b c")]
    assert texts(read(saved(tmp_path, "a.csv", "prompt,response\np, Yes\n"))) == [("p", " Yes")]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)


@given(st.lists(values, max_size=5), st.integers(1, 9), st.sampled_from([None, 1]))
def test_json_reads_the_same_wherever_a_block_ends(items, block, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_BLOCK", block)
        stream = json_files.JsonStream(io.StringIO(json.dumps(items, indent=indent)), "a")

        assert list(stream.items()) == items


def test_the_word_text_is_a_header_only_at_the_top(tmp_path):
    prose = saved(tmp_path, "prose.csv", as_csv([("one",), ("two; three",)], ("text",)))
    wrapper = saved(tmp_path, "a.json", json.dumps({"text": "About these", "data": RECORDS}))

    assert texts(read(prose)) == [("one",), ("two; three",)]
    assert texts(read(wrapper)) == ROWS
    with pytest.raises(BadInput, match="has the columns 'kind', 'body'"):
        read(saved(tmp_path, "a.csv", "kind,body\ntext,one\ntext,two\n"))


def test_a_wrapper_may_be_larger_than_any_row(tmp_path):
    rows = [{"prompt": "p" * 1_000_000, "response": str(number)} for number in range(30)]
    path = saved(tmp_path, "a.json", json.dumps({"tags": ["a"], "data": rows, "version": 1}))

    assert [response for _, response in texts(read(path))] == list(map(str, range(30)))


def test_a_nested_file_gets_a_short_message(tmp_path):
    nested = {f"question-{number}": [{"Verdict": "correct"}] for number in range(2000)}

    with pytest.raises(BadInput, match=r"(?s)and 1,980 more.*data.records") as caught:
        read(saved(tmp_path, "a.json", json.dumps(nested)))
    assert len(str(caught.value)) < 900


def test_json_values_keep_their_own_characters(tmp_path):
    values = ['"2024-01-02"', '"4"', "4", "1.10", "1e3", "12345678901234567890", "true"]
    lines = "".join(f'{{"prompt": "p", "response": {value}}}\n' for value in values)

    assert [r for _, r in texts(read(saved(tmp_path, "a.jsonl", lines)))] == [
        v.strip('"') for v in values
    ]


@pytest.mark.parametrize("cut", [-4, -len(" 1.50 ") - 30])
def test_a_last_line_that_is_still_being_written_is_set_aside(tmp_path, cut):
    assert texts(read(saved(tmp_path, "a.jsonl", LINES[:cut]))) == [*ROWS[:3], UNFINISHED]


def test_so_is_one_that_ends_in_half_a_character(tmp_path):
    content = LINES + '{"prompt": "中'.encode()[:-1]

    assert texts(read(saved(tmp_path, "a.jsonl", content))) == [*ROWS, UNFINISHED]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_file_that_is_not_utf8_names_itself_and_the_setting(tmp_path, encoding):
    path = saved(tmp_path, "old.csv", "prompt,response\ncafé,thé\n".encode(encoding))

    with pytest.raises(BadInput, match=r"old\.csv.*data\.encoding"):
        read(path)
    assert texts(read(path, encoding=encoding)) == [("café", "thé")]


@pytest.mark.parametrize(
    ("name", "bad_row", "reason"),
    [
        ("a.jsonl", "{oops}", "not JSON"),
        ("a.jsonl", "[1, 2]", "not an object"),
        ("a.jsonl", '{"prompt": "p", "response": "\\ud83d"}', "broken character"),
        ("a.jsonl", '{"prompt": "p", "response": NaN}', "response is empty"),
        ("a.jsonl", '{"prompt": "p", "response": {"a": 1}}', "not text"),
        ("a.jsonl", '{"prompt": "p", "Prompt": "q", "response": "r"}', "two columns"),
        pytest.param(
            "a.jsonl", '{"prompt": ' + "[" * 100 + "]" * 100 + "}", "nested more than 64", id="deep"
        ),
        pytest.param("a.jsonl", "[" * 100_000, "nested more than 64", id="bottomless"),
        pytest.param(
            "a.jsonl",
            json.dumps({"prompt": "x" * (MAX_ROW_CHARACTERS + 1)}),
            "larger than",
            id="large",
        ),
        pytest.param("a.jsonl", "x" * (7 * MAX_ROW_CHARACTERS), "larger than", id="endless"),
        ("a.csv", "one, too, many", "3 cells for 2 columns"),
        ("a.csv", "few", "1 cells for 2 columns"),
        ("a.csv", '"Hi" he said,x', "quotes"),
        ("a.csv", "prompt,response", "repeats the header"),
    ],
)
def test_a_bad_row_is_set_aside_and_its_neighbours_are_read(tmp_path, name, bad_row, reason):
    top, good = (
        ("prompt,response\n", "p,r")
        if name == "a.csv"
        else ("", '{"prompt": "p", "response": "r"}')
    )
    before, bad, after = texts(read(saved(tmp_path, name, f"{top}{good}\n{bad_row}\n{good}\n")))

    assert before == after == ("p", "r")
    assert reason in bad


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'prompt,response\np,"never closed\nq,r\n', "line 2: a quote is never closed"),
        ("a.csv", "prompt,response,prompt\na,b,c\n", "two columns are called 'prompt'"),
        ("a.csv", "Title\nask;reply\na;b\n", "has the columns 'ask', 'reply'"),
        ("a.json", '[{"prompt": "p",]', "line 1, column 17"),
        ("a.parquet", "prompt,response\n", "cannot be read as parquet"),
        ("a.jsonl.gz", gzip.compress(LINES)[:-12], "cannot be read as jsonl"),
        ("a.jsonl.zst", b"not zstd", "cannot be read as jsonl"),
        ("a.jsonl", json.dumps(RECORDS), "one JSON array, set data.format"),
        ("a.ods", "PK", "data.format"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(BadInput, match=f"{name}.*{message}"):
        read(saved(tmp_path, name, content))


def test_data_format_overrules_the_name(tmp_path):
    assert texts(read(write_jsonl(tmp_path / "rows.txt", RECORDS), format="jsonl")) == ROWS
