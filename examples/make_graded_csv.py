"""Prints a CSV of made-up arithmetic questions, each with a right and a wrong solution.

python examples/make_graded_csv.py QUESTIONS > graded.csv

The seed is fixed, so a larger file starts with the rows of a smaller one.
"""

import csv
import sys
from itertools import product
from random import Random

THINGS = ("apples", "books", "coins", "eggs", "pens", "stamps")
STORIES = {
    "+": "A shop has {a} {things} and gets {b} more. How many are there now?",
    "-": "A shop has {a} {things} and sells {b}. How many are left?",
}
# The first has no solution, and the second a label that is neither true nor false.
BAD_ROWS = [
    ("A shop has 5 hats and gets 2 more. How many are there now?", "", "true"),
    ("A shop has 9 hats and sells 4. How many are left?", "9 - 4 = 5. Answer: 5", "maybe"),
]


def work_out(a: int, sign: str, b: int, slip: int = 0) -> str:
    """A worked solution, whose final answer is too large by `slip`."""
    result = a + b if sign == "+" else a - b
    return f"{a} {sign} {b} = {result}. Answer: {result + slip}"


def graded_rows(questions: int) -> list[tuple[str, str, str]]:
    """A wrong solution either uses the wrong operation or miscopies its result."""
    random = Random(0)
    problems = list(product(range(10, 60), STORIES, range(2, 10), THINGS))
    random.shuffle(problems)
    rows = []
    for a, sign, b, things in problems[:questions]:
        question = STORIES[sign].format(a=a, b=b, things=things)
        if random.random() < 0.5:
            wrong = work_out(a, "-" if sign == "+" else "+", b)
        else:
            wrong = work_out(a, sign, b, slip=random.randint(10, 30))
        rows += [(question, work_out(a, sign, b), "true"), (question, wrong, "false")]
    return rows


if __name__ == "__main__":
    rows = graded_rows(int(sys.argv[1]))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows([("question", "solution", "label"), *rows[:2], *BAD_ROWS, *rows[2:]])
