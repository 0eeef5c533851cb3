"""A model's chat template, asked the two things that matter: the prompt, and what answers it.

Rendering a finished conversation and hunting for the assistant's text in it goes wrong, as
templates rewrite past turns. So each turn is built as it would be at inference: the generation
prompt first, then what the model should write after it.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sft_core.data.example import Message, exchange
from sft_core.errors import BadInput, Unusable
from sft_core.text.profile import Profile

OPEN_THINK, CLOSE_THINK = "<think>", "</think>"

Tools = list[dict[str, Any]] | None

_STAND_IN = "Q7xAnswerx7Q"
# Some templates write today's date. The same row must give the same ids on every night.
TODAY = datetime(2025, 1, 1)


class ChatTemplate:
    def __init__(self, profile: Profile, name: str) -> None:
        # The public `render_jinja_template` copies every message before each rendering.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        self.name = f"the chat template of {name}"
        self._variables = {**profile.named_tokens, "strftime_now": TODAY.strftime}
        try:
            self._plain = _compile_jinja_template(profile.chat_template)
            self._with_tools = _compile_jinja_template(
                profile.tools_template or profile.chat_template
            )
            _, shown, after = self._render(exchange("Q", _STAND_IN), None).partition(_STAND_IN)
        except Exception as error:
            raise BadInput(f"model.chat_template: {self.name} cannot be used: {error}") from None
        if not shown:
            raise BadInput(f"model.chat_template: {self.name} leaves out the assistant's turn.")
        closers = [token for token in profile.added_tokens if token.strip() and token in after]
        self._closer = min(closers, key=lambda token: (after.index(token), -len(token)), default="")
        self._after_turn = after
        self.end_token = self._closer or profile.named_tokens["eos_token"]

    def prompt(self, history: Sequence[Message], tools: Tools) -> str:
        prompt = self._render(history, tools, add_generation_prompt=True)
        if any(tool["function"]["name"] not in prompt for tool in tools or ()):
            raise Unusable(f"{self.name} has no place for tools")
        for message in history:
            if message["role"] == "system" and message["content"].strip() not in prompt:
                raise Unusable(f"{self.name} leaves out a system turn")
        return prompt

    def response(self, prompt: str, history: Sequence[Message], turn: Message, tools: Tools) -> str:
        """What follows `prompt`, up to and including one end token."""
        text, calls = turn["content"], turn.get("tool_calls", ())
        if prompt.rstrip().endswith(OPEN_THINK) and not calls:
            return _inside_think_block(text) + self.end_token

        written = self._written(prompt, history, turn, tools)
        if written is not None and CLOSE_THINK in text and not _keeps_thinking(written, text):
            written = self._written(prompt, history, turn | {"content": _STAND_IN}, tools)
            written = written and written.replace(_STAND_IN, text)
        if any(call["function"]["name"] not in (written or "") for call in calls):
            raise Unusable(f"{self.name} has no place for tool calls")
        return (text if written is None else written) + self.end_token

    def _written(
        self, prompt: str, history: Sequence[Message], turn: Message, tools: Tools
    ) -> str | None:
        """The turn as the template writes it, where that is a continuation of the prompt."""
        whole = self._render([*history, turn], tools)
        if not whole.startswith(prompt):
            return None
        written = whole[len(prompt) :]
        if self._closer and self._closer in written:
            return written.rpartition(self._closer)[0]
        return written.removesuffix(self._after_turn)

    def _render(
        self, messages: Sequence[Message], tools: Tools, add_generation_prompt: bool = False
    ) -> str:
        try:
            return (self._with_tools if tools else self._plain).render(
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=add_generation_prompt,
                **self._variables,
            )
        except Exception as error:
            raise Unusable(f"{self.name} refuses the row: {error}") from None


def _inside_think_block(text: str) -> str:
    """R1's generation prompt has opened the block, so the response closes it, once."""
    if text.lstrip().startswith(OPEN_THINK):
        text = text.lstrip().removeprefix(OPEN_THINK).removeprefix("\n")
    return text if CLOSE_THINK in text else f"{text}\n{CLOSE_THINK}"


def _keeps_thinking(written: str, text: str) -> bool:
    pieces = text.replace(OPEN_THINK, CLOSE_THINK).split(CLOSE_THINK)
    return CLOSE_THINK in written and all(piece.strip() in written for piece in pieces)
