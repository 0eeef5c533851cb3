"""The reasoning models whose templates TRL ships, and what each writes, from its maker's format."""

import re
from typing import Any, NamedTuple

import pytest

from tests.support.templates import NAMES, source_of, stops_of, tokenizer_of

THOUGHT, ANSWER = "hello bad", "hello good"

# How a template's name begins → what the model writes before its reasoning, to end that, and before
# its answer.
_MARKS = {
    "gemma4|diffusion_gemma": ("<|channel>thought\n", "\n<channel|>", ""),
    "gptoss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
    "inkling": ("<|content_thinking|>", "<|end_message|><|message_model|>", "<|content_text|>"),
    "mistral": ("[THINK]", "[/THINK]", ""),
    "muse": (" to=self<|message|>", "<|eom|><|start|>assistant", " to=user<|message|>"),
    "": ("<think>\n", "\n</think>", "\n\n"),
}
_SIGNS = re.compile(r"</?think>|<channel\|>|\[THINK\]|<\|content_thinking\|>|analysis<|to=self")
REASONERS = [name for name in NAMES if _SIGNS.search(source_of(name))]
# TRL's variant of a template for training marks the same text, and is left to the slow suite.
EACH_REASONER = pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * n.endswith("_training")) for n in REASONERS],
)


class Reasoner(NamedTuple):
    tokenizer: Any
    options: dict[str, bool]
    thinking: str
    """A completion that is cut off in its reasoning."""
    thought: str
    """One that ends with its reasoning."""
    whole: str
    end: str

    def prompt(self, messages):
        options = {"tokenize": False, "add_generation_prompt": True, **self.options}
        return self.tokenizer.apply_chat_template(messages, **options)


def reasoner(name):
    """With its thinking switched on."""
    opening, closing, header = next(m for start, m in _MARKS.items() if re.match(start, name))
    options = {"enable_thinking": True, "thinking": True}
    policy = Reasoner(tokenizer_of(name), options, "", "", "", stops_of(name)[0])
    is_open = policy.prompt([{"role": "user", "content": "Which?"}]).rstrip().endswith("<think>")
    thinking = THOUGHT if is_open else opening + THOUGHT
    whole = thinking + closing + header + ANSWER
    return policy._replace(thinking=thinking, thought=thinking + closing, whole=whole)
