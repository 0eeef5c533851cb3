"""Splits an assistant's turn as at inference: the generation prompt, and the model's response.

The chat template renders both, as it alone knows its think block, channels and tool calls. If the
finished turn that it writes does not start with its own generation prompt, the prompt is kept.
"""

from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

from sft_core.base.errors import Unusable
from sft_core.data.example import Message, with_think_tags
from sft_core.data.reasoning import CLOSE_THINK, OPEN_THINK
from sft_core.text import probes, thinking
from sft_core.text.chat_template import ChatTemplate, Tools
from sft_core.text.dialect import Dialect
from sft_core.text.profile import Profile
from sft_core.text.thinking import thought_and_text
from sft_core.text.turn_ends import TurnEnds

THINKING_ADVICE = "may make room for it"

_PLACEHOLDER = "Q7xTextx7Q"
_R1_CLOSING = f"\n{CLOSE_THINK}\n\n"


class TurnWriter:
    def __init__(self, profile: Profile, model_name: str, options: Mapping[str, Any]) -> None:
        self.template = ChatTemplate(profile, model_name, options)
        self._dialect = Dialect.of(self.template)
        self.ends = TurnEnds(self.template, self._dialect, profile)

        shown = self._dialect.probe(self.template, probes.ANSWERED | {"reasoning": probes.THOUGHT})
        between = shown.partition(probes.THOUGHT)[2].partition(probes.ANSWER)[0]
        self._closing = between if CLOSE_THINK in between else _R1_CLOSING

    def prompt(self, history: Sequence[Message], tools: Tools) -> str:
        messages = list(map(self._dialect.adapt, history))
        return self.template.render(messages, tools, add_generation_prompt=True)

    def response(self, prompt: str, history: Sequence[Message], turn: Message, tools: Tools) -> str:
        """What follows `prompt`, up to and including one end token."""
        thought, text = thought_and_text(turn)
        if thought.strip() and prompt.rstrip().endswith(CLOSE_THINK):
            raise self._no_room()
        if thinking.is_open(prompt) and text.lstrip().startswith(OPEN_THINK):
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
        if thinking.is_open(prompt):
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
            history = [*history[:-1], history[-1] | {"content": probes.QUESTION}]
            prompt = self.prompt(history, tools).rpartition(probes.QUESTION)[2]
            whole = self._render([*history, turn], tools).rpartition(probes.QUESTION)[2]

        if whole.startswith(prompt):
            return whole[len(prompt) :]
        if thinking.is_open(prompt):
            return self._after_open_block(prompt, whole)
        # The prompt holds more than the turn's header, such as an empty thought.
        if thought_and_text(turn)[0].strip():
            raise self._no_room()
        plain = self._render([*history, probes.ANSWERED], tools).rpartition(probes.QUESTION)[2]
        header = plain.partition(probes.ANSWER)[0]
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
            return thinking.without_opening(turn)
        return turn if CLOSE_THINK in turn and OPEN_THINK not in turn else self._closing + turn

    def _spliced(self, prompt: str, history: Sequence[Message], turn: Message, tools: Tools) -> str:
        """Render a placeholder, which the template leaves alone, and swap in the turn's text."""
        written = self._written(prompt, history, _with_placeholder(turn), tools)
        text = with_think_tags(turn)["content"]
        if thinking.is_open(prompt) and thought_and_text(turn)[0]:
            return thinking.without_opening(text) + written.partition(_PLACEHOLDER)[2]
        return written.replace(_PLACEHOLDER, text)

    def _no_room(self) -> Unusable:
        reason = f"{self.template.name} has no place for reasoning"
        if switch := self.template.thinking_switch:
            reason += f" (--set model.template_options.{switch}=true {THINKING_ADVICE})"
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
