"""Splits an assistant's turn as at inference: the generation prompt, and the model's response.

The chat template renders both, as it alone knows its think block, channels and tool calls. If the
finished turn that it writes does not start with its own generation prompt, the prompt is kept.
"""

import json
import re
from collections.abc import Mapping, Sequence
from copy import copy
from functools import lru_cache
from os.path import commonprefix
from pathlib import Path
from typing import Any

from sft_core.base.errors import Unusable
from sft_core.data.example import Message, with_think_tags
from sft_core.data.reasoning import CLOSE_THINK, OPEN_THINK
from sft_core.text.chat_template import (
    ANSWER,
    ANSWERED,
    ARGUMENT,
    ASKED,
    CALLED,
    QUESTION,
    RETURNED,
    THOUGHT,
    TOOLS,
    ChatTemplate,
    Dialect,
    Tools,
    is_open,
    thought_and_text,
    without_opening,
)
from sft_core.text.profile import GENERATION_CONFIG, Profile, load_tokenizer

_PLACEHOLDER = "Q7xTextx7Q"
_R1_CLOSING = f"\n{CLOSE_THINK}\n\n"

FOLD_ADVICE = "(--set data.fold_system=true folds it into the next turn)"

_OMISSIONS = {
    "tool definition": "has no place for tools",
    "call": "has no place for tool calls",
    "further call": "writes only one tool call in a turn",
    "system": f"leaves out a system turn {FOLD_ADVICE}",
    "user": "leaves out a user's turn",
    "tool": "leaves out a tool's result",
    "assistant": "leaves out or changes an assistant's text",
}


class SystemTurnLeftOut(Unusable):
    """The template drops a system turn. The reason has `FOLD_ADVICE`."""


class _ThinkingIsOff(Unusable):
    """The template has no place for a turn's reasoning, but has a switch that may make one."""


