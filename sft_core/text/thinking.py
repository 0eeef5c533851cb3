"""Reasoning that is written between think tags."""

import re

from sft_core.data.example import Message
from sft_core.data.reasoning import CLOSE_THINK, OPEN_THINK

# R1's output has only the closing tag, since its prompt holds the opening one.
_BLOCK = re.compile(r"(?:\s*<think>|(?!.*<think>))(.*?)</think>(.*)", re.DOTALL)


def thought_and_text(turn: Message) -> tuple[str, str]:
    """An assistant's reasoning and its answer, whether the row holds them apart or in one text."""
    if "reasoning" in turn:
        return turn["reasoning"], turn["content"]
    if CLOSE_THINK in turn["content"] and (block := _BLOCK.match(turn["content"])):
        return block[1].strip("\n"), block[2].lstrip("\n")
    return "", turn["content"]


def is_open(prompt: str) -> bool:
    """Whether the model starts to write inside a think block."""
    return prompt.rstrip().endswith(OPEN_THINK)


def without_opening(text: str) -> str:
    if text.lstrip().startswith(OPEN_THINK):
        return text.lstrip().removeprefix(OPEN_THINK).removeprefix("\n")
    return text
