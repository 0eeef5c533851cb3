"""The trained prompt, as llama.cpp and Ollama are told it: a Jinja template, and a Modelfile."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import JsonValue

from sft_core.base.errors import Unusable
from sft_core.base.frozen import Frozen
from sft_core.data.example import Message
from sft_core.store.models import Model
from sft_core.text.chat_template import ANSWER, ANSWERED, ASKED, QUESTION, ChatTemplate, dates_in
from sft_core.text.profile import Profile, load_tokenizer
from sft_core.text.rendering import UNTEMPLATED_KINDS, separator_for
from sft_core.text.turns import end_ids

_SYSTEM, _FOLLOW_UP = "Q7xSystemx7Q", "Q7xAgainx7Q"
_INSTRUCTED: Message = {"role": "system", "content": _SYSTEM}
_TWO_TURNS = [ASKED, ANSWERED, {"role": "user", "content": _FOLLOW_UP}]
_USUAL_CONTEXT = 4096
_SET_BY_LLAMA_SERVER = {"date_string": "today", "datetime": "now", "enable_thinking": True}


class GgufPrompts(Frozen):
    tokenizer: Path
    options: dict[str, JsonValue]
    """`model.template_options`."""
    kind: str
    """Of the model's rows."""

    @classmethod
    def of(cls, model: Model) -> Self:
        options = model.recipe.model.template_options
        return cls(tokenizer=model.tokenizer.path, options=options, kind=model.form.kind)

    @property
    def profile(self) -> Profile:
        return Profile.read(self.tokenizer)

    @property
    def is_templated(self) -> bool:
        return bool(self.profile.chat_template) and self.kind not in UNTEMPLATED_KINDS

    @property
    def first_ids(self) -> list[int]:
        """What llama.cpp is to put before a prompt. A template writes any BOS itself."""
        return [] if self.is_templated else list(self.profile.first_ids)

    @property
    def ends(self) -> list[int]:
        return end_ids(self.tokenizer)

    @property
    def bos(self) -> int:
        named = self.profile.named_tokens
        token = named.get("bos_token", named["eos_token"])
        return (self.first_ids or [load_tokenizer(self.tokenizer).token_to_id(token) or 0])[0]

    def render(self, messages: list[Message]) -> str:
        """The prompt that the model was trained to answer. Raises `Unusable` if it has none."""
        if self.is_templated:
            template = ChatTemplate(self.profile, "the model", self.options)
            return template.render(messages, add_generation_prompt=True)
        if len(messages) > 1:
            raise Unusable("without a chat template, it takes one turn")
        return messages[0]["content"] + separator_for(self.kind)

    def sample(self) -> str:
        return self.render([ASKED])

    def conversations(self) -> list[tuple[list[Message], str]]:
        """A few that it takes, each with its prompt."""
        found = []
        for messages in ([ASKED], [_INSTRUCTED, ASKED], _TWO_TURNS, [_INSTRUCTED, *_TWO_TURNS]):
            with suppress(Unusable):
                found.append((messages, self.render(messages)))
        return found

    def jinja(self) -> str:
        """The chat template, with the variables and the date that it was trained with. Without
        one, llama.cpp would wrap a prompt in ChatML."""
        profile = self.profile
        if not self.is_templated:
            return f"{{{{ messages[-1].content }}}}{{{{ {_quoted(separator_for(self.kind))} }}}}"
        source = profile.chat_template or ""
        named = {name: it for name, it in profile.named_tokens.items() if name in source}
        given = load_tokenizer(self.tokenizer).id_to_token
        known = {"bos_token": given(self.bos), "eos_token": given(self.ends[0])}
        variables = {name: it for name, it in named.items() if known.get(name) != it} | self.options
        lines = [f"{{%- set {name} = {_quoted(value)} %}}" for name, value in variables.items()]
        for name, value in _SET_BY_LLAMA_SERVER.items():
            if self.but(options={name: value} | self.options).sample() != self.sample():
                lines.append(f"{{%- set {name} = undefined_in_training %}}")
        if dates := dates_in(source):
            macro = f"{{{{- {_quoted(dates)}[form] -}}}}"
            lines.append(f"{{%- macro strftime_now(form) %}}{macro}{{%- endmacro %}}")
        # A line break after a tag is dropped, so the template's own first one must not follow ours.
        return "".join(lines) + "\n" * bool(lines) + source

    def modelfile(self, file: str, longest: int | None) -> str:
        """Ollama would guess a template, sample at 0.8, penalize repeats, and cut a long prompt."""
        context = max(longest or 0, _USUAL_CONTEXT)
        parameters: list[tuple[str, object]] = [("temperature", 0), ("repeat_penalty", 1)]
        parameters.append(("num_ctx", min(context, self.profile.max_length or context)))
        token = load_tokenizer(self.tokenizer).id_to_token
        parameters += [("stop", f'"{token(each)}"') for each in self.ends]
        lines = [f"FROM ./{file}", f'TEMPLATE """{self._go_template()}"""']
        return "\n".join([*lines, *(f"PARAMETER {name} {it}" for name, it in parameters), ""])

    def _go_template(self) -> str:
        """Ollama's templates are in Go's language. This one is made of the texts that the trained
        template puts around a conversation's parts."""
        prompts = {
            (len(messages) > 2, messages[0] == _INSTRUCTED): prompt
            for messages, prompt in self.conversations()
        }
        opening, _, closing = prompts[False, False].partition(QUESTION)
        start, last = _go(opening), ""
        if _SYSTEM in (instructed := prompts.get((False, True), "").partition(QUESTION)[0]):
            before, _, after = instructed.partition(_SYSTEM)
            if _SYSTEM in prompts.get((True, True), "").partition(ANSWER)[2]:  # As Mistral's does.
                system = f"{_go(before.removeprefix(opening))}{{{{ $.System }}}}{_go(after)}"
                is_last = "(eq (len (slice $.Messages $i)) 1)"
                last = f"{{{{ if and $.System {is_last} }}}}{system}{{{{ end }}}}"
            else:
                system = f"{_go(before)}{{{{ .System }}}}{_go(after)}"
                start = f"{{{{ if .System }}}}{system}{{{{ else }}}}{start}{{{{ end }}}}"
        between = prompts.get((True, False), "").partition(QUESTION)[2].partition(_FOLLOW_UP)[0]
        before, _, after = between.partition(ANSWER)
        turns = (
            f'{{{{ if eq .Role "user" }}}}{last}{{{{ .Content }}}}'
            f'{{{{ else if eq .Role "assistant" }}}}{_go(before or closing)}{{{{ .Content }}}}'
            f"{_go(after)}{{{{ end }}}}"
        )
        return f"{start}{{{{ range $i, $_ := .Messages }}}}{turns}{{{{ end }}}}{_go(closing)}"


def _quoted(value: object) -> str:
    """As Jinja reads it."""
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _go(text: str) -> str:
    """As a string of Go's, so that no brace or quote in it is read as code."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""
