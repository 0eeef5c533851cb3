"""The form of the rows that a model was trained on, so that later rows can be given the same."""

import re
from collections import defaultdict
from collections.abc import Sequence
from os.path import commonprefix
from pathlib import Path

from sft_core.data.example import QUESTION_HEADING, SOLUTION_HEADING, Example, exchange
from sft_core.data.tables import read_rows
from sft_core.store.models import PromptFrame, RowForm

# With fewer questions than this, what their prompts have in common may be chance.
_LEAST_QUESTIONS = 5
_MOST_ROWS = 1000


def form_of(held_out: Path) -> RowForm:
    """In a mix, graded solutions stand for the model's task, or else any rows with a label."""
    bodies: dict[int, list[str]] = defaultdict(list)
    for row in read_rows(held_out):
        if len(bodies[row.member]) < _MOST_ROWS:
            bodies[row.member].append(row.body)
    sources = [list(map(Example.model_validate_json, each)) for each in bodies.values()]
    examples = min(sources, key=lambda each: (each[0].kind != "graded", each[0].label is None))
    first = examples[0]
    verdicts = tuple(first.choices) if first.kind != "statement" else ()
    form = RowForm(kind=first.kind, labelled=first.label is not None, verdicts=verdicts)
    return form.but(frame=frame_of(examples)) if verdicts else form


def frame_of(examples: list[Example]) -> PromptFrame | None:
    """What ready-made verifier prompts, such as VeriThinker's, all have around their question and
    solution: whole lines, the headings, and white space. None if they have no solution heading."""
    systems, openings, closings = set(), [], []
    for example in examples:
        *context, asked, _ = example.messages
        opening, heading, closing = asked["content"].rpartition(SOLUTION_HEADING)
        if not heading or [turn["role"] for turn in context] not in ([], ["system"]):
            return None
        systems.add(context[0]["content"] if context else "")
        openings.append(opening)
        closings.append(closing)
    if len(set(openings)) < _LEAST_QUESTIONS or len(systems) > 1:
        return None
    if QUESTION_HEADING in openings[0] and QUESTION_HEADING not in commonprefix(openings):
        return None  # Their instructions differ.

    before = _found(rf"^(.*{QUESTION_HEADING}\s*|.*\n)", commonprefix(openings))
    ending = _found(r"\n.*|\s*\Z", _common_suffix(openings))
    return PromptFrame(
        system=systems.pop(),
        before=before,
        between=ending + SOLUTION_HEADING + _found(r"^\s*", commonprefix(closings)),
        after=_found(r"\n.*", _common_suffix(closings)),
    )


def framed(example: Example, form: RowForm, responses: Sequence[str]) -> Example:
    """A graded row as the ready-made prompt that a model of this form was trained on."""
    assert form.frame
    prompt = form.frame.around(example.fields["question"], example.fields["solution"])
    return example.but(
        kind="pair",
        messages=exchange(prompt, responses[example.label or 0], form.frame.system),
        choices=list(form.verdicts),
        fields={},
        group=prompt.rpartition(SOLUTION_HEADING)[0],
    )


def _common_suffix(texts: list[str]) -> str:
    return commonprefix([text[::-1] for text in texts])[::-1]


def _found(pattern: str, text: str) -> str:
    return match[0] if (match := re.search(pattern, text, re.DOTALL)) else ""
