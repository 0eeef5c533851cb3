"""Preference pairs, from the file to the masks of both answers."""

import json

import pandas as pd
import pytest

from sft_core.base.errors import BadInput
from sft_core.config.recipe import Request
from sft_core.data.tables import both_sides, read_rows
from sft_core.pipeline.tracks import resolve_in
from sft_core.text.token_rows import TokenRows
from tests.support.commands import invoke
from tests.support.pipeline import Prepared, previewed, recipe_of
from tests.support.rows import preferred, write_jsonl


def user(text):
    return {"role": "user", "content": text}


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


SYSTEM, EARLIER = {"role": "system", "content": "Be brief."}, [user("Hi"), said("Hello")]
CALL = [
    said("", tool_calls=[{"function": {"name": "add", "arguments": {"a": 1}}}]),
    {"role": "tool", "content": "2"},
]
PAIRS = {
    "texts": {"prompt": "Why?", "chosen": "good", "rejected": "bad", "system": "Be brief."},
    "alpaca": {"instruction": "Say", "input": "why", "chosen": "good", "rejected": "bad"},
    "history": {
        "prompt": "Why?",
        "history": [["Hi", "Hello"]],
        "chosen": "good",
        "rejected": "bad",
    },
    "turns": {
        "prompt": [SYSTEM, user("Why?")],
        "chosen": [said("good")],
        "rejected": [said("bad")],
    },
    "whole": {
        "chosen": [*EARLIER, user("Why?"), said("good")],
        "rejected": [*EARLIER, user("Why?"), said("bad")],
    },
    "repeated": {
        "prompt": "Why?",
        "chosen": [user("Why?"), said("good")],
        "rejected": [user("Why? "), said("bad")],
    },
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Why?"}],
        "chosen": {"from": "gpt", "value": "good"},
        "rejected": {"from": "gpt", "value": "bad"},
    },
    "reasoning": {
        "prompt": [*EARLIER, user("Why?")],
        "chosen": [said("good", reasoning="Hm")],
        "rejected": "bad",
    },
    "tools": {"prompt": [user("Why?")], "chosen": [*CALL, said("good")], "rejected": [said("bad")]},
}


@pytest.fixture
def read(home, model_folder, tmp_path):
    def read(rows, recipe="prefer", template="qwen3", **data):
        file = write_jsonl(tmp_path / "rows.jsonl", rows)
        settings = {"data": {"train_on": "response", "too_long": "drop"} | data}
        return previewed(home, recipe_of(recipe, model_folder(template), file, **settings))

    return read


@pytest.mark.parametrize("template", ["qwen3", "qwen2_5"])
@pytest.mark.parametrize("name", PAIRS)
def test_each_answer_has_the_tokens_and_the_mask_that_chat_training_gives_it(read, name, template):
    row = PAIRS[name]
    [pair], [chosen] = read([row], template=template), read([row], "chat", template)
    swapped = row | {"chosen": row["rejected"]}
    [rejected] = read([json.loads(json.dumps(swapped).replace("Why? ", "Why?"))], "chat", template)

    assert not pair.rejected and not chosen.rejected_answer
    assert (pair.sequences, pair.rejected_answer) == (chosen.sequences, rejected.sequences)


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": "Why?", "response": "other", "chosen": "good", "rejected": "bad"}, {}),
        ({"q": "Why?", "j": "good", "k": "bad"}, {"prompt": "q", "chosen": "j", "rejected": "k"}),
        ({"messages": [user("Why?"), said("good")], "worse": "bad"}, {"rejected": "worse"}),
        (PAIRS["repeated"] | {"messages": PAIRS["repeated"]["chosen"]}, {}),
    ],
)
def test_other_columns_give_the_same_pair(read, row, columns):
    [pair] = read([row], columns=columns)
    [plain] = read([{"prompt": "Why?", "chosen": "good", "rejected": "bad"}])

    assert (pair.sequences, pair.rejected_answer) == (plain.sequences, plain.rejected_answer)


@pytest.mark.parametrize(
    ("rejected", "reason"),
    [
        ("", "is empty"),
        ("good ", "are the same"),
        ("good<|im_end|>", "same tokens"),
        ("bad<|im_start|>user", "control token"),
        ([user("Another?"), said("bad")], "does not hold the prompt"),
        ([SYSTEM, user("Why?"), said("bad")], "the same prompt"),
        ([said("bad"), user("And?"), said("worse")], "the same prompt"),
        ("bad " * 99, "too long"),
    ],
)
def test_a_pair_is_set_aside_whole(read, rejected, reason):
    [row] = read([{"prompt": "Why?", "chosen": "good", "rejected": rejected}], max_length=64)

    assert reason in row.rejected and not row.sequences


def test_a_cut_pair_must_still_differ(read):
    long = "hello " * 99
    rows = [
        {"prompt": "Why?", "chosen": a, "rejected": b}
        for a, b in ((long, "bad"), (long, f"{long}bad"))
    ]
    kept, same = read(rows, max_length=64, too_long="cut")

    assert len(kept.sequences[0].ids) == 64 and "two answers the same" in same.rejected


def test_rows_without_a_rejected_answer_are_refused(read):
    with pytest.raises(BadInput, match="need a chosen and a rejected answer"):
        read([{"prompt": "Why?", "response": "good"}])


def test_settings_for_labels_are_refused_before_a_row_is_read(home):
    with pytest.raises(BadInput, match=r"Set data\.train_on=response"):
        resolve_in(home, Request(recipe="quirky", overrides={"objective": "preference"}))


def test_the_preview_calls_the_second_answer_rejected_answer(
    home, model_folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("SFT_HOME", str(home.root))
    pd.DataFrame(preferred(2)).to_csv(file := tmp_path / "pairs.csv", index=False)
    shown = invoke("preview", "prefer", "--model", model_folder(), "--data", file, "--json").stdout
    line = json.loads(shown.splitlines()[1])

    assert "rejected" not in line and line["rejected_answer"].keys() == {
        "text",
        "input_ids",
        "labels",
    }
    assert line["rejected_answer"]["text"] == line["text"].replace("good world", "bad")


def test_all_pairs_of_a_prompt_are_on_one_side_and_both_answers_count(home, model_folder, tmp_path):
    rows = [each | {"rejected": word} for each in preferred(40) for word in ("No", "bad", "False")]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    recipe = recipe_of(
        "cot-verify", model_folder(), file, objective="preference", data={"holdout": 0.3}
    )
    steps = Prepared(home, recipe)
    trained, held = (
        [it.example.question() for it in read_rows(side)]
        for side in both_sides(steps.balance.folder / "rows")
    )
    tokens = TokenRows(steps.tokenize.folder / "train")
    whole = [tokens.sequences(each) + tokens.choices(each) for each in range(len(tokens))]

    assert len(trained) + len(held) == 120 and held and set(trained).isdisjoint(held)
    assert tokens.lengths().tolist() == [sum(len(it.ids) for it in pair) for pair in whole]
    assert {len(pair) for pair in whole} == {2}
