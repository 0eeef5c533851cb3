"""A chat template's dialect: the form of messages that it expects, found by trying each form."""

import json
from dataclasses import dataclass, replace
from typing import Any, Self

from sft_core.base.errors import BadInput, Unusable
from sft_core.data.example import Message, with_think_tags
from sft_core.data.reasoning import CLOSE_THINK, OPEN_THINK
from sft_core.text import probes
from sft_core.text.chat_template import ChatTemplate, Tools
from sft_core.text.thinking import thought_and_text

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Dialect:
    content_as_parts: bool = False
    arguments_as_text: bool = False
    calls_need_content: bool = False
    """Whether a turn that only calls a tool needs an empty `content`, rather than no such key."""
    reasoning_field: str | None = None
    """The key from which the template takes a turn's reasoning."""
    takes_think_tags: bool = True
    """Whether reasoning may stay between think tags in a turn's text."""

    @classmethod
    def of(cls, template: ChatTemplate) -> Self:
        def shown(dialect: Dialect, turn: Message, tools: Tools = None) -> str:
            return dialect.probe(template, turn, tools=tools).partition(probes.QUESTION)[2]

        plain, parts = cls(), cls(content_as_parts=True)
        dialect = plain if probes.ANSWER in shown(plain, probes.ANSWERED) else parts
        if probes.ANSWER not in shown(dialect, probes.ANSWERED):
            raise _unusable_template(template)

        def after_call(dialect: Dialect) -> str | None:
            text = shown(dialect, probes.CALLED, probes.TOOLS)
            before, called, after = text.rpartition(probes.ARGUMENT)
            return after if called and "{'x'" not in before else None  # A Python repr, not JSON.

        for as_text in (False, True):
            trial = replace(dialect, arguments_as_text=as_text)
            bare, empty = after_call(trial), after_call(replace(trial, calls_need_content=True))
            if (bare, empty) != (None, None):
                # Without `content`, some templates raise, and some do not close the turn.
                dialect = replace(trial, calls_need_content=empty not in (None, bare))
                break

        thought = {"reasoning": probes.THOUGHT}
        for field in _REASONING_FIELDS:
            trial = replace(dialect, reasoning_field=field)
            answer = shown(trial, probes.ANSWERED | thought)
            if probes.THOUGHT in answer + shown(trial, probes.CALLED | thought, probes.TOOLS):
                dialect = trial
                break

        if CLOSE_THINK in template.code or OPEN_THINK in template.code:
            blocks = shown(dialect, with_think_tags(probes.ANSWERED | thought)).count(CLOSE_THINK)
            return replace(dialect, takes_think_tags=blocks == 1 or not dialect.reasoning_field)
        # A model that marks its reasoning in another way would show think tags to its user.
        thinks = dialect.reasoning_field or template.thinking_switch
        return replace(dialect, takes_think_tags=not thinks)

    def probe(self, template: ChatTemplate, *turns: Message, tools: Tools = None) -> str:
        """What the template writes for a made-up question and these turns; empty if it raises."""
        try:
            return template.render(list(map(self.adapt, (probes.ASKED, *turns))), tools)
        except Unusable:
            return ""

    def adapt(self, message: Message) -> Message:
        """Convert a turn to the form that the template expects."""
        if message["role"] == "assistant":
            message = self._with_reasoning(message)
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": list(map(self._call, calls))}
            if not (message["content"] or self.calls_need_content):
                return {key: value for key, value in message.items() if key != "content"}
        if self.content_as_parts:
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    def _with_reasoning(self, turn: Message) -> Message:
        if self.takes_think_tags and not (self.reasoning_field and "reasoning" in turn):
            return with_think_tags(turn)
        thought, text = thought_and_text(turn)
        turn = {key: value for key, value in turn.items() if key != "reasoning"} | {"content": text}
        return turn | {self.reasoning_field: thought} if thought and self.reasoning_field else turn

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        if not self.arguments_as_text:
            return call
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}


def _unusable_template(template: ChatTemplate) -> BadInput:
    try:
        template.render([probes.ASKED, probes.ANSWERED])
    except Unusable as reason:
        return BadInput(f"model.chat_template: {template.name} cannot be used: {reason}")
    return BadInput(f"model.chat_template: {template.name} leaves out the assistant's turn.")