class TurnWriter:
    """Writes the prompt and the response of an assistant's turn, with one chat template."""

    def __init__(self, profile: Profile, model_name: str, options: Mapping[str, Any]) -> None:
        self.template = ChatTemplate(profile, model_name, options)
        self._dialect = Dialect.of(self.template)
        self.ends = TurnEnds(self.template, self._dialect, profile)

        shown = self._dialect.probe(self.template, ANSWERED | {"reasoning": THOUGHT})
        between = shown.partition(THOUGHT)[2].partition(ANSWER)[0]
        self._closing = between if CLOSE_THINK in between else _R1_CLOSING

    def prompt(self, history: Sequence[Message], tools: Tools) -> str:
        messages = list(map(self._dialect.adapt, history))
        return self.template.render(messages, tools, add_generation_prompt=True)

    def response(self, prompt: str, history: Sequence[Message], turn: Message, tools: Tools) -> str:
        """What follows `prompt`, up to and including one end token."""
        thought, text = thought_and_text(turn)
        if thought.strip() and prompt.rstrip().endswith(CLOSE_THINK):
            raise self._no_room()
        if is_open(prompt) and text.lstrip().startswith(OPEN_THINK):
            raise Unusable("the response opens a think block that it never closes")

        try:
            written = self._written(prompt, history, turn, tools)
        except Unusable:
            if CLOSE_THINK not in text:
                raise
            written = ""
        if self._dialect.takes_think_tags and not _contains(written, thought, text):
            # R1's template deletes thinking, and Qwen3's cuts a text that only speaks of the tags.
            if self._dialect.reasoning_field and thought:
                written = self._written(prompt, history, _with_placeholder(turn, thought), tools)
                written = written.replace(_PLACEHOLDER, text)
            elif thought or CLOSE_THINK in text:
                written = self._spliced(prompt, history, turn, tools)
        if not _contains(written, thought):
            raise self._no_room()
        if not _contains(written, text):
            raise Unusable(f"{self.template.name} leaves out or changes an assistant's text")
        return self.ends.finished(written, turn)

    def verdict(self, prompt: str, history: Sequence[Message], turn: Message, tools: Tools) -> str:
        """A Yes or No response. It goes inside an open think block, as VeriThinker trains it."""
        text = turn["content"]
        if is_open(prompt):
            closed = text if CLOSE_THINK in text else f"{text}\n{CLOSE_THINK}"
            return closed + self.ends.of_verdict
        has_tag = CLOSE_THINK in text
        whole = self._render([*history, _with_placeholder(turn) if has_tag else turn], tools)
        if not whole.startswith(prompt):
            return text + self.ends.of_verdict
        return self.ends.finished_verdict(whole[len(prompt) :]).replace(_PLACEHOLDER, text)

    def _render(self, messages: Sequence[Message], tools: Tools) -> str:
        return self.template.render(list(map(self._dialect.adapt, messages)), tools)

    def _written(self, prompt: str, history: Sequence[Message], turn: Message, tools: Tools) -> str:
        """The finished turn, and whatever the template puts after it, as it follows the prompt."""
        whole = self._render([*history, turn], tools)
        if not whole.startswith(prompt):
            # Earlier turns may be rendered differently once this one is there, so look past them.
            history = [*history[:-1], history[-1] | {"content": QUESTION}]
            prompt = self.prompt(history, tools).rpartition(QUESTION)[2]
            whole = self._render([*history, turn], tools).rpartition(QUESTION)[2]

        if whole.startswith(prompt):
            return whole[len(prompt) :]
        if is_open(prompt):
            return self._after_open_block(prompt, whole)
        # The prompt holds more than the turn's header, such as an empty thought.
        if thought_and_text(turn)[0].strip():
            raise self._no_room()
        plain = self._render([*history, ANSWERED], tools).rpartition(QUESTION)[2]
        header = plain.partition(ANSWER)[0]
        if prompt.rstrip() == header.rstrip():
            header = commonprefix([prompt, header])
        if not (prompt.startswith(header) and whole.startswith(header)):
            raise self._disagreement()
        return whole[len(header) :]

    def _after_open_block(self, prompt: str, whole: str) -> str:
        header = prompt[: prompt.rindex(OPEN_THINK)]
        if not whole.startswith(header):
            raise self._disagreement()
        turn = whole[len(header) :]
        if turn.lstrip().startswith((OPEN_THINK, CLOSE_THINK)):
            return without_opening(turn)
        return turn if CLOSE_THINK in turn and OPEN_THINK not in turn else self._closing + turn

    def _spliced(self, prompt: str, history: Sequence[Message], turn: Message, tools: Tools) -> str:
        """Render a placeholder, which the template leaves alone, and swap in the turn's text."""
        written = self._written(prompt, history, _with_placeholder(turn), tools)
        text = with_think_tags(turn)["content"]
        if is_open(prompt) and thought_and_text(turn)[0]:
            return without_opening(text) + written.partition(_PLACEHOLDER)[2]
        return written.replace(_PLACEHOLDER, text)

    def _no_room(self) -> Unusable:
        reason = f"{self.template.name} has no place for reasoning"
        if switch := self.template.thinking_switch:
            option = f"model.template_options.{switch}=true"
            return _ThinkingIsOff(f"{reason} (--set {option} may make room for it)")
        return Unusable(reason)

    def _disagreement(self) -> Unusable:
        name = self.template.name
        return Unusable(f"{name} writes a turn that does not follow from its generation prompt")


def _with_placeholder(turn: Message, thought: str = "") -> Message:
    rest = {key: value for key, value in turn.items() if key != "reasoning"}
    return rest | {"content": _PLACEHOLDER} | ({"reasoning": thought} if thought else {})


def _contains(written: str, *texts: str) -> bool:
    """Whether `written` has all the texts, ignoring white space, which templates may change."""
    return all(
        text.strip() in written or "".join(text.split()) in "".join(written.split())
        for text in texts
    )


