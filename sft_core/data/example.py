"""The one form that every row takes, whatever format it came in."""

import json
from typing import Any, Literal

import xxhash

from sft_core.frozen import Frozen

Message = dict[str, Any]
"""An OpenAI-style turn: `role`, `content`, and perhaps `tool_calls`."""


class Example(Frozen):
    kind: Literal["pair", "instruction", "conversation", "graded", "statement"]
    messages: list[Message] = []
    """Ends with an assistant's turn. A graded row has none until its prompt is rendered."""
    tools: list[dict[str, Any]] | None = None
    fields: dict[str, Any] = {}
    """A graded row's roles and columns, for the prompt template."""
    choices: list[str] = []
    """How the answer begins under each label."""
    label: int | None = None
    group: str
    """Rows of one group stay on one side of the split, and near each other in training."""


def exchange(prompt: str, response: str, system: str = "") -> list[Message]:
    opening = [{"role": "system", "content": system}] if system.strip() else []
    return [
        *opening,
        {"role": "user", "content": prompt},
        {"role": "assistant", "content": response},
    ]


def stable_hash(value: object) -> int:
    """The split rests on this: changing it would move held-out rows into training."""
    return xxhash.xxh3_64_intdigest(json.dumps(value, sort_keys=True).encode(), seed=42)
