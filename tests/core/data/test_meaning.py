"""A field that means something to other trainers is honoured, or named in a refusal."""

import json

import datasets
import pytest

from sft_core.base.errors import BadInput
from sft_core.data.example import is_context_only
from sft_core.data.row_reader import FILTERED
from tests.support.reading import read, texts
from tests.support.rows import write_jsonl
from tests.support.turns import TOOL, answer, call, result, system, user

ONE, TWO = [user("a"), answer("b")], [user("c"), answer("d")]


@pytest.fixture
def rows(tmp_path):
    return lambda *records, **settings: read(write_jsonl(tmp_path / "a.jsonl", records), **settings)


def parts(kind, key, text):
    return [{"type": kind, key: text}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*ONE, TWO[0]], "chosen": {"from": "gpt", "value": "d"}, "rejected": "x"},
        {"messages": [*ONE, TWO[0]], "chosen": "d"},
        {"messages": ONE + TWO, "prompt": "a", "chosen": ONE + TWO, "rejected": ONE},
        {"prompt": "a", "chosen": ONE + TWO, "rejected": ONE},
        {"prompt": [*ONE, TWO[0]], "chosen": TWO[1:], "rejected": [answer("x")]},
        {"chosen": ONE + TWO, "rejected": ONE},
        {"instruction": "c", "history": [["a", "b"]], "chosen": "d", "rejected": "x"},
        {"prompt": "c", "response": "d", "history": [["a", "b"]]},
        {"prompt": "c", "response": "d", "history": ONE},
        {"conversation": [{"human": "a", "assistant": "b"}, {"assistant": "d", "human": "c"}]},
        {
            "messages": [
                *(user(parts("text", "value", "a")), answer(parts("output_text", "text", "b"))),
                *(user(parts("input_text", "text", "c")), answer(parts("text", "text", "d"))),
            ]
        },
    ],
)
def test_every_spelling_of_one_conversation_gives_it_whole(rows, row):
    assert rows(row)[0].messages == ONE + TWO


@pytest.mark.parametrize(
    "turn",
    [
        *(answer("b") | {key: "t"} for key in ("reasoning_content", "reasoning", "thinking")),
        answer("b") | {"reasoning_content": None, "thinking": "t"},
        answer(parts("thinking", "thinking", "t") + parts("text", "text", "b")),
        answer(parts("reasoning", "value", "t") + parts("text", "value", "b")),
    ],
)
def test_reasoning_is_read_wherever_it_stands(rows, turn):
    assert rows({"messages": [ONE[0], turn]})[0].messages[1] == ONE[1] | {"reasoning": "t"}


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"loss": False}, {"train": False}, {"loss_weight": 0}, {"weight": "0"}]
)
def test_a_turn_can_be_marked_as_context_in_any_trainers_way(rows, flag):
    [example] = rows({"messages": [ONE[0], ONE[1] | flag, *TWO]})

    assert list(map(is_context_only, example.messages)) == [False, True, False, False]


def test_tools_calls_and_results_are_read_in_each_spelling(rows):
    turns = [user("a"), call("Oslo", "Rome"), result('{"mm": 9}'), answer("b")]
    functions = [each["function"] for each in turns[1]["tool_calls"]]
    swift = [
        *(turns[0], *({"role": "tool_call", "content": json.dumps(each)} for each in functions)),
        *({"role": "tool_response", "content": '{"mm": 9}'}, turns[3]),
    ]
    llama = [*turns[:2], result({"mm": 9}) | {"role": "ipython"}, turns[3]]
    found = rows(
        {"messages": turns, "tools": [TOOL]},
        {"messages": swift, "tools": json.dumps([TOOL])},
        {"messages": llama, "functions": [TOOL["function"]]},
    )

    for example in found:
        cities = [each["function"]["arguments"] for each in example.messages[1]["tool_calls"]]
        assert (example.tools, cities) == ([TOOL], [{"city": "Oslo"}, {"city": "Rome"}])
    assert texts(found) == [("a", "", '{"mm": 9}', "b")] * 3