class TurnEnds:
    """The tokens that end an assistant's answer, tool call and verdict (a Yes or No answer)."""

    def __init__(self, template: ChatTemplate, dialect: Dialect, profile: Profile) -> None:
        def after(word: str, *turns: Message, tools: Tools = None) -> str:
            """What the template writes from `word` to the next turn's text, or to the end."""
            text = dialect.probe(template, *turns, tools=tools)
            return text.rpartition(word)[2].partition(QUESTION)[0] if word in text else ""

        eos = profile.named_tokens["eos_token"]
        declared = (eos, *profile.stop_tokens)
        self._trailer = after(ANSWER, ANSWERED)
        self._closer = _earliest(profile.added_tokens, self._trailer)
        # A base model may not know its template's closer, which the export then adds to its stops.
        # GLM's template closes no turn: the model stops by opening the next.
        self.of_answer = (
            _earliest(declared, self._trailer)
            or self._closer
            or _earliest(declared, after(ANSWER, ANSWERED, ASKED))
            or eos
        )
        self.of_verdict = self._closer or eos

        known, tools = (*declared, self.of_answer), TOOLS
        call = after(ARGUMENT, CALLED, tools=tools)
        closing = [token for token in profile.special_tokens if call.rstrip().endswith(token)]
        self.of_call = (
            _earliest(known, call)
            or _earliest(known, after(ARGUMENT, CALLED, RETURNED, tools=tools))
            or _earliest(tuple(closing), call)
            or self.of_answer
        )
        self._stop = re.compile("|".join(map(re.escape, {*known, self.of_call})))

    def finished(self, written: str, turn: Message) -> str:
        """The turn that the template wrote, up to and including one token that stops the model."""
        # With data.allow_control_tokens, the first of them may be the row's own text.
        own = len(self._stop.findall(json.dumps(turn, ensure_ascii=False)))
        if stops := list(self._stop.finditer(written))[own:]:
            return written[: stops[0].end()]
        end = self.of_call if "tool_calls" in turn else self.of_answer
        return written.removesuffix(self._trailer) + end

    def finished_verdict(self, written: str) -> str:
        """The verdict, up to the template's closing token. Only its first word is ever read, so
        the model's stop tokens are ignored, and cannot change the ids that a verifier trains on."""
        if self._closer and self._closer in written:
            return written.rpartition(self._closer)[0] + self._closer
        return written.removesuffix(self._trailer) + self.of_verdict

    def after_first_stop(self, text: str, start: int, end: int) -> int:
        """The position just after the first stop token in `text[start:end]`, or else `end`."""
        stop = self._stop.search(text, start, end)
        return stop.end() if stop else end


def _earliest(tokens: tuple[str, ...], text: str) -> str:
    found = [token for token in tokens if token.strip() and token in text]
    return min(found, key=lambda token: (text.index(token), -len(token)), default="")


class PromptWriter:
    """From turns to the prompt that a model is to answer, with or without a chat template."""

    def __init__(self, tokenizer: Path, template_options: Mapping[str, Any]) -> None:
        profile, self.tokenizer = Profile.read(tokenizer), load_tokenizer(tokenizer)
        has_template = bool(profile.chat_template)
        self._turns = TurnWriter(profile, "the model", template_options) if has_template else None
        self._first_ids = [] if has_template else list(profile.first_ids)

    def text(self, messages: list[Message]) -> str:
        if self._turns:
            return self._turns.prompt(messages, None)
        return "\n\n".join(each["content"] for each in messages)

    def ids(self, text: str) -> list[int]:
        return self._first_ids + self.tokenizer.encode(text, add_special_tokens=False).ids


def end_ids(tokenizer: Path) -> list[int]:
    """Where generation stops: at the end tokens that were trained, and at the base model's own."""
    profile = Profile.read(tokenizer)
    ends = [profile.named_tokens["eos_token"], *profile.stop_tokens]
    if profile.chat_template:
        trained = TurnWriter(profile, "the model", {}).ends
        ends = [trained.of_answer, *ends, trained.of_call]
    ids = map(load_tokenizer(tokenizer).token_to_id, ends)
    return [each for each in dict.fromkeys(ids) if each is not None]


