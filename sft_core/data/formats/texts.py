"""`text`: a document that is trained whole, with no chat template."""

from sft_core.data.example import Example, exchange
from sft_core.data.formats.cells import Cells


def read_text(cells: Cells) -> Example:
    text = cells.text("text")
    messages = exchange(text, cells.answer) if cells.answer else exchange("", text)[1:]
    return Example(kind="text", messages=messages, group=text)
