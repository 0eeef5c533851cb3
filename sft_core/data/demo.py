"""Small datasets made from a seed, which a 135M model learns in minutes on a CPU."""

import json
import operator
from collections.abc import Iterator
from random import Random
from typing import Any

from sft_core.base.errors import BadInput
from sft_core.base.locations import DEMO_PREFIX
from sft_core.data.example import SOLUTION_HEADING

Rows = Iterator[dict[str, Any]]

_THINGS = ("apples", "books", "coins", "eggs", "pens", "shells", "stamps", "tiles")
_PLACES = ("box", "shop", "bag", "jar", "shelf", "basket")
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_STORIES = {
    "+": "A {place} has {a} {things} and gets {b} more. How many now?",
    "-": "A {place} has {a} {things} and loses {b}. How many are left?",
    "*": "Each {place} has {a} {things}. How many are in {b} of them?",
}
# With as many of each sign, neither verb nor sign alone says anything, and learning stalls.
_CHANGES = {"gains": "+", "finds": "+", "earns": "+", "loses": "-"}
_KINDS = {
    "an animal": "cat dog horse sheep wolf rabbit tiger mouse goat bear fox whale",
    "a fruit": "apple pear plum mango cherry peach lemon banana grape melon fig apricot",
    "a tool": "hammer saw wrench drill shovel chisel rake axe spade screwdriver clamp crowbar",
    "a vehicle": "car bus truck train tram van bicycle tractor boat taxi ship scooter",
}
_SIZES = ("small", "big", "old", "new", "red", "green", "heavy", "light", "plain", "rare")


def _problem(random: Random) -> tuple[str, str, int, int]:
    sign, a, b = random.choice("+-*"), random.randint(10, 40), random.randint(2, 9)
    words = {"place": random.choice(_PLACES), "things": random.choice(_THINGS)}
    return _STORIES[sign].format(a=a, b=b, **words), sign, a, b


def solutions(random: Random) -> Rows:
    """Word problems, each with a right solution and one with the wrong operation or answer."""
    for _ in range(1500):
        question, sign, a, b = _problem(random)
        result = _OPERATIONS[sign](a, b)
        if random.random() < 0.5:
            other = random.choice([each for each in _OPERATIONS if each != sign])
            wrong = f"{a} {other} {b} = {(slip := _OPERATIONS[other](a, b))}. Answer: {slip}"
        else:
            wrong = f"{a} {sign} {b} = {result}. Answer: {result + random.randint(1, 30)}"
        right = f"{a} {sign} {b} = {result}. Answer: {result}"
        for solution, verdict in ((right, "Yes"), (wrong, "No")):
            yield {"prompt": f"{question}\n{SOLUTION_HEADING}\n{solution}", "response": verdict}


def conversations(random: Random) -> Rows:
    """A tutor who always answers in the same manner, over two turns."""
    for _ in range(800):
        question, sign, a, b = _problem(random)
        result, more = _OPERATIONS[sign](a, b), random.randint(1, 9)
        turns = (
            ("user", question),
            ("assistant", f"Work it out: {a} {sign} {b} = {result}."),
            ("user", f"And with {more} more?"),
            ("assistant", f"Work it out: {result} + {more} = {result + more}."),
        )
        yield {"messages": [{"role": role, "content": text} for role, text in turns]}


def statements(random: Random) -> Rows:
    """True and false claims about what kind of thing something is."""
    for kind, members in _KINDS.items():
        others = [each for each in _KINDS if each != kind]
        for member in members.split():
            for size in _SIZES:
                for place in _PLACES[:3]:
                    for claim in (kind, random.choice(others)):
                        text = f"By the {place}, the {size} {member} is {claim}. True or false?"
                        yield {"statement": text, "label": claim == kind}


def problems(random: Random) -> Rows:
    """Picking one of four numbers. It is easier to check a pick than to make one."""
    for _ in range(520):
        numbers = random.sample(range(10, 100), 4)
        which, answer = random.choice([("smallest", min(numbers)), ("last", numbers[-1])])
        listed = ", ".join(map(str, numbers))
        yield {"question": f"Numbers: {listed}. What is the {which} number?", "answer": answer}


def preferences(random: Random) -> Rows:
    """Two answers to a word problem. The worse one takes the wrong operation, or does not show its
    working, or evades the question. It is as often the shorter as the longer."""
    for _ in range(1200):
        question, sign, a, b = _problem(random)
        other = random.choice([each for each in _OPERATIONS if each != sign])
        result, slip = (_OPERATIONS[each](a, b) for each in (sign, other))
        worse = random.choice([
            *[f"{a} {other} {b} = {slip}, so the answer is {slip}."] * 2,
            f"The answer is {slip}.",
            f"There are many ways to think about {a} and {b}, so it is hard to say.",
        ])  # fmt: skip
        chosen = f"{a} {sign} {b} = {result}, so the answer is {result}."
        yield {"prompt": question, "chosen": chosen, "rejected": worse}


def _told(random: Random, fewest: int) -> tuple[str, list[tuple[str, int]], int]:
    """A question in which a count changes several times, those changes, and the first count."""
    place, things, start = random.choice(_PLACES), random.choice(_THINGS), random.randint(45, 64)
    times = random.randint(fewest, fewest + 2)
    changes = [(random.choice([*_CHANGES]), random.randint(2, 7)) for _ in range(times)]
    story = ", then ".join(f"{verb} {count}" for verb, count in changes)
    return f"A {place} has {start} {things}. It {story}. How many now?", changes, start


def _worked(random: Random, fewest: int) -> Iterator[tuple[str, list[str], list[str], int]]:
    """Each question twice, with its steps, a check of each, and the place of the wrong one or -1.
    That one takes the other sign. It is as likely at any place, and all steps are of one length."""
    for _ in range(1000):
        question, changes, start = _told(random, fewest)
        for first_error in (-1, random.randrange(len(changes))):
            steps, checks, count = [], [], start
            for place, (verb, by) in enumerate(changes):
                meant = _CHANGES[verb]
                sign = "+-".replace(meant, "") if place == first_error else meant
                before, count = count, _OPERATIONS[sign](count, by)
                steps.append(f"It {verb} {by}, so {before} {sign} {by} = {count}.")
                found = "Right" if sign == meant else "Wrong"
                checks.append(
                    f"Step {place + 1}: {verb} means {meant}, and it has {sign}. {found}."
                )
            yield question, steps, checks, first_error


def steps(random: Random) -> Rows:
    """Solutions of several steps, of which one or none is wrong."""
    for question, own, _, first_error in _worked(random, fewest=3):
        labels = [place != first_error for place in range(len(own))]
        yield {"question": question, "steps": own, "step_labels": labels}


def critiques(random: Random) -> Rows:
    """Shorter such solutions, each with a critique that checks its steps up to the wrong one."""
    for question, own, checks, first_error in _worked(random, fewest=2):
        if first_error >= 0:
            checks = [*checks[: first_error + 1], f"First wrong step: {first_error + 1}"]
        row = {"question": question, "steps": own, "label": first_error < 0}
        yield row | {"critique": "\n".join(checks)}


_DATASETS = {
    DEMO_PREFIX + rows.__name__: rows
    for rows in (solutions, conversations, statements, problems, preferences, steps, critiques)
}


def as_json_lines(name: str) -> bytes:
    if name not in _DATASETS:
        raise BadInput(f"data.path: there is no {name}, only {', '.join(_DATASETS)}.")
    return "".join(json.dumps(row) + "\n" for row in _DATASETS[name](Random(0))).encode()
