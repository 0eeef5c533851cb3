import json

import pandas as pd
import pytest

from sft_core.base.errors import BadInput
from sft_core.data.row_reader import FILTERED
from tests.support.reading import read, texts
from tests.support.rows import write_jsonl


@pytest.fixture
def rows(tmp_path):
    return lambda *records, **settings: read(write_jsonl(tmp_path / "a.jsonl", records), **settings)


def solution(**changes):
    return {"question": "q", "solution": "s", "label": True} | changes


def call(**arguments):
    return {"type": "function", "function": {"name": "f", "arguments": arguments}}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "p", "response": "r"}, ("p", "r")),
        ({"prompt": "p", "completion": "r", "system": "s"}, ("s", "p", "r")),
        ({"instruction": "i", "input": "", "output": "o"}, ("i", "o")),
        (
            {"instruction": "i", "input": "x", "output": "o", "history": [["a", "b"]]},
            ("a", "b", "i\n\nx", "o"),
        ),
        ({"statement": "s", "label": 1}, ("s", " True")),
        ({"statement": "s", "choices": [" a", " b", " c"], "label": 2}, ("s", " c")),
        (
            {"conversations": [{"from": "human", "value": "p"}, {"from": "gpt", "value": "r"}]},
            ("p", "r"),
        ),
        (
            {
                "messages": [
                    {"role": "system", "content": "s"},
                    {"role": "user", "content": [{"type": "text", "text": "p"}]},
                    {"role": "assistant", "content": "r", "reasoning_content": "t"},
                    {"role": "user", "content": "never answered"},
                ]
            },
            ("s", "p", "r"),
        ),
        (
            {
                "prompt": [{"role": "user", "content": "p"}],
                "completion": [{"role": "assistant", "content": "r"}],
            },
            ("p", "r"),
        ),
    ],
)
def test_each_format_is_recognized_from_its_columns(rows, row, expected):
    assert texts(rows(row)) == [expected]


def test_every_spelling_of_a_label_gives_the_same_two_classes(rows):
    right = [True, "true", "TRUE", 1, 1.0, "1.0", "yes", " Correct"]
    wrong = [False, "FALSE", 0, 0.0, "no", "incorrect"]

    assert [row.label for row in rows(*(solution(label=each) for each in right + wrong))] == [
        1
    ] * 8 + [0] * 6


@pytest.mark.parametrize("label", ["maybe", 2, -1, 0.5, "", None, [1]])
def test_any_other_label_is_never_guessed_at(rows, label):
    assert "label" in rows(solution(label=label))[0]


@pytest.mark.parametrize(
    ("choices", "label", "index"),
    [
        (["Yes", "No"], True, 0),
        (["Yes", "No"], "No", 1),
        (["Yes", "No"], 1, 1),
        (["x", "y"], True, 1),
        (["5", "0"], 0, 0),
    ],
)
def test_a_label_picks_a_choice_by_position_or_by_meaning(rows, choices, label, index):
    assert rows({"statement": "s", "choices": choices, "label": label})[0].label == index


def test_a_list_in_a_csv_cell_is_read_as_pandas_wrote_it(tmp_path):
    table = {
        "statement": ["s", "t", "u"],
        "choices": [[" a", " b"], '["c", "d"]', "[' a' ' b']"],
        "label": 1,
    }
    pd.DataFrame(table).to_csv(tmp_path / "a.csv")
    first, second, third = texts(read(tmp_path / "a.csv"))

    assert (first, second) == (("s", " b"), ("t", "d"))
    assert "cannot be read as JSON" in third


def test_a_solution_of_steps_is_joined_by_line_breaks(rows):
    assert rows(solution(solution=["one", "two", 3]))[0].fields["solution"] == "one\ntwo\n3"


def test_strip_thinking_leaves_the_answer(rows):
    solutions = ("<think>\nhm\n</think>\n\nx", "hm</think>x", "x", "[THINK]hm[/THINK]x")
    solutions += ("<|channel>thought\nhm<channel|>x", "<think>cut off")
    *kept, cut = rows(*(solution(solution=each) for each in solutions), strip_thinking=True)

    assert [row.fields["solution"] for row in kept] == ["x"] * 5
    assert "all thinking" in cut


