"""The row formats of solutions whose steps have labels, in the shapes that public data has.

Each gives a graded row with its `steps` and its `first_error`. Whatever labels follow the first
wrong step are dropped: people mostly stop there, and the step before them is already false.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from unicodedata import normalize

from sft_core.base.errors import Excused, Unusable, excerpt
from sft_core.base.first_error import CLEAN
from sft_core.data.example import Alternative, Example
from sft_core.data.formats.cells import Cells, as_structure, as_text, label_text
from sft_core.data.formats.conversations import conversation_of
from sft_core.data.steps import split_steps
from sft_core.data.values import loosely, spells_nothing, truth_of
from sft_core.data.verdicts import parse_critique

_SIGNS = {"-": 0, "+": 1}
_SHEPHERDS_TAG = "ки"
_FIRST_STEP = re.compile(r"\sStep 1:")
_UNRATED = ("bad_problem", "give_up")


def read_step_labels(cells: Cells) -> Example:
    """A label for each step, as TRL has them."""
    steps, labels = _steps(cells), list(map(_step_label, cells.items("step_labels")))
    if len(labels) != len(steps):
        raise Unusable(f"the labels do not match the steps: {len(labels)} for {len(steps)}")
    return _labelled(cells, cells.text("question"), steps, _first_wrong(labels))


def read_first_error(cells: Cells) -> Example:
    """The place of the first wrong step, as ProcessBench has it."""
    steps, text = _steps(cells), step_number(cells.get("first_error"))
    first = cells.reading.first_step if cells.reading else None
    assert first is not None  # Or the reader has refused the file.
    if spells_nothing(text) and cells.has_minus_one:
        raise Unusable("the row is ungraded: it names no first error, in a file that has -1")
    if spells_nothing(text) or text == str(CLEAN):
        return _labelled(cells, cells.text("question"), steps, CLEAN)
    if not re.fullmatch(r"-?[0-9]{1,9}", text):
        raise Unusable(f"the first error is not the number of a step: {excerpt(text)}")
    if not 0 <= (place := int(text) - first) < len(steps):
        numbers = f"{first} to {first + len(steps) - 1}"
        raise Unusable(f"the first error is out of range: {text}, and the steps are {numbers}")
    return _labelled(cells, cells.text("question"), steps, place)


def step_number(cell: Any) -> str:
    """In ASCII, as a typeset minus or a full-width digit means the same."""
    return loosely(normalize("NFKC", label_text(cell)).replace("\N{MINUS SIGN}", "-"))


def read_whole(cells: Cells) -> Example:
    """A label for the whole solution, which has `steps` only if it comes as a list of them."""
    steps = _listed_steps(cells)
    return _graded(cells, cells.text("question"), steps, cells.truth())


def read_shepherd(cells: Cells) -> Example:
    """Math-Shepherd's: `input` has a tag after each step, and `label` has a sign in its place."""
    *pieces, rest = cells.text("input").split(_SHEPHERDS_TAG)
    signed, labels, at = cells.text("step_labels"), [], 0
    for piece in pieces:  # By position, since sums have these signs too.
        if not signed.startswith(piece, at) or signed[at + len(piece) :][:1] not in _SIGNS:
            break
        at += len(piece) + 1
        labels.append(_SIGNS[signed[at - 1]])
    if not pieces or len(labels) < len(pieces) or rest.strip() or signed[at:].strip():
        raise Unusable(f"the label is not the input with + or - for each {_SHEPHERDS_TAG}")
    question, first = _apart(pieces[0])
    if not question:
        raise Unusable("the input has no `Step 1:`, to tell the question from the solution")
    return _labelled(cells, question, [first, *pieces[1:]], _first_wrong(labels))


def read_signed_turns(cells: Cells) -> Example:
    """RLHFlow's: each step is a user's turn, and its answer is + or -. The first turn has the
    question too."""
    turns = conversation_of(cells.items("messages"), cells).messages
    roles, texts = [each["role"] for each in turns], [each["content"] for each in turns]
    labels = [_SIGNS.get(text.strip()) for text in texts[1::2]]
    if roles != ["user", "assistant"] * len(labels) or None in labels:
        raise Unusable("the turns are not a user's step and an assistant's + or -, by turns")
    question, first = _apart(texts[0])
    if not question:
        question, first = _apart_at_a_break(texts[0])
    return _labelled(cells, question, [first, *texts[2::2]], _first_wrong(labels))


def read_prm800k(cells: Cells) -> Example:
    """PRM800K's: each step has rated completions. The solution is the chosen ones, and the others
    are its `alternatives`. A rating of 0 is a step that is true but makes no progress."""
    question, label = (as_structure(cells.get(it), it) for it in ("question", "step_labels"))
    try:
        if label["finish_reason"] in _UNRATED:
            raise Excused(f"its rater did not finish it: {label['finish_reason']}")
        written = question.get("pre_generated_steps") or []
        path, others = _rated_path(label["steps"], written)
        steps, first_error = [text for text, _ in path], _first_wrong([it for _, it in path])
        is_as_written = steps == written[: len(steps)]
        if first_error != CLEAN and is_as_written:
            steps = written  # Rating stopped at the error. The solution must not, or that tells.
        example = _labelled(cells, as_text(question["problem"], "problem"), steps, first_error)
    except (KeyError, IndexError, TypeError, AttributeError):
        raise Unusable(f"the row is not one of PRM800K: its label is {excerpt(label)}") from None
    if steps == written and (answer := question.get("pre_generated_answer")):
        example = example.but(final_answer=(answer := as_text(answer, "answer")))
        if answer == question.get("ground_truth_answer"):  # Another spelling may be right too.
            example = example.but(answer_is_right=True)
    return example.but(alternatives=others)


