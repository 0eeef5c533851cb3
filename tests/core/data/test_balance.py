import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sft_core.base.errors import BadInput
from sft_core.data.balance import BalanceSettings, decide
from sft_core.data.example import stable_hash
from sft_core.data.row_stats import check_rejected
from sft_core.pipeline.data_checks import check_tokenized
from sft_core.reports import markdown
from sft_core.text.report import data_report
from tests.support.pipeline import Prepared, recipe_of, rejections
from tests.support.rows import graded, write_jsonl


def keys(questions):
    """Three solutions to each question, one of them right."""
    rows = [
        (stable_hash([q, s]), stable_hash(q), int(s == 0), "train")
        for q in questions
        for s in range(3)
    ]
    table = pd.DataFrame(rows, columns=["id", "group", "label", "status"])
    table = table.astype({"id": "uint64", "group": "uint64"})
    return table.assign(question=table.group, same=table.group, member=0, source=0, generator=0)


def statuses(table, holdout=0.3, balance="none", max_rows=None):
    decided = decide(BalanceSettings(holdout=holdout, balance=balance, max_rows=max_rows), table)
    return decided.astype({"status": str}).set_index("id").sort_index()


@pytest.fixture
def prepare(home, model_folder, tmp_path):
    def run(rows, **data):
        path = write_jsonl(tmp_path / "rows.jsonl", rows)
        return Prepared(
            home, recipe_of("cot-verify", model_folder(), path, data={"holdout": 0.3} | data)
        )

    return run


def test_the_hash_under_the_split_never_changes():
    assert stable_hash("What is 2 + 2?") == 14669021790077115633


@settings(max_examples=20)
@given(
    st.sets(st.integers(), min_size=30, max_size=60),
    st.sets(st.integers(), max_size=60),
    st.randoms(),
)
def test_a_question_is_on_one_side_and_stays_there_as_data_grows(old, new, random):
    assume(len({stable_hash(question) < 0.3 * 2**64 for question in old}) == 2)
    grown = list(old | new)
    random.shuffle(grown)
    before, after = statuses(keys(old)), statuses(keys(grown))

    assert (after.groupby("group").status.nunique() == 1).all()
    assert after.status[before.index].equals(before.status)


def test_the_holdout_is_the_share_asked_for():
    assert (statuses(keys(range(5000)), holdout=0.1).status == "holdout").mean() == pytest.approx(
        0.1, abs=0.015
    )


@pytest.mark.parametrize(
    ("balance", "equal"), [("none", set()), ("train", {"train"}), ("both", {"train", "holdout"})]
)
def test_undersampling_evens_the_classes_of_the_splits_named(balance, equal):
    counts = statuses(keys(range(200)), balance=balance).groupby(["status", "label"]).size()

    assert {side for side in ("train", "holdout") if counts[side, 0] == counts[side, 1]} == equal
    assert counts["train", 1] + counts["holdout", 1] == 200


def test_undersampling_mostly_keeps_its_choice_as_data_grows():
    before, after = (statuses(keys(range(count)), balance="train") for count in (500, 550))

    assert (after.status[before.index] == before.status).mean() > 0.97


def test_max_rows_caps_training_rows_and_keeps_the_balance():
    decided = statuses(keys(range(200)), balance="train", max_rows=20)

    assert decided.label[decided.status == "train"].value_counts().to_dict() == {0: 10, 1: 10}


def test_a_sources_own_validation_split_wins():
    decided = statuses(
        pd.concat(
            [keys(range(50)), keys(range(45, 55)).assign(status="holdout")], ignore_index=True
        )
    )

    assert decided.status.value_counts().to_dict() == {"train": 135, "holdout": 30, "leak": 15}


def test_repeats_are_dropped_and_an_input_with_both_labels_is_reported(prepare):
    rows = graded(40)
    prepared = prepare(
        [*rows, rows[0] | {"note": "again"}, rows[2] | {"label": False}], balance="none"
    )
    figures = prepared.balance.figures

    assert figures["by_label"]["repeats"] == {"1": 1}
    assert figures["train"] + figures["holdout"] == 79
    assert [(each["row"], each["reason"]) for each in rejections(prepared.balance)] == [
        (row, "the same input also appears with another label") for row in (3, 82)
    ]
    sections = data_report(prepared.outputs, prepared.inputs.tokenizer.path, prepared.summary)
    report = markdown.render(sections)
    assert (
        "| download | read | 82 | 41 | 41 |" in report
        and "| balance | repeats | 1 | 0 | 1 |" in report
    )
    assert "another label ` | 2 |" in report and "█" in report and "<|im_end|>⟧" in report


@pytest.mark.parametrize(
    ("rows", "data", "message"),
    [
        (graded(40)[::2], {}, "Only one class"),
        (graded(40), {"holdout": 1e-9}, "holdout split came out empty.*data.holdout"),
        ([{"prompt": "p", "response": "r"}], {"verdict": False}, "data.balance=none"),
        ([], {}, "no rows"),
    ],
)
def test_data_that_cannot_be_learnt_from_is_refused_before_training(prepare, rows, data, message):
    with pytest.raises(BadInput, match=message):
        prepare(rows, **data)


def test_max_rejected_counts_each_file_over_all_steps(home, model_folder, tmp_path):
    small = graded(10, start=500)
    small[0]["label"], small[3]["solution"] = "?", "<|im_start|>"
    files = [
        write_jsonl(tmp_path / "large.jsonl", graded(200)),
        write_jsonl(tmp_path / "small.jsonl", small),
    ]
    outputs = Prepared(
        home,
        recipe_of("cot-verify", model_folder(), files, data={"holdout": 0.3, "balance": "none"}),
    ).outputs

    check_rejected(outputs[:2], 0.05)
    check_rejected(outputs, None)
    with pytest.raises(
        BadInput,
        match=r"(?s)2 of the 20 rows of .*small.jsonl.*row 1: the label.*row 4: .*control token",
    ):
        check_rejected(outputs, 0.05)


def test_over_long_rows_are_counted_apart_and_fail_only_when_they_are_most(prepare):
    rows = graded(40)
    rows[0]["solution"] *= 100
    tokens = prepare(rows, max_length=400, balance="none").tokenize
    figures = tokens.figures

    check_tokenized(tokens)
    assert figures["by_label"]["too_long"] == {"1": 1} and "rejected" not in figures
    with pytest.raises(BadInput, match=r"data\.max_length"):
        check_tokenized(prepare(rows, max_length=10).tokenize)