def test_the_verdict_is_the_responses_first_word(rows):
    responses = ("Yes, it is.", "No.", "**no**", "Nothing is wrong", "I say Yes")
    yes, no, bold, *others = rows(
        *({"prompt": "p", "response": each} for each in responses), verdict=True
    )

    assert (yes.label, no.label, bold.label) == (1, 0, 0)
    assert (yes.choices, bold.choices) == (["No", "Yes"], ["**no", "**yes"])
    assert all("does not start with Yes or No" in reason for reason in others)


def test_what_precedes_the_last_solution_heading_is_the_group(rows):
    prompts = ["q ## Proposed Solution: a", "q ## Proposed Solution: b", "q a", "q b"]
    groups = [row.group for row in rows(*({"prompt": each, "response": "r"} for each in prompts))]

    assert groups[0] == groups[1] and len(set(groups)) == 3


def test_group_by_and_where_use_any_column(rows):
    records = [
        solution(question=str(n), topic=n % 2, Level=level)
        for n, level in enumerate((1, "1", 2, 1))
    ]
    first, second, third, fourth = rows(*records, group_by="topic", where={"level": [1]})

    assert third == FILTERED
    assert second.group == fourth.group != first.group


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_tool_arguments_keep_their_own_keys_and_values(tmp_path, ending):
    calls = [call(city="007"), call(days=3, hourly=True)]
    turns = [
        [{"role": "user", "content": "p"}, {"role": "assistant", "tool_calls": [each]}]
        for each in calls
    ]
    table, path = pd.DataFrame({"messages": turns}), tmp_path / f"a.{ending}"
    table.to_parquet(path) if ending == "parquet" else table.to_json(
        path, orient="records", lines=True
    )

    assert [row.messages[1]["tool_calls"] for row in read(path)] == [[each] for each in calls]


def test_sharegpt_and_openai_tool_use_come_out_the_same(rows):
    tool, arguments = {"name": "f", "parameters": {}}, {"x": 1}
    speakers = ("human", "function_call", "observation", "gpt")
    values = ("p", json.dumps({"name": "f", "arguments": arguments}), "42", "r")
    sharegpt = {
        "conversations": [
            {"from": who, "value": what} for who, what in zip(speakers, values, strict=True)
        ],
        "tools": json.dumps([tool]),
    }
    quoted = {"type": "function", "function": {"name": "f", "arguments": json.dumps(arguments)}}
    openai = {
        "messages": [
            {"role": "user", "content": "p"},
            {"role": "assistant", "content": None, "tool_calls": [quoted]},
            {"role": "tool", "content": "42"},
            {"role": "assistant", "content": "r"},
        ],
        "tools": [{"type": "function", "function": tool}],
    }

    assert rows(sharegpt) == rows(openai)
    assert rows(openai)[0].messages[1]["tool_calls"] == [call(x=1)]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        (
            {"question": "q", "Model Output": "s", "label": 1},
            {},
            r"'question', 'Model Output', 'label'.*--set 'data.columns.solution=Model Output'",
        ),
        (
            {"question": "q", "answer": "a"},
            {},
            "--set data.columns.prompt=question --set data.columns.response=answer",
        ),
        (
            solution(prompt="p", response="r"),
            {},
            "several formats.*--set data.columns.question=question",
        ),
        (
            solution(),
            {"columns": {"label": "grade"}},
            "data.columns.label is 'grade', but a.jsonl has",
        ),
        (solution(), {"group_by": "topic"}, "data.group_by names 'topic'"),
        (solution(), {"where": {"topic": 1}}, "data.where names 'topic'"),
        (solution(), {"variables": ("answer",)}, "data.prompt_template names 'answer'"),
    ],
)
def test_a_missing_column_lists_those_found_and_the_way_to_map_them(rows, row, settings, message):
    with pytest.raises(BadInput, match=message):
        rows(row, **settings)


def test_problems_are_pointed_to_the_recipe_that_samples(rows):
    with pytest.raises(BadInput, match="use the recipe sample-verify"):
        rows({"Problem": "1 + 1", "Answer": "2"})


def test_an_optional_field_counts_however_late_it_first_appears(rows):
    plain = [{"instruction": "i", "output": "o"}] * 500

    assert texts(rows(*plain, plain[0] | {"input": "x"}))[-1] == ("i\n\nx", "o")


def test_named_roles_decide_the_format(rows):
    assert texts(rows(solution(), columns={"prompt": "Question", "response": "solution"})) == [
        ("q", "s")
    ]
