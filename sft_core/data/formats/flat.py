"""The row formats that have a column for each part: pairs, graded solutions, statements, texts."""

import re
from contextlib import suppress
from string import ascii_lowercase

from sft_core.base.errors import Unusable, excerpt
from sft_core.data.example import SOLUTION_HEADING, Example, exchange
from sft_core.data.formats.cells import Cells, NotALabel, as_text
from sft_core.data.formats.conversations import (
    answer_of,
    continued,
    conversation_of,
    history_of,
    messages_of,
    tools_of,
)
from sft_core.data.values import ClassIndex, loosely, truth_of

DEFAULT_CHOICES = (" False", " True")
_NUMBERINGS = (ascii_lowercase, "123456789")


def read_pair(cells: Cells, answer: str = "response") -> Example:
    """A prompt and its response. `answer` is the role that has the response."""
    history = history_of(cells)
    if isinstance(cells.get("prompt"), list):  # TRL's conversational prompt and completion
        asked = messages_of([*history, *cells.get("prompt")])
        return conversation_of(continued(asked, answer_of(cells, answer)), cells)
    prompt = cells.text("prompt")
    group = prompt.rpartition(SOLUTION_HEADING)[0] or prompt
    if tools_of(cells):
        return _as_conversation(cells, prompt, answer)
    if history or isinstance(cells.get(answer), list | dict):
        return _as_conversation(cells, prompt, answer).but(group=group)
    messages = exchange(prompt, cells.text(answer), cells.text("system", required=False))
    return Example(kind="pair", messages=messages, group=group)


def read_solved(cells: Cells) -> Example:
    """A pair that also says which question its prompt asks, in whatever words surround it."""
    question = cells.text("question")
    return read_pair(cells).but(fields={"question": question}, group=question)


def read_alpaca(cells: Cells, answer: str = "output") -> Example:
    parts = (cells.text("instruction"), cells.text("input", required=False))
    prompt = "\n\n".join(part for part in parts if part)
    if history_of(cells) or tools_of(cells) or isinstance(cells.get(answer), list | dict):
        return _as_conversation(cells, prompt, answer).but(group=prompt)
    messages = exchange(prompt, cells.text(answer), cells.text("system", required=False))
    return Example(kind="instruction", messages=messages, group=prompt)


def read_chosen(cells: Cells) -> Example:
    """A preference pair's `chosen` answer. For a source of pairs, pairs.py adds the other."""
    if cells.peek("prompt") is not None:
        return read_pair(cells, "chosen")
    if cells.peek("instruction") is not None:
        return read_alpaca(cells, "chosen")
    return conversation_of(cells.items("chosen"), cells)


def read_graded(cells: Cells) -> Example:
    """A question, a solution and a label: what people have who grade their model's output."""
    fields = {"question": cells.text("question"), "solution": cells.text("solution")}
    example = Example(kind="graded", fields=fields, label=cells.truth(), group=fields["question"])
    with suppress(Unusable):  # It serves only to count votes, so no row is set aside for it.
        return example.but(final_answer=cells.text("final_answer"))
    return example


def read_statement(cells: Cells) -> Example:
    """A text that the right one of its choices continues."""
    statement = cells.text("statement")
    choices = [as_text(choice, "choice") for choice in cells.items("choices") or DEFAULT_CHOICES]
    if len(choices) < 2 or not all(choice.strip() for choice in choices):
        raise Unusable(f"there should be two choices or more, none empty: {excerpt(choices)}")
    label = _named_by(cells, choices)
    if label is None:
        label = _index_of(cells.text("label").strip(), choices)
    turns = exchange(statement, choices[label])
    return Example(kind="statement", messages=turns, choices=choices, label=label, group=statement)


def read_text(cells: Cells) -> Example:
    """A document that is trained whole, with no chat template."""
    text = cells.text("text")
    messages = exchange(text, cells.answer) if cells.answer else exchange("", text)[1:]
    return Example(kind="text", messages=messages, group=text)


def _as_conversation(cells: Cells, prompt: str, answer: str) -> Example:
    asked = messages_of([*history_of(cells), *exchange(prompt, "")[:1]])
    return conversation_of(continued(asked, answer_of(cells, answer)), cells)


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
