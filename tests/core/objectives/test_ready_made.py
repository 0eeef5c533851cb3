import pytest

from sft_core.data.example import Example, exchange
from sft_core.objectives.ready_made import Blank, frame_of

PARTS = [(f"What is {n} + 1?", f"Step 1: add.\nIt is {n + 1}.") for n in range(9)]


def examples(prompts):
    return [Example(kind="pair", messages=exchange(each, "No"), group="") for each in prompts]


@pytest.mark.parametrize(
    "form",
    [
        "## Instruction:\nCheck it.\n\n## Question:\n{}\n\n## Proposed Solution:\n{}",
        "Check it. ## Question: {} ## Proposed Solution: {}\n",
        "Check it.\n{}\nBe strict.\n## Proposed Solution:\n{}\n\nIs that right?",
        "{}\n## Proposed Solution:\n{}",
    ],
)
def test_the_frame_writes_new_prompts_as_the_rows_were_written(form):
    frame = frame_of(examples(form.format(*each) for each in PARTS))

    assert frame.around("Why?", "So") == form.format("Why?", "So")


@pytest.mark.parametrize(
    "prompts",
    [
        [f"Is {n} odd?" for n in range(9)],
        [f"Check {n}.\n## Question:\nWhy {n}?\n## Proposed Solution:\nSo" for n in range(9)],
        [f"Why?\nSay.\n## Proposed Solution:\n{n}" for n in range(9)],
        [f"Problem: {n}?\n## Proposed Solution:\nSo" for n in range(9)],
    ],
)
def test_prompts_with_no_heading_other_instructions_or_one_question_have_no_frame(prompts):
    assert frame_of(examples(prompts)) is None


@pytest.mark.parametrize(
    ("template", "is_right"),
    [
        ("Check this.\nProblem: {}\nAttempt: {}\nIs it right?", True),
        ("Check this!\nProblem: {}\nAttempt: {}\nIs it right?", False),
        ("Check this.\nProblem:{}\nAttempt: {}\nIs it right?", False),
        ("Check this.\n{}\nAttempt: {}\nIs it right?", False),
        ("Check this.\nProblem: {}\n{}\nIs it right?", False),
        ("Check this.\nProblem: {}\nAttempt: {}", False),
        ("{}\nAttempt: {}\nIs it right?", False),
        ("{} {}", False),
        ("{}{}", False),
    ],
)
def test_only_a_template_with_all_the_words_of_the_prompts_accounts_for_them(template, is_right):
    prompts = [f"Check this.\nProblem: {q}\nAttempt: {s}\nIs it right?" for q, s in PARTS]
    blank = Blank.of(template.format("{{ question }}", "{{ solution }}"))

    assert blank.accounts_for(prompts) == is_right


def test_the_words_of_a_single_question_are_not_taken_for_the_prompts():
    prompts = [f"Problem: Solve for x: x = 1\nAttempt: {n}\nThe answer is 1." for n in "abcd"]

    assert Blank.of("Problem: {{ question }}\nAttempt: {{ solution }}").accounts_for(prompts)
    assert not Blank.of("{{ question }}\nAttempt: {{ solution }}").accounts_for(prompts)
