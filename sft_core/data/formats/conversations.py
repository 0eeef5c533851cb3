"""OpenAI-style messages and ShareGPT, with system turns, tools and tool calls."""

from collections.abc import Sequence
from typing import Any

from sft_core.data.example import Example, Message
from sft_core.data.formats.cells import Cells, as_structure, as_text
from sft_core.errors import Unusable, excerpt

MAX_TURNS = 1000

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response"), "tool"),
}


def read_conversation(cells: Cells) -> Example:
    return conversation_of(cells.items("messages"), cells)


def conversation_of(turns: Sequence[Any], cells: Cells) -> Example:
    if len(turns) > MAX_TURNS:
        raise Unusable(f"the conversation has more than {MAX_TURNS:,} turns")
    messages = [_message(_object(turn, "turn")) for turn in turns]
    if cells.answer and messages and messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": cells.answer})
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()  # Nothing is learnt from a question that was never answered.
    if not messages:
        raise Unusable("the conversation has no assistant turn")
    if (system := cells.text("system", required=False)) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    if next(message["role"] for message in messages if message["role"] != "system") != "user":
        raise Unusable("the conversation does not begin with a user turn")
    return Example(
        kind="conversation",
        messages=messages,
        tools=[_function(_object(tool, "tool")) for tool in cells.items("tools")] or None,
        group="\n".join(message["content"] for message in messages if message["role"] == "user"),
    )


def _message(turn: dict[str, Any]) -> Message:
    turn = {str(key).strip().casefold(): value for key, value in turn.items()}
    speaker = str(turn.get("role", turn.get("from"))).strip().casefold()
    if speaker not in _ROLES:
        raise Unusable(f"a turn has an unknown role: {excerpt(speaker)}")
    role, content = _ROLES[speaker], turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        calls, content = content, ""

    message: Message = {"role": role, "content": _content(content)}
    if reasoning := as_text(turn.get("reasoning_content", turn.get("reasoning")), "reasoning"):
        message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
    if calls := as_structure(calls or None, "tool call"):
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    elif role == "assistant" and not message["content"].strip():
        raise Unusable("an assistant turn is empty")
    if turn.get("weight") == 0:
        message["weight"] = 0
    return message | {key: turn[key] for key in ("name", "tool_call_id") if turn.get(key)}


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content, "turn")
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        raise Unusable("a turn holds something other than text")
    return "".join(as_text(part.get("text"), "turn") for part in content)


def _call(call: Any) -> dict[str, Any]:
    call = _function(_object(call, "tool call"))
    # OpenAI writes arguments as a string of JSON, which templates would quote a second time.
    arguments = _object(call["function"].get("arguments") or {}, "tool call's arguments")
    return call | {"function": call["function"] | {"arguments": arguments}}


def _function(entry: dict[str, Any]) -> dict[str, Any]:
    """Templates expect `{"type": "function", "function": {...}}`; ShareGPT has the inside alone."""
    wrapped = {"type": "function"} | (entry if "function" in entry else {"function": entry})
    if not isinstance(wrapped["function"], dict) or not isinstance(
        wrapped["function"].get("name"), str
    ):
        raise Unusable(f"a tool has no name: {excerpt(entry)}")
    return wrapped


def _object(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(parsed := as_structure(value, what), dict):
        raise Unusable(f"the {what} is not an object: {excerpt(value)}")
    return parsed
