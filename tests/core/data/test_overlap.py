"""Finding a benchmark's questions in the data."""

import json
import re
from itertools import product
from random import Random

import pytest

from sft_core.data.overlap import LISTING, Benchmark, Text, overlaps_with
from sft_core.data.tables import read_rows
from sft_core.store import Home
from tests.support.pipeline import Prepared, recipe_of
from tests.support.rows import graded, public_file, write_jsonl

BAKER = (
    "A baker puts 1,200 rolls into bags of 4 and takes them to the market on Saturday. "
    "She sells each of the bags for $2.50 to the people who walk past her stall. "
    "How much money does she bring home at the end of the day?"
)
FIRST, SECOND, THIRD = re.split(r"(?<=\.) ", BAKER)


def found(questions, text):
    return Benchmark(questions).asked_in(Text(text))


@pytest.mark.parametrize(
    "text",
    [
        BAKER,
        BAKER.upper().replace(" ", "\n").replace("?", " ?"),
        f"Problem 17. {BAKER} Give 2 decimals, within \\boxed{{}}.",
        BAKER.replace("A baker", "Maria").replace("bring home", "earn"),
        BAKER.replace("1,200", "1200").replace("2.50", "2.5").replace(" 4 ", " four "),
        f"{SECOND} {FIRST} {THIRD}",
    ],
)
def test_a_copy_or_a_light_rewording_is_found(text):
    assert found(["Another question", BAKER], text) == {1}


@pytest.mark.parametrize(
    "text",
    [
        BAKER.replace("1,200", "1,300"),
        BAKER.replace("2.50", "25"),
        BAKER.replace(" 4 ", " five "),
        BAKER.replace("1,200 rolls into bags of 4", "4 rolls into bags of 1,200"),
        BAKER.replace("each of the bags", "3 of the bags"),
        f"A smith makes 1,200 nails, 4 at a time, for $2.50. {THIRD}",
    ],
)
def test_another_number_or_a_shared_phrase_makes_another_problem(text):
    assert not found([BAKER], text)


def test_a_short_question_has_to_match_word_for_word():
    questions = ["What is 7 + 5?", "小明有3个苹果,又买了5个,他现在一共有多少个苹果?"]

    assert found(questions, "what is 7+5") == {0}
    assert not found(questions, "What is 7 - 5?") and not found(questions, "What is 7 + 5 + 1?")
    assert found(questions, "题目:" + questions[1].replace("小明", "小红")) == {1}


def test_an_instruction_that_the_questions_share_matches_nothing():
    instruction = (
        "Read the review below with care, and then say in a word whether its writer was glad: "
    )
    reviews = ["the soup was cold", "the staff were kind", "the room was dark", "the view was wide"]
    questions = [instruction + review for review in reviews]

    assert found(questions, questions[1]) == {1}
    assert not found(questions, instruction + "the soup was hot")


@pytest.mark.parametrize(
    "wrapper", ["{1} Round your final answer to two decimal places, on one line.", "{0}. {1}"]
)
def test_numbers_in_a_sets_instruction_or_numbering_are_not_part_of_a_question(wrapper):
    others = [f"Name a {thing}." for thing in ("bird", "fish", "tree")]
    questions = [wrapper.format(*each) for each in enumerate([*others, BAKER], start=7)]

    assert found(questions, BAKER) == {3}
    assert not found(questions, BAKER.replace(" 4 ", " 5 "))


