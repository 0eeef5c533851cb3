import pytest

from sft_core.data.example import Example, exchange
from sft_core.data.row_form import frame_of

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
    ],
)
def test_prompts_with_no_heading_other_instructions_or_one_question_have_no_frame(prompts):
    assert frame_of(examples(prompts)) is None