def test_a_system_column_is_not_lost_beside_another_system_turn(rows):
    same, other = ({"system": text, "messages": [system("s"), *ONE]} for text in "st")

    assert texts(rows(same, other)) == [("s", "a", "b"), ("t", "s", "a", "b")]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": [ONE[0], ONE[1] | {"weight": 0.5}]}, "`weight`"),
        ({"messages": [ONE[0], ONE[1] | {"train_detail": [{"train": False}]}]}, "`train_detail`"),
        ({"messages": [user(parts("image_url", "image_url", "x")), ONE[1]]}, "image_url"),
        ({"messages": [user([{"type": "text"}]), ONE[1]]}, "has no text"),
        ({"messages": [{"role": "user", "message": "a"}, ONE[1]]}, "has no content"),
        ({"messages": ONE, "images": ["cat.png"]}, "`images`"),
        ({"messages": ONE, "image": "photos/cat.JPG"}, "`image`"),
        ({"messages": ONE, "audio": {"path": "a"}}, "`audio`"),
        ({"messages": ONE, "chosen": "another"}, "`chosen`"),
        ({"messages": ONE, "chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ],
)
def test_what_cannot_be_honoured_is_named(rows, row, named):
    assert named in rows(row)[0]


@pytest.mark.parametrize(("good", "bad"), [(True, False), (1, 0)])
def test_answers_that_are_marked_as_bad_are_refused_with_the_filter_that_works(rows, good, bad):
    records = [{"prompt": "p", "completion": "4", "label": good}] * 300
    records.append({"prompt": "p", "completion": "5", "label": bad})

    with pytest.raises(BadInput, match=f"KTO.*--set data.where.label={json.dumps(good)}\n"):
        rows(*records)
    assert texts(rows(*records, where={"label": good}))[-2:] == [("p", "4"), FILTERED]
    assert texts(rows(*records, where={"label": [good, bad]}))[-1] == ("p", "5")


@pytest.mark.parametrize("labels", [[0, 1, 2], ["wrong", "sport", "law"]])
def test_a_label_that_is_a_topic_is_no_such_mark(rows, labels):
    assert len(rows(*({"prompt": "p", "response": "r", "label": each} for each in labels))) == 3


def solutions(labels):
    return [{"question": str(n), "solution": "s", "label": each} for n, each in enumerate(labels)]


@pytest.mark.parametrize(
    "labels",
    [[-1, 0, 1, 2], [0, 1, -1], [0, 1] * 200 + [2, 3] * 9, [0.0, 0.25, 1.0, 0.5], [1, 2, 3, 4, 5]],
)
def test_positions_and_scores_are_refused_whole(rows, labels):
    with pytest.raises(BadInput, match="holds positions or scores, not verdicts"):
        rows(*solutions(labels))


def test_so_are_choices_that_count_from_one(rows):
    with pytest.raises(BadInput, match="holds positions or scores"):
        rows(*({"statement": "s", "choices": ["a", "b"], "label": n} for n in (1, 2, 1, 2)))


def test_a_slip_or_a_filtered_value_does_not_condemn_the_column(rows):
    assert "neither true nor false" in rows(*solutions([0, 1] * 50 + [7, 7]))[-1]
    assert rows(*solutions([0, 1, -1]), where={"label": [0, 1]})[-1] == FILTERED


@pytest.mark.parametrize("ending", ["parquet", "arrow"])
@pytest.mark.parametrize("names", [("incorrect", "correct"), ("flawed", "correct"), ("no", "yes")])
def test_the_names_of_a_class_label_decide(tmp_path, ending, names):
    table = datasets.Dataset.from_list(solutions(names)).class_encode_column("label")
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path)
    [file] = tmp_path.glob(f"*.{ending}")

    assert [row.label for row in read(file)] == [0, 1]
    assert [row == FILTERED for row in read(file, where={"label": names[1]})] == [True, False]


def test_text_is_a_format_only_where_it_is_the_whole_row(rows):
    assert rows({"text": "t", "url": "u"})[0].kind == "text"
    assert rows({"text": "t", "instruction": "i", "output": "o"})[0].kind == "instruction"
    with pytest.raises(BadInput, match=r"data\.columns\.statement=text"):
        rows({"text": "t", "label": 1})