def test_among_questions_from_one_template_only_a_copy_is_found():
    template = (
        "A farmer keeps {} hens in the barn behind the old house on the hill, and buys {} more at "
        "the market. Later she sells {} to a friend from the village. How many hens are left?"
    )
    numbers = list(product(range(20, 30), range(30, 40), range(2, 12)))
    benchmark = Benchmark([template.format(*each) for each in numbers[::2]])

    for index, each in enumerate(numbers[:200]):
        text = template.format(*each)
        assert benchmark.asked_in(Text(text)) == (set() if index % 2 else {index // 2})
        assert not benchmark.asked_in(Text(text.replace("A farmer", "Ann")))
        assert not benchmark.asked_in(Text(text.replace("hens", "geese")))


def test_on_gsm8k_rewordings_are_found_and_other_numbers_are_not():
    lines = public_file("gsm8k_graded.jsonl").read_bytes().splitlines()
    questions = list(dict.fromkeys(json.loads(line)["question"] for line in lines))
    benchmark, random = Benchmark(questions), Random(0)
    reworded, renumbered = [], []
    for index, question in enumerate(questions):
        assert benchmark.asked_in(Text(question)) == {index}
        other = re.sub(r"^[A-Z][a-z]+", "Sam", question).replace("How many", "What number of")
        reworded.append(index in benchmark.asked_in(Text(f"Solve this: {other} Explain.")))
        if numbers := list(re.finditer(r"\d+", question)):
            number = random.choice(numbers)
            other = f"{question[: number.start()]}{int(number[0]) + 1}{question[number.end() :]}"
            renumbered.append(index in benchmark.asked_in(Text(other)))

    print(sum(reworded), len(reworded), sum(renumbered), len(renumbered))
    assert sum(reworded) > 0.95 * len(questions) and not any(renumbered)


@pytest.fixture
def prepare(home, model_folder, tmp_path):
    def run(rows, home=home, **data):
        exam = [
            {"ask": BAKER, "solution": "s", "error": -1},
            {"ask": "Why?", "solution": "s", "error": 2},
        ]
        (tmp_path / "exam.json").write_text(json.dumps({"items": exam}))
        problems = [{"question": row["question"], "answer": 1} for row in graded(10)]
        validation = {
            "sets": {
                "exam": {
                    "path": str(tmp_path / "exam.json"),
                    "records": "items",
                    "columns": {"question": "ask"},
                    "label": "error == -1",
                }
            },
            "reasoning": str(write_jsonl(tmp_path / "problems.jsonl", problems)),
        }
        file, data = (
            write_jsonl(tmp_path / "rows.jsonl", rows),
            {"holdout": 0.2, "balance": "none"} | data,
        )
        return Prepared(
            home, recipe_of("cot-verify", model_folder(), file, data=data, validation=validation)
        )

    return run


def counts(prepared):
    overlaps = overlaps_with(
        prepared.inputs.overlap, prepared.balance.folder / "rows/train.parquet"
    )
    return {
        each.name: (each.questions, each.in_data, each.in_training, each.training_rows)
        for each in overlaps
    }


ROWS = [*graded(40), *(row | {"question": BAKER.replace("A baker", "Maria")} for row in graded(1))]


def test_overlap_is_counted_and_left_out_unless_that_is_turned_off(prepare):
    kept, cleaned = prepare(ROWS, decontaminate=False), prepare(ROWS)
    trained = sum(row.row <= 20 for row in read_rows(kept.balance.folder / "rows/train.parquet"))

    assert counts(kept) == {"exam": (2, 1, 1, 2), "reasoning": (10, 10, trained // 2, trained)}
    assert counts(cleaned) == {"exam": (2, 1, 0, 0), "reasoning": (10, 10, 0, 0)}
    assert cleaned.balance.figures["contaminated"] == trained + 2 and trained > 0
    assert cleaned.tokenize.part("holdout").digest == kept.tokenize.part("holdout").digest
    listed = json.loads((kept.inputs.overlap.folder / LISTING).read_bytes().splitlines()[-1])
    assert (listed["row"], listed["set"], listed["its_question"]) == (82, "exam", BAKER)


def test_only_new_questions_are_compared(prepare, tmp_path, monkeypatch):
    prepare(ROWS[4:], home=Home(tmp_path / "home"))
    fresh, compared = prepare(ROWS, home=Home(tmp_path / "fresh")), set()
    asked_in = Benchmark.asked_in
    monkeypatch.setattr(
        Benchmark, "asked_in", lambda self, text: compared.add(text) or asked_in(self, text)
    )
    grown = prepare(ROWS, home=Home(tmp_path / "home"))

    assert len(compared) == 2
    assert grown.inputs.overlap.part("").digest == fresh.inputs.overlap.part("").digest
