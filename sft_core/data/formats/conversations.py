"""Conversations: OpenAI-style messages and ShareGPT, with system turns, tools and history.

A turn may have any of the spellings that trainers and APIs give it.
"""

import json
from collections.abc import Sequence
from typing import Any

from sft_core.base.errors import Unusable, excerpt
from sft_core.data.example import Example, Message, exchange
from sft_core.data.formats.cells import Cells, as_structure, as_text
from sft_core.data.values import truth_of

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

MAX_TURNS = 1000


def read_conversation(cells: Cells) -> Example:
    turns = [*history_of(cells), *cells.items("messages")]
    if cells.answer or not isinstance(cells.peek("chosen"), str | list | dict):
        return conversation_of(turns, cells)
    asked, chosen = _messages(turns), answer_of(cells, "chosen")
    if not (asked and asked[-1]["role"] == "assistant"):
        # The turns that were answered before stay the group, as when there is no `chosen`.
        earlier = answered(asked)
        example = _example(continued(asked, chosen), cells)
        return example.but(group=_group(earlier)) if earlier else example
    if chosen and asked[-1]["content"].strip() != chosen[-1]["content"].strip():
        raise Unusable("the conversation ends with another answer than `chosen`")
    return _example(asked, cells)


def conversation_of(turns: Sequence[Any], cells: Cells) -> Example:
    return _example(_messages(turns), cells)


def answer_of(cells: Cells, role: str) -> list[Message]:
    """The answer in that role's column, as messages. It may be a text, a turn or a list."""
    answer = cells.get(role)
    if isinstance(answer, list) or (isinstance(answer, dict) and answer.keys() & {"role", "from"}):
        return _messages(answer if isinstance(answer, list) else [answer])
    return _messages(exchange("", cells.text(role))[1:])


def continued(asked: list[Message], answer: list[Message]) -> list[Message]:
    """Join a prompt and its answer, which in a preference set often repeats the prompt."""

    def said(messages: list[Message]) -> list[tuple[str, str]]:
        return [(m["role"], m["content"].strip()) for m in messages if m["role"] != "system"]

    questions = [each for each in said(asked) if each[0] == "user"]
    in_answer = said(answer)
    if not (questions and in_answer and in_answer[0][0] == "user"):
        return [*asked, *answer]
    if not set(questions) <= set(in_answer):
        if asked[-1]["role"] != "user":
            return [*asked, *answer]
        raise Unusable("the answer is a conversation that does not hold the prompt")
    lost = [each for each in asked if each["role"] == "system" and each not in answer]
    return [*lost, *answer]


def history_of(cells: Cells) -> list[Any]:
    """The turns in the `history` column, given as pairs or as turns. Prose there is ignored."""
    if isinstance(history := cells.peek("history"), str) and not history.lstrip().startswith("["):
        return []
    turns: list[Any] = []
    for earlier in cells.items("history"):
        if isinstance(earlier, dict):
            turns.append(earlier)
        elif isinstance(earlier, list | tuple) and len(earlier) == 2:
            turns += exchange(as_text(earlier[0], "history"), as_text(earlier[1], "history"))
        else:
            raise Unusable("the history is not a list of [prompt, response] pairs")
    return turns


def tools_of(cells: Cells) -> Sequence[Any]:
    return cells.items("tools") or cells.items("functions")


def _messages(turns: Sequence[Any]) -> list[Message]:
    if len(turns) > MAX_TURNS:
        raise Unusable(f"the conversation has more than {MAX_TURNS:,} turns")
    return messages_of(list(turns))


def _example(messages: list[Message], cells: Cells) -> Example:
    if cells.answer and messages and messages[-1]["role"] != "assistant":
        messages = [*messages, {"role": "assistant", "content": cells.answer}]
    if not (messages := answered(messages)):
        raise Unusable("the conversation has no assistant turn")
    system = cells.text("system", required=False)
    first = messages[0]
    if system and not (first["role"] == "system" and system.strip() in first["content"]):
        messages.insert(0, {"role": "system", "content": system})
    if not any(message["role"] == "user" for message in messages):
        raise Unusable("the conversation has no user turn")
    tools = list(map(_tool_of, tools_of(cells))) or None
    return Example(kind="conversation", messages=messages, tools=tools, group=_group(messages))


def answered(messages: list[Message]) -> list[Message]:
    """The messages up to the last assistant turn. Nothing after it would be trained."""
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[: answers[-1] + 1] if answers else []


def _group(messages: list[Message]) -> str:
    return "\n".join(message["content"] for message in messages if message["role"] == "user")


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


def _tool_of(entry: Any, what: str = "tool") -> dict[str, Any]:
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
    call = _tool_of(entry, "tool call")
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
