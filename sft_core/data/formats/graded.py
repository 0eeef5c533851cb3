"""`question`, `solution` and `label`: what people have who grade their own model's output."""

from sft_core.data.example import Example
from sft_core.data.formats.cells import Cells


def read_graded(cells: Cells) -> Example:
    question = cells.text("question")
    return Example(
        kind="graded",
        fields={"question": question, "solution": cells.text("solution")},
        label=cells.truth(),
        group=question,
    )
