"""`statement`, `choices` and `label`: a text that the right choice continues."""

import re
from string import ascii_lowercase

from sft_core.base.errors import Unusable, excerpt
from sft_core.data.example import Example, exchange
from sft_core.data.formats.cells import Cells, NotALabel, as_text
from sft_core.data.values import ClassIndex, loosely, truth_of

DEFAULT_CHOICES = (" False", " True")
_NUMBERINGS = (ascii_lowercase, "123456789")


def read_statement(cells: Cells) -> Example:
    statement = cells.text("statement")
    choices = [as_text(choice, "choice") for choice in cells.items("choices") or DEFAULT_CHOICES]
    if len(choices) < 2 or not all(choice.strip() for choice in choices):
        raise Unusable(f"there should be two choices or more, none empty: {excerpt(choices)}")
    label = _named_by(cells, choices)
    if label is None:
        label = _index_of(cells.text("label").strip(), choices)
    turns = exchange(statement, choices[label])
    return Example(kind="statement", messages=turns, choices=choices, label=label, group=statement)


def _named_by(cells: Cells, choices: list[str]) -> int | None:
    """The choice that a `ClassLabel` names, or numbers as `A, B, C` or `1, 2, 3` do."""
    if not isinstance(cell := cells.get("label"), ClassIndex):
        return None
    for spelling in (str.strip, loosely):
        words = list(map(spelling, choices))
        if (name := spelling(cell.class_name)) in words and not name.isdigit():
            return words.index(name)
    names = list(map(loosely, cell.names))
    is_numbering = any(names == list(each[: len(names)]) for each in _NUMBERINGS)
    return int(cell) if is_numbering and cells.get("choices") and cell < len(choices) else None


def _index_of(label: str, choices: list[str]) -> int:
    """The choice that a label names: by index, by its text or, if there are two, as true/false."""
    if re.fullmatch(r"[0-9]{1,4}(\.0)?", label) and int(float(label)) < len(choices):
        return int(float(label))
    words = [choice.strip() for choice in choices]
    if label in words and not label.isdigit():
        return words.index(label)
    if len(choices) == 2 and (truth := truth_of(label)) is not None:
        if truth in (meanings := list(map(truth_of, words))) and len(set(meanings)) == 2:
            return meanings.index(truth)
        if 1 - truth in meanings and None in meanings:
            return meanings.index(None)
        if label.lower() in ("true", "false"):  # How a boolean column spells the index.
            return truth
    reason = f"the label is not one of the choices: {excerpt(label)}, {excerpt(choices)}"
    raise NotALabel(reason, label)
