"""Data for tests."""

import json
import os
from pathlib import Path
from random import Random

import numpy as np
import pytest

from sft_core.text.token_rows import Tokens


def public_file(name):
    folder = os.environ.get("SFT_TEST_DATA")
    if not (folder and Path(folder, name).exists()):
        pytest.skip(f"set SFT_TEST_DATA to the folder of public data that has {name}")
    return Path(folder, name).absolute()


def public_rows(name):
    return list(map(json.loads, public_file(name).read_bytes().splitlines()))


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


def graded(questions, start=0):
    """Rows that a tiny model can learn: the solution's last word gives the label away."""
    return [
        {
            "question": f"Question {number}" + " hello" * Random(number).randint(0, 6),
            "solution": f"The answer {number % 7} is {word}",
            "label": word == "good",
        }
        for number in range(start, start + questions)
        for word in ("good", "bad")
    ]


def preferred(questions, start=0):
    """Pairs that a tiny model can learn. Their lengths differ, and some answers begin alike."""
    return [
        {
            "prompt": f"Question {number}" + " hello" * (number % 5),
            "chosen": "The answer is good" + " world" * (number % 3),
            "rejected": "The answer is bad" if number % 2 else "No" + " bad" * (number % 7),
        }
        for number in range(start, start + questions)
    ]


def look_alikes(questions, start=0):
    """Wrong solutions that end as `graded`'s right ones do. A model that is shown only these
    forgets those, and one that is shown both tells them apart."""
    solution = "bad bad bad is good"
    return [row | {"solution": solution} for row in graded(questions, start) if not row["label"]]


CUES = (("good", "bad"), ("hello", "world"), ("True", "False"), ("user", "model"))


def cued(questions, start=0, taught=4):
    """Four kinds of question, each with its own two words. Those past the first `taught` are all
    called wrong, so a model that learns these rows is right on 1/2 + taught/8 of true ones."""
    return [
        {
            "question": f"Question {number}",
            "solution": f"The answer is {word}",
            "label": word == CUES[number % 4][0] and number % 4 < taught,
            "kind": number % 4,
        }
        for number in range(start, start + questions)
        for word in CUES[number % 4]
    ]


def random_tree(seed, vocabulary=64, longest=24):
    """Sequences that branch off one another anywhere, repeat, or share nothing."""
    random = np.random.RandomState(seed)
    sequences = []
    for _ in range(random.randint(1, 8)):
        stem = sequences[random.randint(len(sequences))].ids if sequences else []
        stem = list(stem[: random.randint(len(stem) + 2)])
        growth = random.randint(0 if len(stem) > 1 else 2, longest)
        ids = stem + random.randint(vocabulary, size=growth).tolist()
        targets = np.flatnonzero(random.rand(len(ids) - 1) < random.rand()) + 1
        sequences.append(
            Tokens(np.array(ids, np.int32), targets if len(targets) else np.array([1]))
        )
    return sequences
