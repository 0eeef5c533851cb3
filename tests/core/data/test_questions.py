"""Which texts ask the same question."""

from itertools import combinations, product
from random import Random

import pytest

from sft_core.data import demo
from sft_core.data.example import Example, exchange
from sft_core.data.questions import among
from tests.support.rows import public_rows

WRAPPERS = (
    "{}",
    "Solve: {}",
    "{} Think step by step.",
    "Please solve {} Be brief.",
    "Löse die Aufgabe. {} Antworte kurz.",
    "请解答\uff1a{}",
    "<problem>{}</problem>",
    'Answer "{}" in as few as 2 lines',
    "[INST] {} [/INST]",
    "{}\n\nUse at most 50 words.",
    "You are a tutor. Tom had 3 pens and lost 1, so he has 2. " * 40 + "\n{}\nRound to 2 decimals.",
)
NAMES = ("Ann", "Eve", "Mia")
TEMPLATES = {
    "sums": [f"What is {a} + {b}?" for a, b in product(range(5), repeat=2)],
    "numbers in every sentence": [
        f"{name} has {a} apples. She buys {b} more. How many are there now?"
        for name, a, b in product(NAMES, range(2, 6), range(2, 6))
    ],
    "a name in one sentence": [
        f"{name} went to the market. A melon costs {a} coins, and a bag holds 4. What does it cost?"
        for name, a in product(NAMES, range(2, 24))
    ],
    "a name as a heading": [
        f"Name: {name}\n\nQuestion: Is {a} a larger number than the number of weeks in a year?"
        for name, a in product(NAMES, range(22))
    ],
    "a name in Chinese": [
        f"{name}去市场买东西。一个西瓜的价钱是{a}元。一个袋子装4个西瓜。求一袋西瓜的价钱。"
        for name, a in product(("小明", "小红"), range(22))
    ],
    "another thing to find": [
        f"A jar holds {a} red marbles and {a + 7} blue ones, and no others. What is their {what}?"
        for a, what in product(range(22), ("sum", "product"))
    ],
    "one step more": [
        f"Start with the number {a}, which is written on the board.{step} What do you get?"
        for a, step in product(range(22), ("", " Add 2.", " Add 2. Take away 1."))
    ],
}


def classes(texts):
    """For each text, the place of the first that asks the same."""
    same = among([], texts)[1].tolist()
    return list(map(same.index, same))


@pytest.mark.parametrize("name", TEMPLATES)
def test_in_any_two_instructions_a_question_is_itself_and_no_other_of_its_template(name):
    questions = TEMPLATES[name]
    for pair in Random(name).sample(list(combinations(WRAPPERS, 2)), 12):
        texts = [wrapper.format(question) for wrapper in pair for question in questions]

        assert classes(texts) == [*range(len(questions))] * 2, pair


def test_gsm8ks_questions_are_all_distinct_and_each_is_found_in_an_instruction_of_chance():
    questions = list(dict.fromkeys(row["question"] for row in public_rows("gsm8k_graded.jsonl")))
    random = Random(0)
    wrapped = [random.choice(WRAPPERS[1:-1]).format(each) for each in questions]

    assert classes(questions + wrapped) == [*range(1319)] * 2


@pytest.mark.parametrize(
    "other",
    [
        "Solve: What is 7 + 5?",
        "Problem 17. What is 7 + 5?",
        "Aufgabe: What is 7 + 5?",
        "WHAT IS  7 + 5",
        "**What is 7 + 5?** Put your answer in a box.",
    ],
)
def test_one_copy_is_enough(other):
    assert classes(["What is 7 + 5?", other]) == [0, 0]


@pytest.mark.parametrize(
    "texts",
    [
        ("What is 7 + 5", "What is 7 + 5 + 1?", "What is 7 + 5!", "What is 7 + 5 squared?"),
        ("What is (2 + 3) * 4?", "What is 2 + 3 * 4?", "What is 2 + 34?"),
        ("Who was Henry", "Who was Henry VIII"),
        ("Ann has a cat.", "Mary Ann has a cat.", "It is false that Ann has a cat."),
        ("Put it in the passive voice.", "Put it in the passive voice.\n\nThe cook made soup."),
        ("?", "...", ""),
    ],
)
def test_a_text_is_not_every_text_that_contains_it(texts):
    assert classes(texts) == [*range(len(texts))]


def test_an_instruction_that_is_a_row_of_its_own_joins_no_questions():
    instruction = "Please reason step by step, and put your final answer in a box."
    texts = [instruction, *(f"{instruction} What is {n} + 1?" for n in range(80))]

    assert classes(texts) == [*range(81)]


def test_a_prompt_with_other_questions_as_its_examples_asks_only_its_own():
    questions, random = TEMPLATES["a name in one sentence"][:22], Random(0)
    prompts = [
        "".join(f"Question: {it}\nAnswer: 9\n" for it in random.sample(questions, 2))
        + f"Question: {each}\nAnswer:"
        for each in questions
    ]

    assert classes(questions + prompts) == [*range(22)] * 2


def test_the_demos_rows_ask_no_question_twice():
    statements = (row["statement"] for row in demo.statements(Random(0)))
    talks = (
        Example(kind="conversation", group="", **row).question()
        for row in demo.conversations(Random(0))
    )
    for texts in (list(dict.fromkeys(each)) for each in (statements, talks)):
        assert len(set(among([], texts)[1])) == len(texts)


@pytest.mark.parametrize(
    "frame",
    [
        "Check this.\n## Question:\n{}\n## Proposed Solution:\n{}",
        "Problem: {}\nStudent's answer: {}\nIs that right?",
        "Problem: 1 + 1\nAnswer: 2\nYes\n\nProblem: {}\nAnswer: {}\n",
        "<question>{}</question><solution>{}</solution>",
        "{}\n\nSolution: {}",
    ],
)
def test_a_ready_made_prompt_asks_its_question_whatever_its_solution(frame):
    def asked(*parts):
        turns = exchange(frame.format(*parts), "Yes")
        return Example(kind="pair", messages=turns, label=1, group="").question()

    questions = TEMPLATES["sums"]
    prompts = [asked(each, f"Add them.\nAnswer: {n}") for n in (3, 4) for each in questions]

    assert classes(questions + prompts) == [*range(len(questions))] * 3
