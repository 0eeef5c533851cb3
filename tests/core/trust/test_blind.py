"""The blind baseline."""

from random import Random

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

from sft_core.data.tables import HOLDOUT, read_rows
from sft_core.trust.blind import against_blind
from sft_core.trust.findings import findings
from tests.support.pipeline import Prepared, recipe_of
from tests.support.rows import public_rows, write_jsonl
from tests.support.scores import picking
from tests.support.verifiers import ready_made


def rows_of(label_and_solution, questions=200):
    random = Random(0)
    made = ((n, label_and_solution(random)) for n in range(questions) for _ in range(4))
    return [
        {"question": f"Question {n}", "label": it[0], "solution": it[1], **dict(it[2:])}
        for n, it in made
    ]


def words(random, count):
    return " ".join(random.choices(("hello", "world", "model"), k=count))


def by_length(random):
    is_right = random.random() < 0.5
    return is_right, words(random, random.randint(*((2, 4) if is_right else (14, 18))))


def by_a_word(random):
    is_right = random.random() < 0.5
    return is_right, words(random, random.randint(2, 5)) + (" good" if is_right else " user")


def in_the_middle(random):
    return 10 <= (count := random.randint(2, 25)) < 18, words(random, count)


def by_generator_and_length(random):
    count, who = random.randint(2, 21), random.choice("ab")
    return (count < 12) == (who == "a"), words(random, count), ("generator", who)


@pytest.mark.parametrize(("cue", "beats_it"), [(by_length, False), (by_a_word, True)])
def test_only_a_model_that_reads_the_solution_beats_it(new_stable, cue, beats_it):
    stable = new_stable(rows_of(cue), gate={"min": {"blind_gain_low": 0.001}})
    stable.validate(steps=60)
    found = stable.validation
    print(cue.__name__, {name: it for name, it in found.metrics.items() if "blind" in name})

    assert found.metrics["accuracy"] > 0.95
    assert (found.metrics["blind_gain_low"] > 0) == found.decision.promoted == beats_it
    assert findings(found.candidate.trust)[0].startswith("It beats") == beats_it


@pytest.fixture
def blind(home, model_folder, tmp_path):
    """The figures of a perfect verifier, and the rows."""

    def measure(rows, with_training=True, **data):
        file = write_jsonl(tmp_path / "rows.jsonl", rows)
        data = {"holdout": 0.4, "prompt_template": "{{ question }}{{ solution }}"} | data
        examples = Prepared(home, recipe_of("cot-verify", model_folder(), file, data=data)).balance
        held_out, training = examples.part(HOLDOUT), examples.part("rows/train.parquet")
        keys = pd.read_parquet(held_out.path).set_index("id")
        perfect, known = picking(keys, keys.label), training if with_training else None
        return against_blind(perfect, held_out, known, lambda work: work.do(home)), examples

    return measure


@pytest.mark.parametrize("with_training", [True, False])
@pytest.mark.parametrize("cue", [in_the_middle, by_generator_and_length])
def test_it_finds_a_rule_that_is_no_straight_line(blind, cue, with_training):
    found, _ = blind(rows_of(cue), with_training)

    assert found["blind_accuracy"] > 0.97 and found["blind_gain_low"] <= 0
    assert found["blind_gain"] == pytest.approx(1 - found["blind_accuracy"])


@pytest.mark.parametrize("with_training", [True, False])
def test_it_never_sees_the_labels_that_it_is_judged_on(blind, with_training):
    rows = rows_of(lambda random: (random.random() < 0.5, words(random, random.randint(5, 200))))

    assert blind(rows, with_training)[0]["blind_accuracy"] == pytest.approx(0.5, abs=0.07)


def test_it_measures_the_solution_in_a_ready_made_prompt(blind):
    assert blind(ready_made(rows_of(by_length)))[0]["blind_accuracy"] == 1


def test_junk_in_the_training_rows_does_not_weaken_it(blind):
    rows = rows_of(by_length)

    assert blind(rows, junk=1)[0] == blind(rows)[0]


def test_on_real_solutions_it_is_as_good_as_a_logistic_regression(blind):
    found, examples = blind(public_rows("gsm8k_graded.jsonl"))

    def table(side):
        rows = list(read_rows(examples.folder / f"rows/{side}.parquet"))
        lengths = [list(map(len, row.example.fields.values())) for row in rows]
        return np.log(lengths), [row.label for row in rows]

    lengths, labels = table("holdout")
    picks = LogisticRegression(class_weight="balanced").fit(*table("train")).predict(lengths)

    assert found["blind_accuracy"] == pytest.approx(
        balanced_accuracy_score(labels, picks), abs=0.02
    )
