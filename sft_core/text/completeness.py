"""Checks that a chat template renders every part of a row.

Templates silently drop what they do not expect. Searching the output for the row's own text would
miss that, since "4" or a tool's name may occur anywhere. So each part is replaced by a unique mark,
and the marks are searched for. The result is cached for all rows with the same structure (`shape`).
"""

import json
from functools import lru_cache
from typing import Any

from sft_core.base.errors import Unusable
from sft_core.data.example import Message
from sft_core.text.chat_template import Tools, thought_and_text
from sft_core.text.turns import THINKING_ADVICE, TurnWriter

FOLD_ADVICE = "(--set data.fold_system=true folds it into the next turn)"

_OMISSIONS = {
    "tool definition": "has no place for tools",
    "call": "has no place for tool calls",
    "further call": "writes only one tool call in a turn",
    "system": f"leaves out a system turn {FOLD_ADVICE}",
    "user": "leaves out a user's turn",
    "tool": "leaves out a tool's result",
    "assistant": "leaves out or changes an assistant's text",
}


def check_complete(
    writer: TurnWriter, messages: list[Message], tools: Tools, trained: list[int]
) -> None:
    """Raise `Unusable` if the template drops a part. `trained` indexes the turns to train on."""
    marked = [_marked(message, index) for index, message in enumerate(messages)]
    named = [
        tool | {"function": tool["function"] | {"name": _mark("tool definition", index)}}
        for index, tool in enumerate(tools or ())
    ]
    if reason := _omission(writer, json.dumps([marked, named, trained])):
        raise Unusable(reason)


@lru_cache(maxsize=256)
def _omission(writer: TurnWriter, shape: str) -> str | None:
    messages, tools, trained = json.loads(shape)
    shown = ""
    try:
        for index in trained:
            history, turn = messages[:index], messages[index]
            prompt = writer.prompt(history, tools or None)
            system_turns = [each for each in history if each["role"] == "system"]
            _require_marks(writer, [*tools, *system_turns], prompt)
            shown += prompt + _response(writer, prompt, history, turn, tools or None)
        _require_marks(writer, messages, shown)
    except Unusable as reason:
        return str(reason)
    return None


def _response(
    writer: TurnWriter, prompt: str, history: list[Message], turn: Message, tools: Tools
) -> str:
    try:
        response = writer.response(prompt, history, turn, tools)
    except Unusable as reason:
        has_more = "tool_calls" in turn and (turn["content"] or "reasoning" in turn)
        if has_more and THINKING_ADVICE not in str(reason):
            bare = {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}
            _response(writer, prompt, history, bare, tools)
            name = writer.template.name
            raise Unusable(f"{name} has no place for text or reasoning beside a call") from None
        raise
    _require_marks(writer, [turn], response)
    return response


def _require_marks(writer: TurnWriter, pieces: list[dict[str, Any]], text: str) -> None:
    marks = [word for word in json.dumps(pieces).split('"') if word.startswith("Q7x")]
    for kind, problem in _OMISSIONS.items():
        prefix = _mark(kind, 0).partition("_")[0] + "_"
        if any(mark.startswith(prefix) and mark not in text for mark in marks):
            raise Unusable(f"{writer.template.name} {problem}")


def _marked(message: Message, index: int) -> Message:
    role = message["role"]
    thought, text = thought_and_text(message) if role == "assistant" else ("", message["content"])
    marked = message | {"content": _mark(role, index) if text.strip() else ""}
    if thought.strip():
        marked["reasoning"] = _mark("reasoning", index)
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [_marked_call(call, index, at) for at, call in enumerate(calls)]
    return marked


def _marked_call(call: dict[str, Any], index: int, place: int) -> dict[str, Any]:
    mark = _mark("further call" if place else "call", f"{index}_{place}")
    return call | {"function": {"name": f"{mark}Name", "arguments": {"x": f"{mark}Value"}}}


def _mark(kind: str, number: object) -> str:
    return f"Q7x{kind.replace(' ', '')}_{number}x7Q"
