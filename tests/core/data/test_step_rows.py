"""Rows whose steps have labels, from the file to the tokens that are trained."""

import json
import re
from collections import Counter

import pandas as pd
import pytest

from sft_core.base.errors import BadInput
from sft_core.data.formats.steps import step_number
from sft_core.data.row_stats import check_rejected
from sft_core.data.tables import JUNK, both_sides, read_rows
from sft_core.text.token_rows import TokenRows
from tests.support.pipeline import Prepared, preview_of, recipe_of
from tests.support.rows import public_file, public_rows, write_jsonl
from tests.support.steps import stepwise

THREE = {"question": "Q", "steps": ["a", "b\n\nstill b", "c"]}
_TURN = re.compile(r"(?s)user\n(.*?)<\|im_end\|>\n<\|im_start\|>assistant\n")


@pytest.fixture
def recipe(tmp_path, model_folder):
    def build(rows, name="rows.jsonl", validation=None, **data):
        file = write_jsonl(tmp_path / name, rows) if isinstance(rows, list) else rows
        settings = {"data": {"max_length": None} | data, "validation": validation or {}}
        return recipe_of("step-verify", model_folder(), file, **settings)

    return build


def trained(preview, sequence):
    """Each user's turn, with the verdict that is trained after it, if one is."""
    decode, ids = preview.tokenizer.decode, sequence.ids
    verdicts = {
        len(_TURN.findall(decode(ids[:start], False))) - 1: decode(ids[start:end])
        for start, end in sequence.spans
    }
    return [(it, verdicts.get(at)) for at, it in enumerate(_TURN.findall(decode(ids, False)))]


@pytest.fixture
def seen(home, recipe):
    """For each row, its turns and their verdicts, or why it is set aside."""

    def run(rows, **data):
        preview = preview_of(home, recipe(rows, **data))
        return [row.rejected or trained(preview, *row.sequences) for row in preview]

    return run


def expected(question, steps, are_right):
    turns = []
    for step, is_right in zip(steps, are_right, strict=False):
        text = step.strip() if turns else f"{question}\n\n{step.strip()}"
        turns.append((text, "+" if is_right else "-"))
        if not is_right:
            break
    return turns


@pytest.fixture(scope="module")
def mistakes():
    rows = json.loads(public_file("mr_gsm8k.json").read_bytes())
    return [
        (it["problem"], it["steps"], [n != it["label"] for n in range(len(it["steps"]))])
        for it in rows
    ]


def test_each_step_of_processbenchs_shape_has_its_label(seen, mistakes):
    assert seen(public_file("mr_gsm8k.json"), first_step=0) == [expected(*it) for it in mistakes]


def test_so_has_each_of_trls_in_json_and_in_a_csv_from_pandas(seen, mistakes, tmp_path):
    rows = [dict(zip(("prompt", "completions", "labels"), it, strict=True)) for it in mistakes[::9]]
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)

    assert seen(rows) == seen(tmp_path / "rows.csv") == [expected(*it) for it in mistakes[::9]]


def test_so_has_each_of_rlhflows_and_a_questions_solutions_are_one_group(
    home, recipe, seen, mistakes
):
    def conversation(question, steps, are_right):
        said = zip([f"{question} {steps[0]}", *steps[1:]], are_right, strict=True)
        turns = (("user", step, "assistant", "-+"[is_right]) for step, is_right in said)
        return [{"role": it[n], "content": it[n + 1]} for it in turns for n in (0, 2)]

    some = [(question.strip(), *rest) for question, *rest in mistakes[::9]]
    unnumbered = [("How many? ", [f"It is {n}. Or so.", "Done"], [True, n % 2]) for n in range(9)]
    rows = [{"conversations": conversation(*it)} for it in some + unnumbered]
    read = Prepared(home, recipe(rows, holdout=0.5)).download.folder / "rows/train.parquet"

    assert seen(rows)[: len(some)] == [expected(*it) for it in some]
    assert len({row.group for row in read_rows(read) if row.row > len(some)}) == 1


def test_so_has_each_of_math_shepherds_though_its_sums_have_those_signs(seen):
    def by_lines(row):
        question, _, solution = row["label"].partition(" Step 1:")
        lines = f"Step 1:{solution}".split("\n")
        return expected(question, [it[:-1] for it in lines], [it[-1] == "+" for it in lines])

    name = "math_shepherd_sample.jsonl"
    assert seen(public_file(name)) == list(map(by_lines, public_rows(name)))


