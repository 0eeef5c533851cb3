"""OpenAI-style messages and ShareGPT, with system turns, tools, history and a chosen answer."""

from collections.abc import Sequence
from typing import Any

from sft_core.base.errors import Unusable
from sft_core.data.example import Example, Message, exchange
from sft_core.data.formats.cells import Cells, as_text
from sft_core.data.formats.turns import messages_of, tool_of

MAX_TURNS = 1000


def read_conversation(cells: Cells) -> Example:
    turns = [*history_of(cells), *cells.items("messages")]
    if cells.answer or not isinstance(cells.peek("chosen"), str | list | dict):
        return conversation_of(turns, cells)
    asked, chosen = _messages(turns), answer_of(cells, "chosen")
    if not (asked and asked[-1]["role"] == "assistant"):
        # The turns that were answered before stay the group, as when there is no `chosen`.
        answered = _answered(asked)
        example = _example(continued(asked, chosen), cells)
        return example.but(group=_group(answered)) if answered else example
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
    if not (messages := _answered(messages)):
        raise Unusable("the conversation has no assistant turn")
    system = cells.text("system", required=False)
    first = messages[0]
    if system and not (first["role"] == "system" and system.strip() in first["content"]):
        messages.insert(0, {"role": "system", "content": system})
    if not any(message["role"] == "user" for message in messages):
        raise Unusable("the conversation has no user turn")
    tools = list(map(tool_of, tools_of(cells))) or None
    return Example(kind="conversation", messages=messages, tools=tools, group=_group(messages))


def _answered(messages: list[Message]) -> list[Message]:
    """The messages up to the last assistant turn. Nothing after it would be trained."""
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[: answers[-1] + 1] if answers else []


def _group(messages: list[Message]) -> str:
    return "\n".join(message["content"] for message in messages if message["role"] == "user")
