"""`PromptWriter`: from a question to the prompt that a model is to answer."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sft_core.data.example import exchange
from sft_core.data.reasoning import KNOWN, TAG, Markup
from sft_core.text import chat_template
from sft_core.text.chat_template import ChatTemplate, Dialect
from sft_core.text.profile import Profile, load_tokenizer
from sft_core.text.turns import TurnWriter


class PromptWriter:
    def __init__(self, tokenizer: Path, template_options: Mapping[str, Any]) -> None:
        profile, self.tokenizer = Profile.read(tokenizer), load_tokenizer(tokenizer)
        has_template = bool(profile.chat_template)
        self._turns = TurnWriter(profile, "the model", template_options) if has_template else None
        self._first_ids = [] if has_template else list(profile.first_ids)

    def text(self, question: str, system: str = "") -> str:
        if self._turns:
            return self._turns.prompt(exchange(question, "", system)[:-1], None)
        return f"{system}\n\n{question}" if system else question

    def ids(self, text: str) -> list[int]:
        return self._first_ids + self.tokenizer.encode(text, add_special_tokens=False).ids


# JOINED: Learning from a chat template how its model marks reasoning, by rendering made-up turns.

_QUOTED_WORD = re.compile(r"""(?=['"]([^'"\s]{3,40})['"])""")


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
    prompt = template.render([dialect.adapt(chat_template.ASKED)], add_generation_prompt=True)
    return prompt.rpartition(chat_template.QUESTION)[2]


def _written_by(template: ChatTemplate, profile: Profile) -> Markup | None:
    """From a template that has a field for reasoning, by what it writes around that."""
    dialect = Dialect.of(template)
    plain, reasoned = (
        dialect.probe(template, turn)
        .rpartition(chat_template.QUESTION)[2]
        .partition(chat_template.ANSWER)[0]
        for turn in (
            chat_template.ANSWERED,
            chat_template.ANSWERED | {"reasoning": chat_template.THOUGHT},
        )
    )
    before, _, between = (each.strip() for each in reasoned.partition(chat_template.THOUGHT))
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
            turn = chat_template.ANSWERED | {
                "content": chat_template.THOUGHT + closing + chat_template.ANSWER
            }
            shown = dialect.probe(template, turn, chat_template.ASKED)
            if chat_template.ANSWER in shown and chat_template.THOUGHT not in shown:
                return Markup(opening=closing.replace("/", "", 1), closing=closing)
    return None


def _named_in(template: ChatTemplate) -> Markup | None:
    return next((each for each in KNOWN if each.first_mark(template.code) is not None), None)
