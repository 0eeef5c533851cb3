"""`statement`, `choices` and `label`: a text that the right choice continues."""

import re

from sft_core.base.errors import Unusable, excerpt
from sft_core.data.example import Example, exchange
from sft_core.data.formats.cells import Cells, NotALabel, as_text, truth_of

DEFAULT_CHOICES = (" False", " True")


def read_statement(cells: Cells) -> Example:
    statement = cells.text("statement")
    choices = [as_text(choice, "choice") for choice in cells.items("choices") or DEFAULT_CHOICES]
    if len(choices) < 2 or not all(choice.strip() for choice in choices):
        raise Unusable(f"there should be two choices or more, none empty: {excerpt(choices)}")
    words = [choice.strip() for choice in choices]
    name = getattr(cells.get("label"), "class_name", "")
    if name in words and not name.isdigit():
        label = words.index(name)
    else:
        label = _index_of(cells.text("label").strip(), choices)
    turns = exchange(statement, choices[label])
    return Example(kind="statement", messages=turns, choices=choices, label=label, group=statement)


def _index_of(label: str, choices: list[str]) -> int:
    """The choice that a label names: by index, by its text or, if there are two, as true/false."""
    if re.fullmatch(r"[0-9]{1,4}(\.0)?", label) and int(float(label)) < len(choices):
        return int(float(label))
    words = [choice.strip() for choice in choices]
    if label in words and not label.isdigit():
        return words.index(label)
    if len(choices) == 2 and (truth := truth_of(label)) is not None:
        return 1 - truth if [truth_of(word) for word in words] == [1, 0] else truth
    reason = f"the label is not one of the choices: {excerpt(label)}, {excerpt(choices)}"
    raise NotALabel(reason, label)
