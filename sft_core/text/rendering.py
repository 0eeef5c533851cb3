"""`Renderer`: from an example to the text that the model sees, and the spans it should write."""

import json
import logging
import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue

from sft_core.base.errors import BadInput, Unusable
from sft_core.base.first_error import CLEAN
from sft_core.base.frozen import Frozen
from sft_core.config.settings import Recipe
from sft_core.config.settings.types import omitted_if
from sft_core.data.example import Example, Message, is_context_only, with_think_tags
from sft_core.data.reasoning import CLOSE_THINK, OPEN_THINK
from sft_core.data.steps import MAX_STEPS
from sft_core.data.tables import Row, SetAside
from sft_core.objectives import judges_steps, objective_for_example
from sft_core.text import exclusions
from sft_core.text.chat_template import Tools, variables_read_by
from sft_core.text.exclusions import Span
from sft_core.text.profile import Profile
from sft_core.text.turns import FOLD_ADVICE, SystemTurnLeftOut, TurnWriter, check_complete

log = logging.getLogger(__name__)

# Data that was made for, or by, another model often ends with that model's token.
_OTHER_ENDINGS = (
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>",
    "<eos>", "</s>", "<｜end▁of▁sentence｜>",
)  # fmt: skip

UNTEMPLATED_KINDS = ("statement", "text")
"""Rows that never go through a chat template. Each is read from the column of its kind's name."""


class OverLong(Unusable):
    """A row is over a limit on its length. As a completion, it earns a reward of 0."""


class TemplateSettings(Frozen):
    objective: str | None = None
    prompt_template: str
    responses: tuple[str, str]
    allow_control_tokens: bool
    fold_system: Literal[True] | None = None
    template_options: dict[str, JsonValue] | None = None
    error_weight: int | None = None
    """Set for a step verifier."""
    rows_text_only: Literal[True] | None = None
    """For comparing models: none of the template's own text carries a loss. In a preference pair
    it is the prompt that carries none, as the two answers are compared whole."""

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        return cls(
            objective=recipe.objective,
            prompt_template=recipe.data.prompt_template,
            responses=recipe.data.responses,
            allow_control_tokens=recipe.data.allow_control_tokens,
            fold_system=recipe.data.fold_system or None,
            template_options=recipe.model.template_options or None,
            error_weight=recipe.data.error_weight if judges_steps(recipe) else None,
        )


class Passage(Frozen):
    """A rendered text, with the character spans of the responses in it."""

    text: str
    responses: list[Span]
    """The text before each response is exactly the prompt that it gets at inference."""
    excluded: list[Span] = Field(default_factory=list)
    """Spans that carry no loss, whatever `data.train_on` says."""
    weight: Annotated[int, omitted_if(1)] = 1
    """How many times the loss counts its last response."""


class StepPassages(Frozen):
    """What a solution that is judged step by step has besides its labelled steps."""

    whole: list[Passage] = []
    """To score it: all its steps, each taken for right. Empty if the row's own passages do that."""
    alternatives: list[Passage] = []
    """To train on: one for each."""


class Rendered(Frozen):
    """One row as text."""

    passages: list[Passage]
    """There is only one, unless the template rewrites a turn once another follows it."""
    choices: list[str] = []
    """What follows the last prompt under each label."""
    templated: bool
    rejected: Annotated[list[Passage], omitted_if([])] = Field(default_factory=list)
    """For a preference pair, the same with its other answer."""
    steps: Annotated[StepPassages | None, omitted_if(None)] = None
    """Set if each response is a verdict on a step."""


