"""One turn of a conversation, in any of the spellings that trainers and APIs give it."""

import json
from typing import Any

from sft_core.base.errors import Unusable, excerpt
from sft_core.data.example import Message
from sft_core.data.formats.cells import as_structure, as_text, truth_of

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
}
_TEXT_KEYS = ("content", "value", "text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_LOSS_KEYS = ("weight", "loss", "loss_weight", "loss_scale", "train", "training")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning")
# Other trainers act on these, so a turn that has one cannot be trained as if it did not.
_UNSUPPORTED_KEYS = (
    "train_detail", "function_calls", "functions", "tools", "tool_responses", "refusal", "audio",
    "images",
)  # fmt: skip


def messages_of(turns: list[Any]) -> list[Message]:
    messages: list[Message] = []
    for entry in turns:
        for turn in _split_exchange(_object(entry, "turn")):
            message = _message(turn)
            # ms-swift gives each call a turn of its own, after the text that goes with it.
            if _speaker(turn) == "tool_call" and messages and messages[-1]["role"] == "assistant":
                calls = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
                message = message | messages.pop() | {"tool_calls": calls}
            messages.append(message)
    return messages


def tool_of(entry: Any, what: str = "tool") -> dict[str, Any]:
    """A tool as `{"type": "function", "function": {...}}`. ShareGPT has only the inner object."""
    entry = _object(entry, what)
    wrapped = {"type": "function"} | (entry if "function" in entry else {"function": entry})
    function = wrapped["function"]
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise Unusable(f"a tool has no name: {excerpt(entry)}")
    return wrapped


def _split_exchange(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """Split an entry such as `{"human": …, "assistant": …}` into one turn for each speaker."""
    turn = {str(key).strip().casefold(): value for key, value in turn.items()}
    if turn.keys() & {"role", "from"} or not turn.keys() <= _ROLES.keys():
        return [turn]
    order = ("system", "user", "assistant", "tool")
    speakers = sorted(turn, key=lambda speaker: order.index(_ROLES[speaker]))
    return [{"role": speaker, "content": turn[speaker]} for speaker in speakers] or [turn]


def _speaker(turn: dict[str, Any]) -> str:
    return str(_first(turn, ("role", "from"))).strip().casefold()


def _message(turn: dict[str, Any]) -> Message:
    if (speaker := _speaker(turn)) not in _ROLES:
        raise Unusable(f"a turn has an unknown role: {excerpt(speaker)}")
    for key in filter(turn.get, _UNSUPPORTED_KEYS):
        raise Unusable(f"a turn has `{key}`, which sft cannot honour")
    role, content = _ROLES[speaker], _first(turn, _TEXT_KEYS)
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker in ("function_call", "tool_call"):
        calls, content = content, ""
    elif role != "assistant" and not turn.keys() & set(_TEXT_KEYS):
        raise Unusable(f"a turn has no content: its keys are {excerpt(list(turn))}")

    thought, text = _content(content, role)
    thought = as_text(next(filter(None, map(turn.get, _REASONING_KEYS)), thought), "reasoning")
    message: Message = {"role": role, "content": text}
    if (thought or calls) and role != "assistant":
        raise Unusable(f"a {role} turn has reasoning or tool calls")
    if thought:
        message["reasoning"] = thought
    if calls := as_structure(calls or None, "tool call"):
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    elif role == "assistant" and not (text.strip() or thought):
        raise Unusable("an assistant turn is empty")
    if _carries_no_loss(turn, role):
        # Many files flag every user turn. The row's id ignores `loss`, but includes `weight`.
        is_weight = role == "assistant" or turn.get("weight") == 0
        message |= {"weight": 0} if is_weight else {"loss": False}
    return message | {key: turn[key] for key in ("name", "tool_call_id") if turn.get(key)}


def _carries_no_loss(turn: dict[str, Any], role: str) -> bool:
    flags = {key: turn[key] for key in _LOSS_KEYS if turn.get(key) not in (None, "")}
    truths = {key: truth_of(as_text(value, f"turn's {key}")) for key, value in flags.items()}
    for key, truth in truths.items():
        if truth is None and role == "assistant":
            raise Unusable(f"a turn's `{key}` is neither 0 nor 1: {excerpt(flags[key])}")
    return 0 in truths.values()


def _content(content: Any, role: str) -> tuple[str, str]:
    """Split a turn's content into its reasoning and its text."""
    is_parts = isinstance(content, list) and all(
        isinstance(part, dict) and "type" in part for part in content
    )
    if role == "tool" and isinstance(content, dict | list) and not (is_parts and content):
        return "", json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, list):
        return "", as_text(content, "turn")
    if not is_parts:
        raise Unusable(f"a turn holds something other than text: {excerpt(content)}")
    thought = text = ""
    for part in content:
        if part["type"] not in (*_TEXT_PARTS, *_REASONING_PARTS):
            raise Unusable(f"a turn holds something other than text: {excerpt(part['type'])}")
        if (said := _first(part, (*_TEXT_KEYS, *_REASONING_KEYS))) is None:
            raise Unusable(f"a part of a turn has no text: {excerpt(part)}")
        if part["type"] in _TEXT_PARTS:
            text += as_text(said, "turn")
        else:
            thought += as_text(said, "reasoning")
    return thought, text


def _call(entry: Any) -> dict[str, Any]:
    call = tool_of(entry, "tool call")
    function = call["function"]
    # OpenAI writes arguments as a string of JSON, which templates would quote a second time.
    arguments = _first(function, ("arguments", "parameters", "args", "input")) or {}
    arguments = _object(arguments, "tool call's arguments")
    return call | {"function": function | {"arguments": arguments}}


def _first(entry: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((entry[key] for key in keys if entry.get(key) is not None), None)


def _object(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(parsed := as_structure(value, what), dict):
        raise Unusable(f"the {what} is not an object: {excerpt(value)}")
    return parsed