def generation_config(tokenizer: Path) -> dict[str, Any]:
    file = tokenizer / GENERATION_CONFIG
    config = json.loads(file.read_bytes()) if file.exists() else {}
    config.pop("_from_model_config", None)  # With it, transformers prefers the model's config.
    return config | {"eos_token_id": end_ids(tokenizer)}


def check_complete(
    writer: TurnWriter, messages: list[Message], tools: Tools, trained: list[int]
) -> None:
    """Raise `Unusable` if the template drops a part. `trained` indexes the turns to train on.

    Templates silently drop what they do not expect. Searching the output for the row's own text
    would miss that, since "4" or a tool's name may occur anywhere. So each part is replaced by a
    unique mark, which is searched for. The result is cached for all rows of the same structure.
    """
    marked = [_marked(message, index) for index, message in enumerate(messages)]
    named = [
        tool | {"function": tool["function"] | {"name": _mark("tool definition", index)}}
        for index, tool in enumerate(tools or ())
    ]
    if omission := _omission(writer, json.dumps([marked, named, trained])):
        raise copy(omission)  # Raising the cached one would add to its traceback with each row.


@lru_cache(maxsize=256)
def _omission(writer: TurnWriter, shape: str) -> Unusable | None:
    messages, tools, trained = json.loads(shape)
    shown = ""
    try:
        for index in trained:
            history, turn = messages[:index], messages[index]
            prompt = writer.prompt(history, tools or None)
            system_turns = [each for each in history if each["role"] == "system"]
            _require_marks(writer, [*tools, *system_turns], prompt)
            shown += prompt + _response(writer, prompt, history, turn, tools or None)
        _require_marks(writer, messages, shown)
    except Unusable as reason:
        return copy(reason)
    return None


def _response(
    writer: TurnWriter, prompt: str, history: list[Message], turn: Message, tools: Tools
) -> str:
    try:
        response = writer.response(prompt, history, turn, tools)
    except Unusable as reason:
        has_more = "tool_calls" in turn and (turn["content"] or "reasoning" in turn)
        if has_more and not isinstance(reason, _ThinkingIsOff):
            bare = {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}
            _response(writer, prompt, history, bare, tools)
            name = writer.template.name
            raise Unusable(f"{name} has no place for text or reasoning beside a call") from None
        raise
    _require_marks(writer, [turn], response)
    return response


def _require_marks(writer: TurnWriter, pieces: list[dict[str, Any]], text: str) -> None:
    marks = [word for word in json.dumps(pieces).split('"') if word.startswith("Q7x")]
    for kind, problem in _OMISSIONS.items():
        prefix = _mark(kind, 0).partition("_")[0] + "_"
        if any(mark.startswith(prefix) and mark not in text for mark in marks):
            error = SystemTurnLeftOut if kind == "system" else Unusable
            raise error(f"{writer.template.name} {problem}")


def _marked(message: Message, index: int) -> Message:
    role = message["role"]
    thought, text = thought_and_text(message) if role == "assistant" else ("", message["content"])
    marked = message | {"content": _mark(role, index) if text.strip() else ""}
    if thought.strip():
        marked["reasoning"] = _mark("reasoning", index)
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [_marked_call(call, index, at) for at, call in enumerate(calls)]
    return marked


def _marked_call(call: dict[str, Any], index: int, place: int) -> dict[str, Any]:
    mark = _mark("further call" if place else "call", f"{index}_{place}")
    return call | {"function": {"name": f"{mark}Name", "arguments": {"x": f"{mark}Value"}}}


def _mark(kind: str, number: object) -> str:
    return f"Q7x{kind.replace(' ', '')}_{number}x7Q"