class Renderer:
    def __init__(self, settings: TemplateSettings, profile: Profile, model_name: str) -> None:
        self._settings, self._profile, self._model_name = settings, profile, model_name
        self._eos = profile.named_tokens["eos_token"]
        self._writer = lru_cache(maxsize=64)(self._new_writer)
        ends = self._writer("{}").ends if profile.chat_template else None
        self._control = ControlTokens(profile, ends.of_answer if ends else self._eos)

    def render(self, example: Example) -> Rendered:
        if self._settings.error_weight:
            return self._by_step(example, self._settings.error_weight)
        if not example.rejected:
            return self._render(example, bare=bool(self._settings.rows_text_only))
        chosen, rejected = (self._answer(each, example.prompt_turns) for each in example.answers())
        return chosen.but(rejected=rejected.passages)

    def _by_step(self, example: Example, error_weight: int) -> Rendered:
        if len(example.steps) > MAX_STEPS:
            size = f"{len(example.steps):,}, and the limit is {MAX_STEPS}"
            raise OverLong(f"the solution has too many steps: {size}")
        own = self._render(example)
        if self._settings.rows_text_only:
            whole = None if example.label else self._render(example.but(label=1, first_error=CLEAN))
            return own.but(steps=StepPassages(whole=whole.passages if whole else []))

        def weighed(passage: Passage, label: int | None) -> Passage:
            return passage if label else passage.but(weight=error_weight)

        others = [
            weighed(self._render(each, last_only=True).passages[-1], each.label)
            for each in example.branches()
        ]
        passages = [*own.passages[:-1], weighed(own.passages[-1], example.label)]
        return own.but(passages=passages, steps=StepPassages(alternatives=others))

    def _answer(self, example: Example, prompt_turns: int) -> Rendered:
        """One half of a preference pair."""
        if not self._settings.rows_text_only:
            return self._render(example)
        prompt = [turn | {"weight": 0} for turn in example.messages[:prompt_turns]]
        whole = self._render(example.but(messages=prompt + example.messages[prompt_turns:]))
        passages = [each.but(excluded=[(0, each.responses[0][0])]) for each in whole.passages]
        return whole.but(passages=passages)

    def _render(self, example: Example, bare: bool = False, last_only: bool = False) -> Rendered:
        """With `bare`, only the row's own text carries a loss. With `last_only`, only its last
        response does."""
        settings = self._settings
        objective = objective_for_example(settings.objective, example)
        example = objective.render(example, settings.prompt_template, settings.responses)
        messages, choices = list(map(self._without_ending, example.messages)), example.choices
        if not settings.allow_control_tokens:
            self._control.check_absent(example, messages, choices)

        templated = bool(self._profile.chat_template) and example.kind not in UNTEMPLATED_KINDS
        if last_only:
            messages = [each | {"weight": 0} for each in messages[:-1]] + messages[-1:]
        if templated:
            passages = self._templated(example, messages, bare)
        else:
            passages = [self._untemplated(example, messages)]
        if example.label is not None and choices:
            # Whatever the template puts before the verdict, it would put before the other one.
            response = passages[-1].text[passages[-1].responses[-1][0] :]
            lead = response[: max(response.find(choices[example.label]), 0)]
            choices = [lead + choice for choice in choices]
        return Rendered(passages=passages, choices=choices, templated=templated)

    def render_row(self, row: Row | SetAside) -> Row | SetAside:
        """The row with a `Rendered` as its body, or the reason that it cannot have one."""
        if isinstance(row, SetAside):
            return row
        try:
            rendered = self.render(row.example)
        except Unusable as reason:
            return SetAside(row.source, row.row, row.line, str(reason), row.label, row.member)
        return row._replace(body=rendered.model_dump_json())

    def _new_writer(self, row_options_json: str) -> TurnWriter:
        options = (self._settings.template_options or {}) | json.loads(row_options_json)
        return TurnWriter(self._profile, self._model_name, options)

    def _without_ending(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        message = message | {"content": self._control.without_ending(message["content"])}
        if not with_think_tags(message)["content"].strip() and "tool_calls" not in message:
            raise Unusable("the response is empty")
        return message

    def _untemplated(self, example: Example, messages: list[Message]) -> Passage:
        if example.kind == "conversation":
            raise BadInput(
                f"The rows are conversations, but {self._model_name} has no chat template. "
                "Name a Jinja file: --set model.chat_template=FILE"
            )
        if self._settings.error_weight:
            return self._untemplated_steps(messages)
        prompt = "\n\n".join(message["content"] for message in messages[:-1])
        prompt += separator_for(example.kind)
        text = prompt + messages[-1]["content"] + self._eos
        return Passage(text=text, responses=[(len(prompt), len(text))])

    def _untemplated_steps(self, messages: list[Message]) -> Passage:
        text, responses = "", []
        for step, verdict in zip(messages[::2], messages[1::2], strict=True):
            start = len(text := text + step["content"] + separator_for("graded"))
            text += verdict["content"] + self._eos
            responses += [] if is_context_only(verdict) else [(start, len(text))]
        return Passage(text=text, responses=responses)

    def _templated(self, example: Example, messages: list[Message], bare: bool) -> list[Passage]:
        options = example.template_options
        try:
            writer = self._writer(json.dumps(options) if options else "{}")
        except BadInput as error:
            raise Unusable(f"the row's chat_template_kwargs do not work: {error}") from None
        if self._settings.fold_system:
            return self._passages(writer, example, _folded(messages), bare)
        try:
            return self._passages(writer, example, messages, bare)
        except SystemTurnLeftOut:
            raise
        except Unusable as reason:
            if not self._folding_helps(writer, example, messages):
                raise
            raise Unusable(f"{reason} {FOLD_ADVICE}") from None

    def _folding_helps(self, writer: TurnWriter, example: Example, messages: list[Message]) -> bool:
        try:
            folded = _folded(messages)
            return folded != messages and bool(self._passages(writer, example, folded))
        except Unusable:
            return False

    def _passages(
        self, writer: TurnWriter, example: Example, messages: list[Message], bare: bool = False
    ) -> list[Passage]:
        tools, trained = example.tools, _trained_turns(example, messages)
        check_complete(writer, messages, tools, trained)
        passages, by_step = list[Passage](), bool(self._settings.error_weight)
        for index in trained:
            history, turn = messages[:index], messages[index]
            is_verdict = example.label is not None and (by_step or turn is messages[-1])
            write = writer.verdict if is_verdict and "tool_calls" not in turn else writer.response
            prompt = writer.prompt(history, tools)
            text = prompt + write(prompt, history, turn, tools)
            continues = passages and prompt.startswith(passages[-1].text)
            earlier = passages.pop().responses if continues else []
            passages.append(Passage(text=text, responses=[*earlier, (len(prompt), len(text))]))
        if by_step:  # No prompt is ever trained.
            return passages
        if bare and example.label is None:
            return _without_template_text(writer, passages, messages, tools, trained)
        return _without_context(writer, passages, messages[: trained[-1]], tools)


class ControlTokens:
    """The tokens that structure a conversation, and so have no place in a row's own text."""

    def __init__(self, profile: Profile, end_token: str) -> None:
        # R1's <｜User｜> and Qwen's <tool_response> mark turns, yet are not flagged as special.
        in_template = [t for t in profile.added_tokens if t in (profile.chat_template or "")]
        tokens = {*profile.special_tokens, *in_template} - {OPEN_THINK, CLOSE_THINK}
        longest_first = sorted(filter(str.strip, tokens), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))
        self._endings = (end_token, profile.named_tokens["eos_token"], *_OTHER_ENDINGS)

    def without_ending(self, response: str) -> str:
        while (trimmed := response.rstrip()).endswith(self._endings):
            ending = next(ending for ending in self._endings if trimmed.endswith(ending))
            if ending == "</s>" and "<s>" in trimmed[1:]:
                break  # HTML's strikethrough
            response = trimmed.removesuffix(ending)
        return response

    def first_in(self, text: str) -> str | None:
        return found[0] if (found := self._pattern.search(text)) else None

    def check_absent(self, example: Example, messages: list[Message], choices: list[str]) -> None:
        texts = [message["content"] for message in messages] + choices
        structures = [message for message in messages if len(message) > 2] + (example.tools or [])
        structures += [example.template_options] if example.template_options else []
        for text in (*texts, json.dumps(structures, ensure_ascii=False) if structures else ""):
            if found := self.first_in(text):
                raise Unusable(
                    f"the text holds a control token: {found} "
                    "(data.allow_control_tokens lets it through)"
                )


