"""`data.sources`: several sources as one set of training rows."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core.base.errors import BadInput
from sft_core.config.settings.data import VERIFIER_PROMPT
from sft_core.data.balance import BalanceSettings, Share, decide
from sft_core.data.example import stable_hash
from sft_core.data.tables import SPLITS, read_rows
from sft_core.reports import markdown
from sft_core.store import Home
from sft_core.text.profile import load_tokenizer
from sft_core.text.report import data_report
from sft_core.text.token_rows import TokenRows
from sft_core.training.batching import BatchSchedule
from tests.support.pipeline import Prepared, mix_of, rejections
from tests.support.rows import graded, public_file, write_jsonl


@pytest.fixture
def prepare(home, model_folder, tmp_path):
    def run(sources, recipe="cot-verify", home=home, **data):
        for name, source in sources.items():
            if rows := source.pop("rows", None):
                source["path"] = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        data = {"holdout": 0.3, "balance": "none"} | data
        return Prepared(home, mix_of(recipe, model_folder(), sources, data=data))

    return run


def rows_of(prepared, side):
    return list(read_rows(prepared.balance.folder / f"rows/{side}.parquet"))


def worked(questions):
    return [
        {"prompt": row["question"], "response": "hello world"} for row in graded(questions)[::2]
    ]


def test_public_files_and_a_nested_one_are_one_mix_with_the_labels_that_they_mean(
    prepare, tmp_path
):
    gsm8k, mistakes = public_file("gsm8k_graded.jsonl"), public_file("mr_gsm8k.json")
    nested = {
        f"q-{n}": [{"item": {"text": f"Exam {n}"}, "Steps": ["So", v], "Verdict": v} for v in "AF"]
        for n in range(30)
    }
    (tmp_path / "exam.json").write_text(json.dumps(nested))
    sources = {
        "graded": {"path": gsm8k},
        "mistakes": {
            "path": mistakes,
            "columns": {"question": "problem", "solution": "steps"},
            "label": "label == -1",
        },
        "exam": {
            "path": tmp_path / "exam.json",
            "records": "*[]",
            "columns": {"question": "item.text", "solution": "steps"},
            "label": "verdict == 'A'",
        },
    }
    prepared = prepare(sources, prompt_template="{{ question }}{{ solution[:9] }}", max_rows=2000)
    expected = [
        [json.loads(line)["label"] for line in gsm8k.read_bytes().splitlines()],
        [row["label"] < 0 for row in json.loads(mistakes.read_bytes())],
        [row["Verdict"] != "F" for rows in nested.values() for row in rows],
    ]
    every_row = list(read_rows(prepared.download.folder / "rows/train.parquet"))

    assert [row.label for row in every_row] == [int(each) for source in expected for each in source]
    for side in SPLITS:
        kept, tokens = rows_of(prepared, side), TokenRows(prepared.tokenize.folder / side)
        assert {row.member for row in kept} == {0, 1, 2}
        assert tokens.examples["label"].tolist() == [expected[r.member][r.row - 1] for r in kept]


def test_an_epoch_sees_each_source_as_often_as_its_weight_says(prepare):
    weights = {"once": 1, "thrice": 3, "half": 0.5}
    prepared = prepare({
        name: {"rows": graded(400, start=1000 * index), "weight": weight}
        for index, (name, weight) in enumerate(weights.items())
    })  # fmt: skip
    unweighted = prepare({name: {"rows": graded(400, 1000 * i)} for i, name in enumerate(weights)})
    source_of = {row.id: row.member for row in rows_of(unweighted, "train")}
    tokens = TokenRows(prepared.tokenize.folder / "train")
    schedule = BatchSchedule(tokens.groups_to_shuffle, batch_size=8, seed=0)
    steps = [
        tokens.examples["id"][schedule.examples(n)].tolist()
        for n in range(schedule.steps_per_epoch)
    ]
    seen = Counter(identity for step in steps for identity in step)
    once, thrice, half = ([seen[i] for i in source_of if source_of[i] == m] for m in range(3))

    assert (set(once), set(thrice), set(half)) == ({1}, {3}, {0, 1})
    assert np.mean(half) == pytest.approx(0.5, abs=0.05)
    assert np.mean([len(set(step)) < len(step) for step in steps]) < 0.1  # Repeats are spread out.
    assert prepared.tokenize.part("holdout").digest == unweighted.tokenize.part("holdout").digest
    assert [each.seen for each in prepared.summary.sources] == [sum(once), sum(thrice), sum(half)]
    targets = Counter()
    for example, identity in enumerate(tokens.examples["id"].tolist()):
        targets[source_of[identity]] += sum(len(each.targets) for each in tokens.sequences(example))
    assert [each.trained_tokens for each in prepared.summary.sources] == [
        targets[m] for m in range(3)
    ]
    sections = data_report(prepared.outputs, prepared.inputs.tokenizer.path, prepared.summary)
    report = markdown.render(sections)
    [line] = [each for each in report.splitlines() if each.startswith("| ` thrice ` | 3 |")]
    assert f"| {sum(thrice):,} |" in line and line.endswith(f"{targets[1] / targets.total():.1%} |")


def decided(questions_by_source, weights, balance="none", most=None, **share):
    """Three solutions to each question, of which one is right."""
    rows = [
        (stable_hash([m, q, s]), stable_hash([m, q]), stable_hash(q), m, int(s == 0), "train")
        for m, questions in enumerate(questions_by_source)
        for q in questions
        for s in range(3)
    ]
    keys = pd.DataFrame(rows, columns=["id", "group", "question", "member", "label", "status"])
    keys = keys.astype(dict.fromkeys(["id", "group", "question"], "uint64"))
    keys = keys.assign(same=keys.question, source=keys.member, generator=0)
    shares = tuple(Share(name="s", weight=weight, **share) for weight in weights)
    return decide(BalanceSettings(holdout=0.2, balance=balance, max_rows=most, shares=shares), keys)


@settings(max_examples=15)
@given(st.floats(0.3, 4), st.sets(st.integers(60, 10**6), max_size=50))
def test_how_often_a_row_is_seen_never_changes_as_the_data_grows(weight, new):
    before = decided([range(60)], [weight]).set_index("id")
    after = decided([[*new, *range(60)]], [weight]).set_index("id").loc[before.index]

    assert after[["status", "times"]].equals(before[["status", "times"]])
    assert (before.times[before.status == "holdout"] == 1).all()


@settings(max_examples=15)
@given(st.lists(st.sampled_from([0.5, 1, 2.5, 3]), min_size=2, max_size=3))
def test_balancing_evens_out_the_labels_that_an_epoch_sees(weights):
    keys = decided([range(40 * m, 40 * m + 80) for m in range(len(weights))], weights, "train")
    seen = keys[keys.status == "train"].groupby("label").times.sum()
    sides = keys.assign(held=keys.status == "holdout").groupby("question").held.nunique()

    assert abs(seen[0] - seen[1]) < 3 and (sides == 1).all()
    assert set(keys.label[keys.status == "undersampled"]) == {0}


def test_a_source_that_is_added_moves_no_question_to_the_other_side():
    alone, beside = decided([range(200)], [1]), decided([range(200), range(200)], [1, 1])

    assert beside.status.tolist() == alone.status.tolist() * 2


def test_the_overall_limit_keeps_the_labels_even(prepare):
    right, wrong = graded(100)[::2], graded(300)[1::2]
    sources = {
        "right": {"rows": right, "weight": 3},
        "wrong": {"rows": wrong},
        "worked": {"rows": worked(30), "verdict": False},
    }
    seen = [each.seen for each in prepare(sources, balance="train", max_rows=90).summary.sources]

    assert abs(seen[0] - seen[1]) <= 3 and 4 <= seen[2] <= 9


def test_a_row_for_which_the_heavier_source_has_no_room_stays_in_the_other(prepare):
    def sources(**stressed):
        return {"all": {"rows": graded(40)}, "some": {"rows": graded(20), "weight": 2, **stressed}}

    whole, capped = (prepare(each).summary.sources for each in (sources(), sources(max_rows=5)))

    assert capped[1].train == 5
    assert sum(each.train for each in capped) == sum(each.train for each in whole)


def test_a_sources_limit_counts_its_rows_before_their_weight():
    keys = decided([range(50), range(50, 100)], [1, 3], max_rows=20)

    assert keys[keys.status == "train"].groupby("member").times.sum().tolist() == [20, 60]


def test_a_question_is_held_out_in_every_format_or_in_none(prepare, tmp_path):
    def finished(row):
        prompt = VERIFIER_PROMPT.replace("{{ question }}", row["question"])
        return {"prompt": prompt + row["solution"], "response": "Yes" if row["label"] else "No"}

    write_jsonl(
        tmp_path / "own/train.jsonl",
        [row | {"solution": row["solution"] + "!"} for row in graded(30)],
    )
    write_jsonl(tmp_path / "own/validation.jsonl", graded(5, start=30))
    prepared = prepare({
        "graded": {"rows": graded(60)},
        "finished": {"rows": list(map(finished, graded(60)))},
        "worked": {"rows": worked(60), "verdict": False},
        "own": {"path": tmp_path / "own"},
    })  # fmt: skip

    def questions(side):
        bodies = (row.body.partition("Question ")[2] for row in rows_of(prepared, side))
        return {int("".join(filter(str.isdigit, body[:2]))) for body in bodies}

    assert questions("train") | questions("holdout") == set(range(60))
    assert questions("train").isdisjoint(questions("holdout"))
    assert questions("holdout") > set(range(30, 35)) and len(questions("train")) > 15


def test_repeats_and_conflicts_are_found_across_sources(prepare):
    flipped = graded(1, start=5)[0] | {"label": False}
    prepared = prepare({
        "all": {"rows": graded(40)},
        "some": {"rows": [*graded(3), flipped], "weight": 2},
    })  # fmt: skip
    kept = Counter(row.member for side in SPLITS for row in rows_of(prepared, side))

    assert kept == {0: 80 - 6 - 1, 1: 6}
    assert [(each["source"], each["row"]) for each in rejections(prepared.balance)] == [
        (0, 11),
        (1, 7),
    ]


@pytest.mark.parametrize(
    ("train_on", "verdicts"),
    [("response", {"Yes sir<|im_end|>", "No sir<|im_end|>"}), ("choice", {"Yes", "No"})],
)
def test_each_kind_of_row_is_trained_by_its_own_rule(prepare, train_on, verdicts):
    sources = {"graded": {"rows": graded(30)}, "worked": {"rows": worked(30), "verdict": False}}
    prepared = prepare(sources, train_on=train_on, balance="train", responses=["No sir", "Yes sir"])
    tokens, trained = TokenRows(prepared.tokenize.folder / "train"), {}
    tokenizer = load_tokenizer(prepared.inputs.tokenizer.path)
    for example, label in enumerate(tokens.examples["label"]):
        [(ids, targets)] = tokens.sequences(example)
        text = tokenizer.decode(ids[targets].tolist(), skip_special_tokens=False)
        trained.setdefault(label >= 0, set()).add(text)

    assert trained == {True: verdicts, False: {"hello world<|im_end|>"}}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"label": "labl"}, r"data\.sources\.b\.label uses 'labl'.*'Question 100"),
        ({"records": "rows"}, r"data\.sources\.b\.records finds no rows.*'Question 100"),
        ({"where": {"label": "?"}}, r"no rows that pass data\.sources\.b\.where.*'Question 100"),
        ({"columns": {"question": "q"}}, r"data\.sources\.b\.columns\.question is 'q'"),
        ({"rows": graded(2)}, r"data\.sources\.b ends up with no rows \(repeats: 4\).*'Question 0"),
        ({"rows": worked(9)}, r"set data\.sources\.b\.verdict to false"),
        ({"rows": None, "path": "/no/such.csv"}, r"data\.sources\.b\.path: there is no file"),
    ],
)
def test_a_bad_source_is_named_before_any_part_of_the_model_is_fetched(
    prepare, tmp_path, source, message
):
    sources = {"a": {"rows": graded(40)}, "b": {"rows": graded(9, start=100)} | source}

    with pytest.raises(BadInput, match=f"(?s){message}"):
        prepare(sources, home=Home(tmp_path / "home"))
    assert {each.name for each in tmp_path.glob("home/outputs/*")} <= {"download"}


def test_a_mix_may_come_from_the_hub_and_a_url(prepare, own_hub, web, tmp_path):
    def as_bytes(start):
        return write_jsonl(tmp_path / "rows", graded(20, start)).read_bytes()

    own_hub.put("datasets", "owner/rows", {"train.jsonl": as_bytes(0)})
    web.files["a.jsonl"] = as_bytes(20)
    url = f"{web.origin}/public/a.jsonl"
    prepared = prepare({"hub": {"path": "owner/rows"}, "url": {"path": url}})

    assert [(each.name, each.rows) for each in prepared.summary.sources] == [
        ("hub", 40),
        ("url", 40),
    ]
    assert list(prepared.inputs.pins.data_revisions) == ["owner/rows", url]
