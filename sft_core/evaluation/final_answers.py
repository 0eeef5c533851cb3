"""Which final answer each held-out solution votes for. That is the same for every model."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from sft_core.base.frozen import Frozen
from sft_core.data.example import SOLUTION_HEADING, Example
from sft_core.data.tables import read_rows
from sft_core.grading.answers import final_answer
from sft_core.grading.comparer import AnswerComparer, classes_of, grading_version
from sft_core.grading.parsing import normalize_answer
from sft_core.metrics.voting import ABSTAINS
from sft_core.store import Do, Part, Stats, Work
from sft_core.store.outputs import same_but_for_rows

log = logging.getLogger(__name__)

_ANSWERS = "answers.parquet"
_TYPES = {"id": "uint64", "question": "uint64", "copies": "int32", "answer": "int32"}
_LEAST_ANSWERED = 0.5
_MOST_DISPUTED = 0.25


class FinalAnswerStats(Stats):
    has_column: bool
    """Whether any row gave its answer in the column `final_answer`."""
    answered: float
    """The share of solutions that have a final answer."""
    disputed: float
    """The share of questions in which solutions with one answer have different labels."""


def with_final_answers(scores: list[pd.DataFrame], rows: Part, do: Do) -> list[pd.DataFrame]:
    """Each model's scores of these rows, with the columns that the vote metrics need. They stay as
    they are if no question has several solutions, or if most have no final answer of their own."""
    keys = pd.read_parquet(rows.path, columns=["question", "label", "copies"])
    if not (keys[keys.label >= 0].groupby("question").copies.sum() > 1).any():
        return scores
    version = grading_version("evaluation/final_answers.py")
    work = Work("final-answers", version, _find_answers, Frozen(), {"rows": rows})
    found = do(replace(work, builds_on=same_but_for_rows))
    stats = FinalAnswerStats.of(found)
    if stats.answered < _LEAST_ANSWERED:
        return scores
    if stats.has_column and stats.disputed > _MOST_DISPUTED:
        log.warning(
            f"In {stats.disputed:.0%} of the questions, solutions with the same final answer have "
            "different labels, so no votes are counted. The column final_answer should hold each "
            "solution's own answer, and not the reference."
        )
        return scores
    answers = pd.read_parquet(found.folder / _ANSWERS).set_index("id")
    return [each.join(answers) for each in scores]


def _find_answers(
    _settings: Frozen, output: Path, rows: Path, earlier: Sequence[Path]
) -> FinalAnswerStats:
    found, spellings, has_column = [], defaultdict(set), False
    for row in read_rows(rows):
        example = Example.model_validate_json(row.body)
        has_column |= bool(example.final_answer)
        answer = answer_of(example) if row.label >= 0 else None
        found.append((row.id, row.question, row.copies, answer, row.label))
        spellings[row.question].update([answer] if answer else [])
    with AnswerComparer(earlier) as grader:
        values = grader.values(answer for each in spellings.values() for answer in each)
        grader.save(output)
    numbers: dict[tuple[int, str | None], int] = {}
    for question, answers in spellings.items():
        classes = classes_of({answer: values[answer] for answer in answers})
        places = {name: place for place, name in enumerate(sorted(set(classes.values())))}
        numbers |= {(question, answer): places[name] for answer, name in classes.items()}
    table = pd.DataFrame(found, columns=[*_TYPES, "label"], dtype=object)
    table["answer"] = [
        numbers.get((question, answer), ABSTAINS) for _, question, _, answer, _ in found
    ]
    table = table.astype(_TYPES | {"label": "int32"})
    table[list(_TYPES)].to_parquet(output / _ANSWERS, index=False)
    voters = table[table.answer != ABSTAINS]
    labels = voters.groupby(["question", "answer"]).label.nunique().groupby("question").max()
    return FinalAnswerStats(
        has_column=has_column,
        answered=len(voters) / (table.label >= 0).sum(),
        disputed=(labels > 1).sum() / max(len(labels), 1),
    )


def answer_of(example: Example) -> str | None:
    """The final answer that a solution votes for, in the plain notation."""
    if example.final_answer:
        return normalize_answer(example.final_answer)
    if example.kind == "graded":
        return final_answer(example.fields["solution"])
    asked = "\n".join(each["content"] for each in example.messages if each["role"] == "user")
    _, heading, solution = asked.rpartition(SOLUTION_HEADING)  # A finished verifier prompt.
    return final_answer(solution) if heading else None