def separator_for(kind: str) -> str:
    """What follows a prompt where no chat template is used. A pair, a statement or a text carries
    its own markers and spacing; our own prompts do not."""
    return "" if kind in ("pair", *UNTEMPLATED_KINDS) else "\n\n"


def check_options(options: Mapping[str, JsonValue], profile: Profile) -> None:
    """Refuse an option whose name is near one that the template reads, as it was meant to do that
    one's job. Any other may be for another model, such as the one that `--demo` replaces."""
    read = variables_read_by(profile) if options else set()
    for name in sorted(options.keys() - read):
        if near := get_close_matches(name, read - options.keys()):
            raise BadInput(
                f"model.template_options.{name}: the chat template does not read it, but it does "
                f"read {', '.join(near)}. Correct the name, or remove the option."
            )
        log.warning("model.template_options.%s does nothing: no chat template reads it", name)


def _trained_turns(example: Example, messages: list[Message]) -> list[int]:
    """The indexes of the assistant turns to train on. An opening greeting is only context."""
    trained = [
        index
        for index, turn in enumerate(messages)
        if index and turn["role"] == "assistant" and not is_context_only(turn)
    ]
    if not trained:
        raise Unusable("every assistant turn has weight 0")
    if example.label is not None and trained[-1] != len(messages) - 1:
        raise Unusable("the verdict has weight 0")
    return trained


def _folded(messages: list[Message]) -> list[Message]:
    """Merge each system turn into the user turn after it, or else make it a user turn."""
    folded: list[Message] = []
    follows_system = False
    for message in messages:
        turn = message | {"role": "user"} if message["role"] == "system" else message
        if follows_system and turn["role"] == "user":
            turn = turn | {"content": f"{folded.pop()['content']}\n\n{turn['content']}"}
        folded.append(turn)
        follows_system = message["role"] == "system"
    return folded


def _without_context(
    writer: TurnWriter, passages: list[Passage], history: list[Message], tools: Tools
) -> list[Passage]:
    """Exclude context-only turns from the last passage, the only one whose prompt is trained."""
    if not any(map(is_context_only, history)):
        return passages
    *earlier, last = passages
    spans = exclusions.context_only(writer, history, tools, last.text[: last.responses[-1][0]])
    kept = [*exclusions.outside(spans, len(last.text)), *last.responses]
    return [*earlier, last.but(excluded=exclusions.outside(kept, len(last.text)))]


def _without_template_text(
    writer: TurnWriter,
    passages: list[Passage],
    messages: list[Message],
    tools: Tools,
    trained: list[int],
) -> list[Passage]:
    """Exclude all but the row's own texts. Each counts once, however many passages repeat it."""
    turns, bare = (messages[index] for index in trained), []
    for passage in passages:
        text, kept = passage.text, []
        for response in passage.responses:
            kept += exclusions.texts_of_turn(writer, next(turns), text, response)
        if passage is passages[-1]:
            prompt = text[: passage.responses[-1][0]]
            kept += exclusions.texts_of_others(writer, messages[: trained[-1]], tools, prompt)
        bare.append(passage.but(excluded=exclusions.outside(kept, len(text))))
    return bare
