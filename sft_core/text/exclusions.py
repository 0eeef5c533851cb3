"""Finds the character spans of a rendered conversation that are to carry no loss.

In training those are the turns that the row marks as context only. When models are compared they
are also the template's own text: a long constant preamble is easy to predict, and would win.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from os.path import commonprefix

from sft_core.base.errors import Unusable
from sft_core.data.example import Message, is_context_only
from sft_core.text.chat_template import Tools, thought_and_text
from sft_core.text.turns import TurnWriter

Span = tuple[int, int]

_MARK = re.compile("\ue000([0-9]+)\ue001")


def context_only(
    writer: TurnWriter, history: Sequence[Message], tools: Tools, prompt: str
) -> list[Span]:
    """The spans of the prompt's context-only turns, or the whole prompt if they cannot be found."""
    texts, spans = _texts(writer, history, tools, prompt), []
    for index, turn in enumerate(history):
        if not is_context_only(turn):
            continue
        if turn["role"] != "assistant":
            if turn["content"].strip() and index not in texts:
                return [(0, len(prompt))]
            spans += [texts[index]] if index in texts else []
            continue
        # Its reasoning, calls and end token are between the texts of its neighbours.
        start = max((end for at, (_, end) in texts.items() if at < index), default=0)
        end = min((start for at, (start, _) in texts.items() if at > index), default=len(prompt))
        if not texts or start >= end:
            return [(0, len(prompt))]
        if index and history[index - 1]["role"] != "assistant":
            with suppress(Unusable):  # The turn begins after its own generation prompt.
                own_prompt = writer.prompt(history[:index], tools)
                start = max(start, len(commonprefix([own_prompt, prompt[:end]])))
        if history[index + 1 :] and history[index + 1]["role"] != "assistant":
            end = writer.ends.after_first_stop(prompt, _text_end(turn, prompt, start, end), end)
        spans.append((start, end))
    return spans


def texts_of_others(
    writer: TurnWriter, history: Sequence[Message], tools: Tools, prompt: str
) -> list[Span]:
    """The spans of the prompt that hold the text of system, user and tool turns."""
    texts = _texts(writer, history, tools, prompt)
    return [span for index, span in texts.items() if not is_context_only(history[index])]


def texts_of_turn(writer: TurnWriter, turn: Message, text: str, response: Span) -> list[Span]:
    """The spans of a response that hold the turn's reasoning, text, tool calls and end token."""
    start, end = response
    ending = writer.ends.of_call if "tool_calls" in turn else writer.ends.of_answer
    end_token = end - len(ending) if text.endswith(ending, start, end) else end
    thought, said = (each.strip() for each in thought_and_text(turn))
    spans = [(end_token, end)]
    if thought and (at := text.find(thought, start, end)) >= 0:
        spans.append((at, start := at + len(thought)))
    if calls := turn.get("tool_calls"):
        after_text = text.find(said, start, end) + len(said)
        spans.append((text.find(calls[0]["function"]["name"], max(start, after_text), end), end))
        end_token = spans[-1][0]
    if said:
        at = text.rfind(said, start, end_token)
        spans.append((at, at + len(said)))
    return spans if all(at >= 0 for at, _ in spans) else [response]


def outside(spans: Iterable[Span], length: int) -> list[Span]:
    gaps, reached = [], 0
    for start, end in (*sorted(spans), (length, length)):
        if start > reached:
            gaps.append((reached, start))
        reached = max(reached, end)
    return gaps


def _texts(
    writer: TurnWriter, history: Sequence[Message], tools: Tools, prompt: str
) -> dict[int, Span]:
    """The span of each non-assistant turn's text, by index. Found by rendering it between marks."""
    marked = [
        turn if turn["role"] == "assistant" else _between_marks(turn, index)
        for index, turn in enumerate(history)
    ]
    try:
        pieces = _MARK.split(writer.prompt(marked, tools))
    except Unusable:
        return {}
    if "".join(pieces[::2]) != prompt:
        return {}
    edges: dict[int, list[int]] = {}
    reached = 0
    for text, index in zip(pieces[::2], pieces[1::2], strict=False):
        reached += len(text)
        edges.setdefault(int(index), []).append(reached)
    return {index: (each[0], each[1]) for index, each in edges.items() if len(each) > 1}


def _between_marks(turn: Message, index: int) -> Message:
    """The turn with a mark at each end of its text, inside any white space that may be trimmed."""
    text, mark = turn["content"], f"\ue000{index}\ue001"
    if not (core := text.strip()):
        return turn
    return turn | {"content": text.replace(core, mark + core + mark, 1)}


def _text_end(turn: Message, prompt: str, start: int, end: int) -> int:
    """Where the turn's text, or its last call's name, ends. Its stop token comes after that."""
    said = thought_and_text(turn)[1].strip()
    calls = turn.get("tool_calls")
    last = calls[-1]["function"]["name"] if calls else said
    at = prompt.rfind(last, start, end) if calls else prompt.find(last, start, end)
    return end if at < 0 else at + len(last)