def test_so_has_each_rated_step_of_prm800k_on_the_path_and_off_it(home, recipe):
    preview = preview_of(home, recipe(public_file("prm800k_sample.jsonl")))
    for row, raw in zip(preview, public_rows("prm800k_sample.jsonl"), strict=True):
        if raw["label"]["finish_reason"] == "give_up":
            assert "give_up" in row.rejected
            continue
        path, ratings = [], set()
        for step in raw["label"]["steps"]:
            rated = [*step["completions"], *filter(None, [step["human_completion"]])]
            for each in rated:
                turns = expected(raw["question"]["problem"], [*path, each["text"]], [1] * 99)
                ratings.add((tuple(it for it, _ in turns), "-" if each["rating"] == -1 else "+"))
            chosen = step["human_completion"] or rated[step["chosen_completion"] or 0]
            path.append(chosen["text"])
        sequences = [trained(preview, each) for each in (*row.sequences, *row.alternatives)]
        found = [
            (tuple(text for text, _ in turns[: at + 1]), verdict)
            for turns in sequences
            for at, (_, verdict) in enumerate(turns)
            if verdict
        ]

        assert sorted(found) == sorted(ratings) and len(sequences[0]) == len(path)
        assert len(row.steps) == len(raw["question"].get("pre_generated_steps", path))


def test_a_solution_that_its_rater_gave_up_on_is_no_fault_even_from_the_cache(home, recipe):
    file = public_file("prm800k_sample.jsonl")
    outputs = [
        Prepared(home, recipe(file, holdout=0.5, validation={"slice_by": by})).download
        for by in ([], ["generation"])
    ]
    copied = Prepared(
        home,
        recipe_of(
            "step-verify",
            recipe(file).model.name,
            [file, public_file("math_shepherd_sample.jsonl")],
            data={"holdout": 0.5},
        ),
    ).download

    for output in (*outputs, copied):
        assert output.figures["rejected"] == 1
        check_rejected([output], limit=0)


@pytest.mark.parametrize(
    ("cells", "first_step", "verdicts"),
    [
        ([0, 2, -1], 0, ["-", "++-", "+++"]),
        (["1", 3.0, " -1 "], 1, ["-", "++-", "+++"]),
        ([None, "N/A", "", 1], 0, ["+++", "+++", "+++", "+-"]),
        ([None, "N/A", -1], 0, ["ungraded", "ungraded", "+++"]),
        ([3, -2, 1.5, "two", True], 0, ["out of range"] * 2 + ["not the number"] * 3),
        ([0, 4], 1, ["out of range: 0, and the steps are 1 to 3", "out of range"]),
    ],
)
def test_a_first_error_counts_from_where_the_recipe_says(seen, cells, first_step, verdicts):
    found = seen([THREE | {"first_error": each} for each in cells], first_step=first_step)

    for row, wanted in zip(found, verdicts, strict=True):
        assert wanted in row if wanted[0].isalpha() else wanted == "".join(it for _, it in row)


def test_a_minus_one_far_down_the_file_makes_a_blank_at_its_start_ungraded(seen):
    rows = [THREE | {"first_error": each} for each in (None, *[1] * 300, -1)]

    assert "ungraded" in seen(rows, first_step=0)[0]


@pytest.mark.parametrize(
    ("labels", "verdicts"),
    [
        ([True, "+", 1], "+++"),
        (["yes", "-", None], "+-"),
        ([False, True, False], "-"),
        ([True, False], "2 for 3"),
        ([True] * 4, "4 for 3"),
        ([True, None, False], "no label: step 2"),
        ([1, 0.5, 0], "neither true nor false"),
        ([1, 0, -1], "neither true nor false"),
    ],
)
def test_labels_that_do_not_fit_the_steps_set_the_row_aside(seen, labels, verdicts):
    [row] = seen([THREE | {"step_labels": labels}])

    assert verdicts in row if " " in verdicts else verdicts == "".join(it for _, it in row)


