"""`question`, `solution` and `label`: what people have who grade their own model's output."""

from sft_core.data.example import Example
from sft_core.data.formats.cells import Cells


def read_graded(cells: Cells) -> Example:
    fields = {"question": cells.text("question"), "solution": cells.text("solution")}
    return Example(kind="graded", fields=fields, label=cells.truth(), group=fields["question"])
