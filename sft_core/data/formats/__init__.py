"""Row formats, recognized from the columns. A new one is a reader and a line in `FORMATS`.

A role is a part of a format, such as `prompt`. `data.columns` (here `named`) maps roles to columns.
"""

import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from sft_core.base.errors import BadInput, listing
from sft_core.data.example import Example
from sft_core.data.formats.cells import Cells, plain_name
from sft_core.data.formats.conversations import read_conversation
from sft_core.data.formats.flat import (
    read_alpaca,
    read_chosen,
    read_graded,
    read_pair,
    read_solved,
    read_statement,
    read_text,
)


@dataclass(frozen=True)
class RowFormat:
    read: Callable[[Cells], Example]
    needs: tuple[str, ...]
    takes: tuple[str, ...] = ()
    """Its optional roles; `needs` has the required ones."""
    rank: int = 0
    """Where several fit, the lowest wins: Alpaca, for one, has a `text` beside its own columns."""
    not_beside: tuple[str, ...] = ()
    """Columns that rule this format out, as it would ignore them, unless `data.columns` is set."""

    def __str__(self) -> str:
        return "/".join(self.needs)


_CONTEXT = ("system", "history", "tools", "functions")
_PROMPTING = ("prompt", "instruction", "input")
_ASKING = ("question", "query", "problem")
_ANSWERING = (
    "response", "completion", "output", "solution", "answer", "target", "summary",
    "label", "labels",
)  # fmt: skip

FORMATS = (
    RowFormat(read_pair, ("prompt", "response"), _CONTEXT),
    RowFormat(read_graded, ("question", "solution", "label"), ("final_answer",)),
    RowFormat(read_statement, ("statement", "label"), ("choices",)),
    RowFormat(read_alpaca, ("instruction", "output"), ("input", *_CONTEXT)),
    RowFormat(read_conversation, ("messages",), ("chosen", "rejected", *_CONTEXT)),
    RowFormat(read_chosen, ("chosen",), (*_PROMPTING, "rejected", *_CONTEXT), 1, _ASKING),
    RowFormat(read_text, ("text",), (), 2, (*_ASKING, *_ANSWERING, "prompt", "instruction")),
)

# Samples as chat rows, or as pairs. It is never recognized: all of its roles have to be named.
_SOLVED = RowFormat(read_solved, ("question", "prompt", "response"), ("system", "rejected"))

_ALSO_CALLED = {"response": ("completion",), "messages": ("conversations", "conversation")}


def fitting(
    found: Collection[str], named: Mapping[str, str]
) -> list[tuple[RowFormat, dict[str, str]]]:
    """The formats that these columns could be, each with the column of every role."""
    fits, present = [], set(map(plain_name, found))
    for row_format in _allowed(named):
        columns = _columns(row_format, found, named)
        is_partial = not named and present.intersection(row_format.not_beside)
        if {*row_format.needs, *named} <= columns.keys() and not is_partial:
            fits.append((row_format, columns))
    return [each for each in fits if each[0].rank == fits[0][0].rank]


def recognize(
    file: str, own: Collection[str], named: Mapping[str, str], computed: Collection[str] = ()
) -> tuple[RowFormat, dict[str, str]]:
    """The one format that fits a file's own columns, and those that are `computed` for it."""
    found = [*own, *computed]
    fits = fitting(found, named)
    if len(fits) == 1:
        return fits[0]
    has = f"{file} has the columns {listing(own)}."
    if fits:
        choices = [
            f"{_set(row_format.needs[0], columns[row_format.needs[0]])} for {row_format}"
            for row_format, columns in fits
        ]
        raise BadInput(f"{has} They fit several formats. Choose: {', or '.join(choices)}.")
    for role, column in named.items():
        if plain_name(column) not in map(plain_name, found):
            raise BadInput(f"data.columns.{role} is {column!r}, but {has}")
    known = ", ".join(map(str, FORMATS))
    if not _allowed(named):
        if "answer" in named:
            raise BadInput("data.columns.answer is for problems, which need data.sample.")
        keys = " with ".join(("data.columns", *computed))
        raise BadInput(f"{keys} names roles of different formats: {known}.")
    to_sample = "If they are problems to solve, use the recipe sample-verify. "
    raise BadInput(
        f"{has} A row needs one of: {known}. {to_sample * _look_like_problems(found)}"
        f"Say which column plays which role, for example: {_suggestion(found, named)}"
    )


def _look_like_problems(columns: Collection[str]) -> bool:
    names = set(map(plain_name, columns))
    return "answer" in names and "label" not in names and bool(names & {"question", "problem"})


def _allowed(named: Mapping[str, str]) -> list[RowFormat]:
    formats = (_SOLVED,) if set(_SOLVED.needs) <= set(named) else FORMATS
    return [each for each in formats if set(named) <= {*each.needs, *each.takes}]


def _columns(
    row_format: RowFormat, found: Collection[str], named: Mapping[str, str]
) -> dict[str, str]:
    present = set(map(plain_name, found))
    chosen: dict[str, str] = {role: plain_name(column) for role, column in named.items()}
    columns = {role: column for role, column in chosen.items() if column in present}
    unclaimed = present - set(chosen.values())
    for role in {*row_format.needs, *row_format.takes} - chosen.keys():
        if usual := [name for name in (role, *_ALSO_CALLED.get(role, ())) if name in unclaimed]:
            columns[role] = usual[0]
        elif role in row_format.takes and role not in chosen.values():
            columns[role] = role  # In JSON, an optional field may first appear far down the file.
    return columns


def _suggestion(found: Collection[str], named: Mapping[str, str]) -> str:
    def nearness(row_format: RowFormat) -> tuple[bool, int]:
        present = _columns(row_format, found, named).keys() & set(row_format.needs)
        return len(row_format.needs) <= len(found), len(present)

    if "chosen" in map(plain_name, found) and not named:
        return _set("prompt", "COLUMN")
    mappable = [each for each in _allowed(named) if each.read not in (read_alpaca, read_chosen)]
    if len(found) > 1:
        mappable = [each for each in mappable if each.read is not read_text] or mappable
    elif not named:
        return f"{_set('text', *found)} for plain text, or {_set('messages', *found)} for turns"
    nearest = max(mappable, key=nearness)
    columns = _columns(nearest, found, named)
    spare = [column for column in found if plain_name(column) not in columns.values()]
    missing = [role for role in nearest.needs if role not in columns]
    # Only an exact fit is filled in: anything else would be a guess that people would paste.
    names = spare if len(spare) == len(missing) else ["COLUMN"] * len(missing)
    return " ".join(map(_set, missing, names))


def _set(role: str, column: str) -> str:
    return "--set " + shlex.quote(f"data.columns.{role}={column}")
