"""Dummy turns that are rendered to learn how a chat template behaves. Their texts are unique."""

from typing import Any

from sft_core.data.example import Message

QUESTION, ANSWER, THOUGHT, ARGUMENT = "Q7xAskx7Q", "Q7xAnswerx7Q", "Q7xThoughtx7Q", "Q7xValuex7Q"

ASKED: Message = {"role": "user", "content": QUESTION}
ANSWERED: Message = {"role": "assistant", "content": ANSWER}

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
TOOLS: list[dict[str, Any]] = [
    {"type": "function", "function": {"name": "f", "description": "f", "parameters": _PARAMETERS}}
]
_CALLED_FUNCTION = {"name": "f", "arguments": {"x": ARGUMENT}}
# Mistral's templates take only ids of nine letters or digits.
_CALL = {"id": "call00001", "type": "function", "function": _CALLED_FUNCTION}
CALLED: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
RETURNED: Message = {"role": "tool", "content": QUESTION, "name": "f", "tool_call_id": _CALL["id"]}
