import signal
import time

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core.base.errors import Transient
from sft_core.grading import comparer as grading
from sft_core.grading.answers import final_answer
from sft_core.grading.comparer import AnswerComparer
from sft_core.grading.parsing import Parser
from sft_core.grading.values import same, signatures
from sft_core.host.sandbox import SandboxLimits
from tests.support.rows import public_rows


def outcomes(grader, *pairs):
    return grader.outcomes([(final_answer(text), answer) for text, answer in pairs])


def test_the_grader_agrees_with_gsm8ks_own_labels(grader):
    answers = {row["question"]: row["answer"] for row in public_rows("gsm8k_problems.jsonl")}
    rows = [row for row in public_rows("gsm8k_graded.jsonl") if row["question"] in answers]
    found = outcomes(grader, *((row["solution"], answers[row["question"]]) for row in rows))

    assert len(rows) == 800
    for row, outcome in zip(rows, found, strict=True):
        assert (outcome == "right") == row["label"]
        assert (outcome in ("right", "wrong")) == ("\nA: " in row["solution"])


_PIECES = [*"${}()[]=.,:/^!%<±≈\n -10Axe", "\\", r"\boxed{", "answer is ", r"\(", "####", " and "]
_PIECES += [" km", " hours ", "two ", "half", r"\text{", " or ", r"\frac", "(a) ", "million", "°"]
_TEXTS = st.lists(st.sampled_from(_PIECES), max_size=12).map("".join)


@settings(max_examples=400)
@given(_TEXTS, _TEXTS)
def test_any_text_is_read_and_equals_itself(one, other):
    parser = Parser(evaluate=lambda _latex: None)
    value = parser.parse(one)

    assert final_answer(one) != ""
    assert same(value, parser.parse(one)) and signatures(value)
    assert same(value, parser.parse(other)) in (True, False, None)


@pytest.mark.parametrize("piece", [*_PIECES, "word ", "1,", "1 ", "<answer>", r"\boxed{1}", "x="])
def test_a_solution_that_repeats_itself_at_length_gets_an_outcome(piece):
    parser = Parser(evaluate=lambda _latex: None)
    for text in (piece * 2**17, f"The answer is 5 {piece * (450 // len(piece))}6"):
        assert not same(parser.parse(final_answer(text) or text), parser.parse("7"))


def test_answers_are_grouped_by_meaning(grader):
    expected = {
        "0.5": ["0.5", "1/2", r"\frac{2}{4}", "50%"],
        "1200": ["$1,200.00", "1200 dollars", "1.2e3"],
        "1+x": ["x+1", "1+x"],
        "B": ["B", "(b)"],
        "3, 8": ["3, 8", "x = 8 or x = 3"],
        "9 hours": ["9 hours", "540 minutes"],
        "9 minutes": ["9 minutes"],
        "}{": ["}{"],
    }
    classes = grader.by_meaning(answer for each in expected.values() for answer in each)

    assert classes == {answer: name for name, each in expected.items() for answer in each}


def test_a_vote_reads_each_formula_once_and_compares_only_those_that_are_alike(monkeypatch):
    compared = []
    monkeypatch.setattr(grading, "same", lambda *pair: compared.append(pair) or same(*pair))
    answers = [form % n for n in range(1, 33) for form in (r"\sqrt{%d}x", r"x\sqrt{%d}")]
    with AnswerComparer() as grader:
        assert len(set(grader.by_meaning(answers).values())) == 32

    assert len(compared) == 32


def test_an_expression_that_never_ends_is_killed_once_and_spoils_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(grading, "FOR_A_FORMULA", SandboxLimits(seconds=2, megabytes=1024))
    pairs = [(r"\boxed{9^{9^{9^{9}}}}", "1"), (r"\boxed{\sqrt{1}}", "1")]
    with AnswerComparer() as grader:
        assert outcomes(grader, *pairs) == ["ungradable", "right"]
        grader.save(tmp_path)

    monkeypatch.setattr(grading, "Sandbox", None)
    with AnswerComparer([tmp_path]) as grader:
        assert outcomes(grader, *pairs) == ["ungradable", "right"]


def test_a_process_that_is_killed_from_outside_gives_no_verdict(monkeypatch):
    monkeypatch.setattr("sft_core.grading.grader.cores", lambda: 1)
    before = set(psutil.Process().children())
    with AnswerComparer() as grader:
        outcomes(grader, (r"\boxed{\sqrt{2}}", "1"))
        [process] = set(psutil.Process().children()) - before
        process.send_signal(signal.SIGKILL)
        time.sleep(0.1)
        with pytest.raises(Transient):
            outcomes(grader, (r"\boxed{\sqrt{1}}", "1"))
        assert outcomes(grader, (r"\boxed{\sqrt{1}}", "1")) == ["right"]
