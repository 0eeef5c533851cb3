"""A model's chat template, compiled as transformers compiles it, and what it shows of itself.

Templates declare nothing, so made-up turns are rendered to learn a template's *dialect*, the form
of messages that it expects, and its *markup*, how its model marks reasoning.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Self

from jinja2.meta import find_undeclared_variables

from sft_core.base.errors import BadInput, Unusable
from sft_core.data.example import Message, with_think_tags
from sft_core.data.jinja import with_flat_globals
from sft_core.data.reasoning import CLOSE_THINK, KNOWN, OPEN_THINK, TAG, Markup
from sft_core.text.profile import Profile

Tools = list[dict[str, Any]] | None

# Some templates write today's date. The same row must give the same ids on any date.
TODAY = datetime(2025, 1, 1)

# The made-up turns. Their texts occur nowhere else, so they can be found in what is rendered.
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

# R1's output has only the closing tag, since its prompt holds the opening one.
_BLOCK = re.compile(r"(?:\s*<think>|(?!.*<think>))(.*?)</think>(.*)", re.DOTALL)

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_DATE = re.compile(r"""strftime_now\(\s*['"]([^'"]*)['"]""")
_QUOTED_WORD = re.compile(r"""(?=['"]([^'"\s]{3,40})['"])""")


def dates_in(source: str) -> dict[str, str]:
    """What each of a template's calls of the clock gave in training, by its format."""
    return {form: TODAY.strftime(form) for form in _DATE.findall(source)}


class ChatTemplate:
    """A template with one set of options."""

    def __init__(self, profile: Profile, model_name: str, options: Mapping[str, Any]) -> None:
        # The public `render_jinja_template` copies every message before each rendering.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        self.name = f"the chat template of {model_name}"
        source = profile.chat_template or ""
        self.code = re.sub(r"\{#.*?#\}", "", source, flags=re.DOTALL)
        """The template's source, without its comments."""
        switch = re.search(r"enable_thinking|(?<![\w.])thinking(?= is (not )?defined)", self.code)
        self.thinking_switch = switch and switch[0]
        """The option that turns thinking on, if it has one."""
        self._variables = {
            **profile.named_tokens,
            "documents": None,
            "strftime_now": TODAY.strftime,
            **options,
        }
        try:
            self._plain, self._with_tools = (
                with_flat_globals(_compile_jinja_template(each))
                for each in (source, profile.tools_template or source)
            )
        except Exception as error:
            raise BadInput(f"model.chat_template: {self.name} cannot be used: {error}") from None

    def render(
        self, messages: Sequence[Message], tools: Tools = None, add_generation_prompt: bool = False
    ) -> str:
        try:
            return (self._with_tools if tools else self._plain).render(
                self._variables,
                messages=messages,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:
            raise Unusable(f"{self.name} refuses the row: {error}") from None


@dataclass(frozen=True)
class Dialect:
    """The form of messages that a template expects, found by trying each form."""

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
            return dialect.probe(template, turn, tools=tools).partition(QUESTION)[2]

        plain, parts = cls(), cls(content_as_parts=True)
        dialect = plain if ANSWER in shown(plain, ANSWERED) else parts
        if ANSWER not in shown(dialect, ANSWERED):
            raise _unusable_template(template)

        def after_call(dialect: Dialect) -> str | None:
            text = shown(dialect, CALLED, TOOLS)
            before, called, after = text.rpartition(ARGUMENT)
            return after if called and "{'x'" not in before else None  # A Python repr, not JSON.

        for as_text in (False, True):
            trial = replace(dialect, arguments_as_text=as_text)
            bare, empty = after_call(trial), after_call(replace(trial, calls_need_content=True))
            if (bare, empty) != (None, None):
                # Without `content`, some templates raise, and some do not close the turn.
                dialect = replace(trial, calls_need_content=empty not in (None, bare))
                break

        thought = {"reasoning": THOUGHT}
        for field in _REASONING_FIELDS:
            trial = replace(dialect, reasoning_field=field)
            answer = shown(trial, ANSWERED | thought)
            if THOUGHT in answer + shown(trial, CALLED | thought, TOOLS):
                dialect = trial
                break

        if CLOSE_THINK in template.code or OPEN_THINK in template.code:
            blocks = shown(dialect, with_think_tags(ANSWERED | thought)).count(CLOSE_THINK)
            return replace(dialect, takes_think_tags=blocks == 1 or not dialect.reasoning_field)
        # A model that marks its reasoning in another way would show think tags to its user.
        thinks = dialect.reasoning_field or template.thinking_switch
        return replace(dialect, takes_think_tags=not thinks)

    def probe(self, template: ChatTemplate, *turns: Message, tools: Tools = None) -> str:
        """What the template writes for a made-up question and these turns; empty if it raises."""
        try:
            return template.render(list(map(self.adapt, (ASKED, *turns))), tools)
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
        template.render([ASKED, ANSWERED])
    except Unusable as reason:
        return BadInput(f"model.chat_template: {template.name} cannot be used: {reason}")
    return BadInput(f"model.chat_template: {template.name} leaves out the assistant's turn.")


def variables_read_by(profile: Profile) -> set[str]:
    """The names that a model's chat templates take from their caller."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    parse = _compile_jinja_template("").environment.parse
    sources = filter(None, (profile.chat_template, profile.tools_template))
    return {name for source in sources for name in find_undeclared_variables(parse(source))}


def markup_of(profile: Profile, options: Mapping[str, Any]) -> Markup:
    """The chat template's markup, under these options. Think tags, if it shows none."""
    markup, prompt = Markup(), ""
    if profile.chat_template:
        template = ChatTemplate(profile, "the model", options)
        dialect = Dialect.of(template)
        switched_on = {template.thinking_switch: True} if template.thinking_switch else {}
        thinking = ChatTemplate(profile, "the model", {**options, **switched_on})
        markup = (
            _written_by(thinking, profile)
            or _deleted_by(template, dialect)
            or _named_in(template)
            or markup
        )
        prompt = _generation_prompt(template, dialect)
    marks = markup.opening + markup.closing + markup.answer_header
    special = tuple(token for token in profile.special_tokens if token in marks)
    return markup.but(special_tokens=special).after(prompt)


def _generation_prompt(template: ChatTemplate, dialect: Dialect) -> str:
    """What follows the question."""
    prompt = template.render([dialect.adapt(ASKED)], add_generation_prompt=True)
    return prompt.rpartition(QUESTION)[2]


def _written_by(template: ChatTemplate, profile: Profile) -> Markup | None:
    """From a template that has a field for reasoning, by what it writes around that."""
    dialect = Dialect.of(template)
    plain, reasoned = (
        dialect.probe(template, turn).rpartition(QUESTION)[2].partition(ANSWER)[0]
        for turn in (ANSWERED, ANSWERED | {"reasoning": THOUGHT})
    )
    before, _, between = (each.strip() for each in reasoned.partition(THOUGHT))
    if not (dialect.reasoning_field and before and between):
        return None
    prompt = _generation_prompt(template, dialect).strip()
    opening = before.removeprefix(prompt).strip()
    if opening in ("", before):  # The prompt has more than the turn's header.
        tokens = sorted(profile.added_tokens, key=len, reverse=True)
        marks = re.finditer("|".join([*map(re.escape, filter(str.strip, tokens)), TAG]), before)
        opening = before[max((mark.start() for mark in marks), default=0) :]
    header = plain.strip().removeprefix(prompt).strip()
    if header == between or not between.endswith(header):
        header = ""
    closing = between.removesuffix(header).strip()
    return Markup(opening=opening, closing=closing, answer_header=header)


def _deleted_by(template: ChatTemplate, dialect: Dialect) -> Markup | None:
    """From a template that deletes the reasoning of earlier turns, up to a tag that it names."""
    for closing in sorted(dict.fromkeys(_QUOTED_WORD.findall(template.code)), key=len):
        if "/" in closing:
            turn = ANSWERED | {"content": THOUGHT + closing + ANSWER}
            shown = dialect.probe(template, turn, ASKED)
            if ANSWER in shown and THOUGHT not in shown:
                return Markup(opening=closing.replace("/", "", 1), closing=closing)
    return None


def _named_in(template: ChatTemplate) -> Markup | None:
    return next((each for each in KNOWN if each.first_mark(template.code) is not None), None)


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
