"""Row formats, recognized from the columns. A new one is a reader and a line in `FORMATS`.

A role is a part of a format, such as `prompt`. `data.columns` (here `named`) maps roles to columns.
"""

import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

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
from sft_core.data.formats.steps import (
    read_first_error,
    read_prm800k,
    read_shepherd,
    read_signed_turns,
    read_step_labels,
    read_whole,
)
from sft_core.data.steps import StepReading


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
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """What a role's column may be called, in order of preference, if not only as the role is."""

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

_OF_STEPS = {
    "question": ("question", "problem", "prompt"),
    "steps": ("steps", "completions", "solution"),
    "step_labels": ("step_labels", "labels"),
}
_PROCESSBENCH = _OF_STEPS | {"steps": ("steps",), "first_error": ("label",)}
_IN_LABEL = {"step_labels": ("label",)}
_BESIDE = ("final_answer", "final_answer_correct", "critique")
_WHOLE = RowFormat(read_whole, ("question", "steps", "label"), _BESIDE, 2, (), _OF_STEPS)
STEP_FORMATS = (
    RowFormat(read_step_labels, ("question", "steps", "step_labels"), _BESIDE, 0, (), _OF_STEPS),
    RowFormat(read_first_error, ("question", "steps", "first_error"), _BESIDE, 0, (), _OF_STEPS),
    RowFormat(
        read_first_error, ("question", "steps", "first_error"), _BESIDE, 1, (), _PROCESSBENCH
    ),
    _WHOLE,
    RowFormat(read_prm800k, ("question", "step_labels"), _BESIDE, 3, _OF_STEPS["steps"], _IN_LABEL),
    RowFormat(read_shepherd, ("input", "step_labels"), _BESIDE, 3, (), _IN_LABEL),
    RowFormat(read_signed_turns, ("messages",), _BESIDE, 4),
)
"""In place of `FORMATS`, for a source with a `StepReading`."""


def fitting(
    found: Collection[str], named: Mapping[str, str], steps: StepReading | None = None
) -> list[tuple[RowFormat, dict[str, str]]]:
    """The formats that these columns could be, each with the column of every role."""
    fits, present = [], set(map(plain_name, found))
    for row_format in _allowed(named, steps):
        columns = _columns(row_format, found, named)
        is_partial = not named and present.intersection(row_format.not_beside)
        if {*row_format.needs, *named} <= columns.keys() and not is_partial:
            fits.append((row_format, columns))
    return [each for each in fits if each[0].rank == fits[0][0].rank]


def recognize(
    file: str,
    own: Collection[str],
    named: Mapping[str, str],
    computed: Collection[str] = (),
    steps: StepReading | None = None,
) -> tuple[RowFormat, dict[str, str]]:
    """The one format that fits a file's own columns, and those that are `computed` for it."""
    found = [*own, *computed]
    fits = fitting(found, named, steps)
    if len(fits) == 1:
        return fits[0]
    has = f"{file} has the columns {listing(own)}."
    if fits:
        own_role = -1 if steps else 0  # The one that tells a format from the others.
        choices = [
            f"{_set(role := row_format.needs[own_role], columns[role])} for {row_format}"
            for row_format, columns in fits
        ]
        raise BadInput(f"{has} They fit several formats. Choose: {', or '.join(choices)}.")
    for role, column in named.items():
        if plain_name(column) not in map(plain_name, found):
            raise BadInput(f"data.columns.{role} is {column!r}, but {has}")
    if steps:
        raise BadInput(f"{has} {_needs_of(steps)}")
    for role in named.keys() & _roles_of(STEP_FORMATS) - _roles_of(FORMATS):
        raise BadInput(f"data.columns.{role} needs objective: steps, or objective: critic.")
    known = ", ".join(map(str, FORMATS))
    if not _allowed(named):
        if "answer" in named:
            raise BadInput("data.columns.answer is for problems, which need data.sample.")
        keys = " with ".join(("data.columns", *computed))
        raise BadInput(f"{keys} names roles of different formats: {known}.")
    to_sample = "If they are problems to solve, use the recipe sample-verify. "
    to_judge = "If their steps have labels, use the recipe step-verify. "
    has_steps = fitting(found, {}, StepReading(separator="", labels="each"))
    raise BadInput(
        f"{has} A row needs one of: {known}. {to_sample * _look_like_problems(found)}"
        f"{to_judge * any('steps' in columns for _, columns in has_steps)}"
        f"Say which column plays which role, for example: {_suggestion(found, named)}"
    )


def _look_like_problems(columns: Collection[str]) -> bool:
    names = set(map(plain_name, columns))
    return "answer" in names and "label" not in names and bool(names & {"question", "problem"})


def _roles_of(formats: Sequence[RowFormat]) -> set[str]:
    return {role for each in formats for role in (*each.needs, *each.takes)}


def _needs_of(steps: StepReading) -> str:
    labels = "`step_labels` or a `first_error`"
    labels = labels if steps.labels == "each" else f"a `label`, {labels}"
    return (
        f"A row needs a `question`, `steps` or a `solution`, and {labels}, or else the columns of "
        "PRM800K, Math-Shepherd or RLHFlow. Say which column plays which role, for example: "
        f"{_set('first_error', 'COLUMN')}"
    )


def _allowed(named: Mapping[str, str], steps: StepReading | None = None) -> list[RowFormat]:
    formats: Sequence[RowFormat] = (_SOLVED,) if set(_SOLVED.needs) <= set(named) else FORMATS
    if steps:
        others = [each for each in STEP_FORMATS if each is not _WHOLE]
        formats = {"any": STEP_FORMATS, "each": others, "none": [_WHOLE]}[steps.labels]
    return [each for each in formats if set(named) <= {*each.needs, *each.takes}]


def _columns(
    row_format: RowFormat, found: Collection[str], named: Mapping[str, str]
) -> dict[str, str]:
    present = set(map(plain_name, found))
    chosen: dict[str, str] = {role: plain_name(column) for role, column in named.items()}
    columns = {role: column for role, column in chosen.items() if column in present}
    unclaimed = present - set(chosen.values())
    for role in {*row_format.needs, *row_format.takes} - chosen.keys():
        names = row_format.columns.get(role) or (role, *_ALSO_CALLED.get(role, ()))
        if usual := [name for name in names if name in unclaimed]:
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
