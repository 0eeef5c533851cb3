"""Telling a model's reasoning from its answer, for the readers, the grader and rewards.

`split` takes the `Markup` of the model's chat template, which text/chat_template.py learns. It
recognizes those of TRL's templates as well, since a prompt can teach any model one of them.

TRL, verl and by default vLLM drop special tokens when they decode. Think tags are seldom special,
and stay. gpt-oss then reads `analysis…assistantfinal…`, which can still be split. Gemma 4 keeps
only the `thought` at its start, and Mistral nothing at all.
"""

import re
from typing import Literal, NamedTuple, Self

from sft_core.base.frozen import Frozen

OPEN_THINK, CLOSE_THINK = "<think>", "</think>"
TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"


class CompletionParts(NamedTuple):
    """A completion, without the marks around its reasoning. An end token stays where it was."""

    reasoning: str
    answer: str
    """What follows the reasoning. Empty unless that is `absent` or `finished`."""
    state: Literal["absent", "finished", "unfinished", "unknown"]
    """Of the reasoning. It is `unknown` if it began, and decoding has dropped what would end it."""


class Markup(Frozen):
    """How a model marks its reasoning. The default is think tags."""

    opening: str = OPEN_THINK
    closing: str = CLOSE_THINK
    """What ends the reasoning, and so the string to stop at for the reasoning alone."""
    answer_header: str = ""
    """What every answer starts with, in a markup of channels."""
    special_tokens: tuple[str, ...] = ()
    """Those among the three that decoding may have dropped."""
    starts_open: bool = False
    """Whether the prompt has written the opening, so that a completion starts as reasoning."""

    def after(self, prompt: str) -> Self:
        """For the completions of this prompt, as the model gets it."""
        return self.but(starts_open=prompt.rstrip().endswith(self.opening))

    @property
    def needs_special_tokens(self) -> bool:
        """Whether nothing shows where the reasoning ends, once special tokens are dropped."""
        return not self._bare(self.closing + self.answer_header)

    @property
    def vanishes(self) -> bool:
        """Whether nothing then shows that there was any reasoning."""
        return self.needs_special_tokens and (self.starts_open or not self._bare(self.opening))

    def _bare(self, mark: str) -> str:
        for token in self.special_tokens:
            mark = mark.replace(token, "")
        return mark.strip()

    def first_mark(self, text: str) -> int | None:
        """Where the text first shows this markup. A channel's closing ends other turns too."""
        places = [text.find(self.opening), text.find(self.answer_header or self.closing)]
        return min((place for place in places if place >= 0), default=None)

    def _split(self, text: str) -> CompletionParts:
        before, end, answer = text.rpartition(self.answer_header or self.closing)
        if end and self.opening not in answer:
            reasoning = self._unmarked(before)
            is_direct = self.answer_header and not (self.starts_open or self.opening in before)
            return CompletionParts(reasoning, answer, "absent" if is_direct else "finished")
        # A channel may be closed, and no answer follow it.
        is_closed = self.closing in text.rpartition(self.opening)[2]
        return CompletionParts(self._unmarked(text), "", "finished" if is_closed else "unfinished")

    def _unmarked(self, reasoning: str) -> str:
        return reasoning.replace(self.opening, "").replace(self.closing, "\n").strip()

    def _split_bare(self, text: str, is_certain: bool) -> CompletionParts | None:
        """What is left of the marks is ordinary words, so it counts only at the very start. If the
        model may have another markup, it must also be unlike the start of a sentence."""
        opening, header = self._bare(self.opening), self._bare(self.answer_header)
        text = text.lstrip()
        if is_certain and header and text.startswith(header):
            return CompletionParts("", text.removeprefix(header), "absent")
        if not (opening and text.startswith(opening)):
            return None
        rest = text.removeprefix(opening)
        if self.needs_special_tokens:
            return CompletionParts(rest.strip(), "", "unknown") if rest.startswith("\n") else None
        ending = re.escape(self._bare(self.closing)) + " ?" + re.escape(header)
        *thoughts, last = re.split(ending, rest)
        if thoughts:
            return CompletionParts("\n".join(thoughts).strip(), last, "finished")
        is_prose = not is_certain and rest.startswith(tuple(" \n:,.;"))
        return None if is_prose else CompletionParts(rest.strip(), "", "unfinished")


def _with_special_tags(opening: str, closing: str, answer_header: str = "") -> Markup:
    tags = tuple(sorted(set(re.findall(TAG, opening + closing + answer_header))))
    return Markup(
        opening=opening, closing=closing, answer_header=answer_header, special_tokens=tags
    )


_GPT_OSS = _with_special_tags(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)
KNOWN = (
    Markup(),
    _with_special_tags("<|channel>thought", "<channel|>"),  # Gemma 4
    _with_special_tags("[THINK]", "[/THINK]"),  # Mistral
    _with_special_tags("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    _GPT_OSS,
    # What it writes to a tool, or before calling one, is no answer either.
    _GPT_OSS.but(opening="<|channel|>analysis to=", special_tokens=()),
    _GPT_OSS.but(opening="<|channel|>commentary", special_tokens=()),
    _with_special_tags(  # Muse
        "to=self<|message|>", "<|eom|><|start|>assistant", "to=user<|message|>"
    ),
    _with_special_tags(  # Inkling
        "<|content_thinking|>", "<|end_message|><|message_model|>", "<|content_text|>"
    ),
)


def split(completion: str, markup: Markup | None = None) -> CompletionParts:
    """The reasoning, and what follows its last end. `markup` is the model's own, if that is known.
    The time is linear in the completion's length."""
    unused = [markup, *KNOWN] if markup else list(KNOWN)
    parts = CompletionParts("", completion, "absent")
    # The marks that come first decide, so reasoning cannot be ended by another model's.
    while found := _first_in(parts.answer, unused):
        unused = [each for each in unused if each.opening != found.opening]
        inner = found._split(parts.answer)
        reasoning = "\n".join(filter(None, (parts.reasoning, inner.reasoning)))
        parts = CompletionParts(
            reasoning, inner.answer, parts.state if inner.state == "absent" else inner.state
        )
    if parts.answer != completion:
        return parts._replace(answer=parts.answer.lstrip())
    for each in (markup,) if markup else KNOWN:
        if each.special_tokens and (bare := each._split_bare(completion, bool(markup))):
            return bare._replace(answer=bare.answer.lstrip())
    return parts


def _first_in(text: str, markups: list[Markup]) -> Markup | None:
    places = {each: -1 if each.starts_open else each.first_mark(text) for each in markups}
    found = {markup: place for markup, place in places.items() if place is not None}
    return min(found, key=found.__getitem__, default=None)
