"""Preference pairs: a row that was read by its `chosen` answer gets its `rejected` one.

The two may be texts, turns, or whole conversations that repeat the prompt. Their prompt is all that
they have in common.
"""

from typing import Any

from sft_core.base.errors import Unusable
from sft_core.data.example import Example, Message, with_think_tags
from sft_core.data.formats.cells import Cells
from sft_core.data.formats.conversations import answer_of, answered, continued


def with_rejected(example: Example, cells: Cells) -> Example:
    chosen, answer = example.messages, answered(answer_of(cells, "rejected"))
    if not answer:
        raise Unusable("the rejected answer has no assistant turn")
    if answer[0]["role"] == "assistant":
        rejected = [*chosen[: -_turns_of_chosen(cells)], *answer]
    else:
        last_question = max(at for at, turn in enumerate(chosen) if turn["role"] == "user")
        rejected = continued(chosen[: last_question + 1], answer)
    alike = [_said(ours) == _said(theirs) for ours, theirs in zip(chosen, rejected, strict=False)]
    if all(alike) and len(chosen) == len(rejected):
        raise Unusable("the chosen and the rejected answer are the same")
    shared = [*alike, False].index(False)
    answers = chosen[shared:], rejected[shared:]
    if not all(turns and turns[0]["role"] == "assistant" for turns in answers) or any(
        turn["role"] == "user" for turns in answers for turn in turns
    ):
        raise Unusable("the chosen and the rejected answer do not follow the same prompt")
    return example.but(rejected=answers[1], prompt_turns=shared)


def _turns_of_chosen(cells: Cells) -> int:
    """An answer that calls a tool has several."""
    turns = answered(answer_of(cells, "chosen")) if isinstance(cells.peek("chosen"), list) else []
    return len(turns) if turns and turns[0]["role"] == "assistant" else 1


def _said(turn: Message) -> tuple[Any, ...]:
    return turn["role"], with_think_tags(turn)["content"].strip(), turn.get("tool_calls")
