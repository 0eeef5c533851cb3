"""No question is on both sides of the split, and none moves as rows are added."""

from random import Random

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core.base.errors import BadInput
from sft_core.data.balance import BalanceSettings, decide
from sft_core.data.example import stable_hash
from sft_core.data.split import split
from sft_core.text.token_rows import TokenRows
from tests.support.pipeline import Prepared, mix_of, recipe_of
from tests.support.rows import graded, write_jsonl

INSTRUCTION = "Think it through with care. {} Put the answer in a box."


def keys_of(rows):
    """Each row is a source, a group and a question."""
    hashes = [
        (m, stable_hash(g), stable_hash(q), stable_hash(n)) for n, (m, g, q) in enumerate(rows)
    ]
    keys = pd.DataFrame(hashes, columns=["member", "group", "same", "id"], dtype="uint64")
    return keys.assign(status="train", question=keys.same, source=0, generator=0)


def statuses(rows):
    split(keys := keys_of(rows), 0.4)
    return keys


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(5, 60), st.integers(1, 199))
def test_rows_that_are_added_move_no_other_and_put_nothing_on_both_sides(seed, groups, count):
    random = Random(seed)
    rows = [
        (n // 80, (n // 80, random.randrange(groups)), random.randrange(150)) for n in range(200)
    ]
    before, after = statuses(rows[:count]), statuses(rows)
    placed = after[after.status != "crossing"]

    assert after.status[:count].equals(before.status)
    assert (placed.groupby("group").status.nunique() == 1).all()
    assert (placed.groupby("same").status.nunique() == 1).all()


def test_a_source_with_other_topics_moves_no_question():
    first = [(0, f"topic {n // 5}", n) for n in range(200)]
    second = [(1, f"chapter {n % 17}", n) for n in range(100, 300)]
    alone, both = statuses(first), statuses(first + second)

    assert both.status[:200].equals(alone.status) and set(alone.status) == {"train", "holdout"}
    assert set(both.status[200:]) == {"train", "holdout", "crossing"}
    assert set(both.same[both.status != "crossing"]) == set(both.same)


def test_a_validation_split_takes_its_questions_from_a_topic_and_not_the_topic():
    keys = keys_of([*((0, "topic", n) for n in range(9)), (1, "exam", 0)])
    keys.loc[9, "status"] = "holdout"
    split(keys, 1e-9)

    assert keys.status.tolist() == ["crossing", *["train"] * 8, "holdout"]


def test_groups_that_all_have_the_same_questions_are_refused():
    keys = keys_of([(0, solver, n) for n in range(30) for solver in "abcdef"]).assign(
        label=[0, 1] * 90
    )

    with pytest.raises(BadInput, match=r"data\.group_by share most of their questions"):
        decide(BalanceSettings(holdout=0.5, balance="none", max_rows=None), keys)


def sides(prepared, side):
    return pd.read_parquet(prepared.balance.folder / f"rows/{side}.parquet")


def numbers(prepared, side):
    return set(sides(prepared, side).body.str.extract(r"Question (\d+)")[0].astype(int))


def wrapped(rows):
    return [row | {"question": INSTRUCTION.format(row["question"] + "?")} for row in rows]


def test_a_wrapped_question_is_on_one_side_in_every_format_and_is_scored_as_one(
    home, model_folder, tmp_path
):
    def ready(row):
        prompt = f"Problem: {row['question']}\nSolution: {row['solution']}"
        return {"prompt": prompt, "response": "Yes" if row["label"] else "No"}

    def chat(row):
        turns = (("user", f"Solve: {row['question']}"), ("assistant", "hello"))
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    rows = graded(60)
    files = {
        "bare": rows,
        "wrapped": wrapped(rows),
        "ready": map(ready, rows),
        "chat": map(chat, rows),
    }
    sources = {n: {"path": write_jsonl(tmp_path / f"{n}.jsonl", it)} for n, it in files.items()}
    sources["chat"]["verdict"] = False
    data = {"holdout": 0.3}
    mix = Prepared(home, mix_of("cot-verify", model_folder(), sources, data=data))
    alone = Prepared(
        home, recipe_of("cot-verify", model_folder(), tmp_path / "bare.jsonl", data=data)
    )
    held = sides(mix, "holdout")

    assert numbers(mix, "holdout") == numbers(alone, "holdout")
    assert numbers(mix, "train") == set(range(60)) - numbers(mix, "holdout")
    assert len(held) == 7 * held.group.nunique() == 7 * held.question.nunique()


def test_bare_questions_that_come_later_follow_the_wrapped_ones(home, model_folder, tmp_path):
    def night(name, rows):
        write_jsonl(tmp_path / "nights" / name, rows)
        data = {"holdout": 0.3}
        return Prepared(
            home, recipe_of("cot-verify", model_folder(), tmp_path / "nights", data=data)
        )

    first, second = night("1.jsonl", wrapped(graded(60))), night("2.jsonl", graded(60))

    for side in ("train", "holdout"):
        assert numbers(second, side) == numbers(first, side)
        assert len(sides(second, side)) == 2 * len(sides(first, side))


def test_a_training_row_that_wraps_a_question_of_the_validation_split_is_set_aside(
    home, model_folder, tmp_path
):
    write_jsonl(tmp_path / "own/train.jsonl", wrapped(graded(30)))
    write_jsonl(tmp_path / "own/validation.jsonl", graded(10, start=25))
    prepared = Prepared(home, recipe_of("cot-verify", model_folder(), tmp_path / "own"))

    assert numbers(prepared, "train") == set(range(25))


def test_keep_best_picks_on_groups_that_neither_training_nor_the_gate_has(
    home, model_folder, tmp_path
):
    def prepare(**train):
        file = write_jsonl(tmp_path / "rows.jsonl", graded(100))
        recipe = recipe_of("cot-verify", model_folder(), file, data={"holdout": 0.2}, train=train)
        return Prepared(home, recipe, weights=True)

    def groups(folder):
        return set(TokenRows(folder).examples["group"].tolist())

    last, best = prepare(), prepare(keep_best=True, eval_steps=5)
    trained, picked_on = (groups(best.train.inputs[name].path) for name in ("rows", "holdout"))

    assert best.tokenize.part("holdout").digest == last.tokenize.part("holdout").digest
    assert 8 < len(picked_on) < 24 and picked_on.isdisjoint(trained)
    assert picked_on | trained == groups(last.tokenize.folder / "train")