def with_critique(example: Example, cells: Cells) -> Example:
    """The row with its own critique, if it has one. Any verdict in that must be the label."""
    if not (written := cells.text("critique", required=False)):
        return example
    critique = parse_critique(written)
    if critique.label not in (None, example.label):
        raise Unusable("the critique ends in another verdict than the label")
    if not critique.text:
        raise Unusable("the critique is a verdict and nothing else")
    return example.but(critique=critique.text)


def _rated_path(
    steps: Sequence[Any], written: Sequence[str]
) -> tuple[list[tuple[str, int]], list[Alternative]]:
    """The steps up to the first wrong one, each with its label, and the other rated steps."""
    path: list[tuple[str, int]] = []
    others: list[Alternative] = []
    for place, step in enumerate(steps):
        rated = dict(_rated(step["completions"] or ()))
        if step["chosen_completion"] is not None:
            text = step["completions"][step["chosen_completion"]]["text"]
        elif human := step["human_completion"]:
            rated[text := human if isinstance(human, str) else human["text"]] = 1
        elif wrong := [each for each, label in rated.items() if not label]:
            text = written[place] if written[place:] and written[place] in wrong else wrong[0]
        else:
            text = None
        if text not in rated:
            raise Excused(f"a step has no rating: step {place + 1}")
        path.append((text, rated.pop(text)))
        others += [Alternative(place, it.strip(), rated[it]) for it in rated if it.strip()]
        if not path[-1][1]:
            break
    return path, others


def _rated(completions: Sequence[Any]) -> Iterator[tuple[str, int]]:
    for each in completions:
        if each["rating"] is not None:
            yield each["text"], int(each["rating"] >= 0)


def _labelled(cells: Cells, question: str, steps: Sequence[Any], first_error: int) -> Example:
    example = _graded(cells, question, _checked(steps), int(first_error == CLEAN))
    return example.but(first_error=first_error)


def _graded(cells: Cells, question: str, steps: list[str], label: int) -> Example:
    assert cells.reading
    solution = cells.reading.separator.join(steps) or cells.text("steps", called="solution")
    fields = {"question": question, "solution": solution}
    example = Example(kind="graded", fields=fields, steps=steps, label=label, group=question)
    with suppress(Unusable):  # These serve only metrics, so no row is set aside for them.
        example = example.but(final_answer=cells.text("final_answer"))
    with suppress(Unusable):
        if (is_right := truth_of(label_text(cells.get("final_answer_correct")))) is not None:
            example = example.but(answer_is_right=bool(is_right))
    return example


def _steps(cells: Cells) -> list[str]:
    assert cells.reading
    separator = cells.reading.separator
    return _listed_steps(cells) or split_steps(cells.text("steps", called="solution"), separator)


def _listed_steps(cells: Cells) -> list[str]:
    """Nothing, if the cell is a text. A CSV cell has a list as JSON, or as pandas prints it."""
    cell = cells.get("steps")
    if isinstance(cell, str) and re.fullmatch(r"""(?s)\s*\[\s*(["'].*["']\s*)?\]\s*""", cell):
        cell = cells.items("steps")
    return _checked(cell) if isinstance(cell, list | tuple) else []


def _checked(steps: Sequence[Any]) -> list[str]:
    texts = [as_text(step, "step").strip() for step in steps]
    if not texts:
        raise Unusable("the solution is empty")
    if not all(texts):
        raise Unusable(f"a step is empty: step {texts.index('') + 1}")
    return texts


def _step_label(cell: Any) -> int | None:
    """None for a step that has none, which it may lack after the first wrong one."""
    text = label_text(cell).strip()
    if (label := _SIGNS.get(text, truth_of(text))) is None and not spells_nothing(text):
        raise Unusable(f"a step's label is neither true nor false: {excerpt(cell)}")
    return label


def _first_wrong(labels: Sequence[int | None]) -> int:
    place = next((at for at, label in enumerate(labels) if label != 1), CLEAN)
    if place != CLEAN and labels[place] is None:
        raise Unusable(f"a step has no label: step {place + 1}")
    return place


def _apart(text: str) -> tuple[str, str]:
    """A question and the first step, if that is numbered. Otherwise the question is empty."""
    start = found.start() if (found := _FIRST_STEP.search(text)) else 0
    return text[:start].strip(), text[start:]


def _apart_at_a_break(text: str) -> tuple[str, str]:
    """After the first question mark, or else the first sentence. Even if that is too early, all
    solutions to a question get the same one, and so stay on one side of the split."""
    text = text.strip()
    if not (found := re.search(r"\?[\"')$]*\s", text) or re.search(r"\n|[.!][\"')$]*\s", text)):
        raise Unusable("nothing shows where the first turn's question ends and its step begins")
    return text[: found.end()].strip(), text[found.end() :]