@pytest.mark.parametrize(
    ("solution", "data"),
    [
        ("a\nb\n\nc\n\n", {}),
        ("a\r\nb\r\n\r\n\r\n\r\nc", {}),
        ("a\nb | c", {"step_separator": "|"}),
    ],
)
def test_a_text_is_split_at_the_separator(seen, solution, data):
    rows = [{"question": "Q", "work": solution, "step_labels": [1, 0]}]

    assert seen(rows, columns={"solution": "work"}, **data) == [[("Q\n\na\nb", "+"), ("c", "-")]]


@pytest.mark.parametrize(
    ("cells", "data", "refusal"),
    [
        ({"first_error": 1}, {}, "Set data.first_step to 0 or 1"),
        ({"label": -1}, {}, "Set data.first_step to 0 or 1"),
        ({"label": 1}, {"first_step": 0}, "is a verdict or the first wrong step"),
        ({"at": 1}, {"first_step": 0}, "data.columns.first_error=COLUMN"),
        ({"first_error": 1, "step_labels": [1, 0, 0]}, {}, "Choose.*step_labels.*first_error"),
        (
            {"labels": [1, 0, 0]},
            {"prompt_template": "{{ solution }}{{ labels }}"},
            "gives? its own",
        ),
        ({"labels": [1, 0, 0]}, {"prompt_template": "{{ solution }}{{ steps }}"}, "Call the steps"),
    ],
)
def test_what_a_file_does_not_say_is_not_guessed(seen, cells, data, refusal):
    with pytest.raises(BadInput, match=refusal):
        seen([THREE | cells], **data)


def test_a_named_set_may_count_from_elsewhere(home, recipe, tmp_path):
    exam = write_jsonl(tmp_path / "exam.jsonl", [THREE | {"first_error": 2}])
    sets = {"sets": {"exam": {"path": str(exam), "first_step": 1}}}
    prepared = Prepared(home, recipe(stepwise(30), validation=sets, first_step=0, holdout=0.3))

    assert [row.first_error for row in read_rows(prepared.inputs.sets["exam"].rows.path)] == [1]


def test_a_solution_with_two_first_errors_is_not_trained_on(home, recipe):
    rows = [*stepwise(30), THREE | {"first_error": 0}, THREE | {"first_error": 2}]
    balanced = Prepared(home, recipe(rows, first_step=0, holdout=0.3)).balance

    assert balanced.figures["reasons"] == {"the same input also appears with another label": 2}


@pytest.mark.parametrize("rare", [0, 1])
def test_balancing_never_drops_a_wrong_step(home, recipe, rare):
    rows = [it for at, it in enumerate(stepwise(90)) if (it["first_error"] < 0) != rare or at < 60]
    every, balanced = (
        Counter(
            Prepared(home, recipe(rows, first_step=0, holdout=0.3, balance=each)).balance.figures[
                "by_label"
            ]["train"]
        )
        for each in ("none", "train")
    )

    assert balanced == {"0": every["0"], "1": min(every.values())}


def test_a_wrong_step_counts_for_error_weight_right_ones_and_takes_no_more_tokens(home, recipe):
    plain, weighed = (
        TokenRows(
            Prepared(
                home, recipe(stepwise(20), first_step=0, holdout=0.3, error_weight=it)
            ).tokenize.folder
            / "train"
        )
        for it in (1, 4)
    )
    for example, label in enumerate(plain.examples["label"]):
        [(ids, targets)], [(same_ids, repeated)] = (
            it.sequences(example) for it in (plain, weighed)
        )
        last = Counter(targets[-2:].tolist() * (0 if label else 3))

        assert (ids == same_ids).all() and Counter(repeated.tolist()) == Counter(
            targets.tolist()
        ) + last


def test_junk_is_only_what_is_wrong_from_its_first_step(home, recipe):
    prepared = Prepared(home, recipe(stepwise(40), first_step=0, holdout=0.3, junk=0.5))
    rows = list(read_rows(both_sides(prepared.balance.folder / "rows")[0]))
    junk = [row.example for row in rows if row.generator == JUNK]
    own = {(it["question"], it["steps"][0]) for it in stepwise(40)}

    assert len(junk) > 20 and {it.first_error for it in junk} == {0}
    assert own.isdisjoint((it.fields["question"], it.steps[0]) for it in junk)
    assert prepared.tokenize.figures["train"] == len(rows)


@pytest.mark.parametrize(("cell", "number"), [("\u22121", "-1"), ("\uff12", "2"), (3.0, "3")])
def test_a_steps_number_may_be_typeset(cell, number):
    assert step_number(cell) == number
