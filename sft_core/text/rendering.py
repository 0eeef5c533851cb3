"""From an example to the exact text that the model sees, with the spans that it should write."""

from collections.abc import Sequence

from sft_core.data.example import Example, Message, exchange
from sft_core.data.prompt_template import render_prompt
from sft_core.errors import BadInput, Unusable
from sft_core.frozen import Frozen
from sft_core.text.chat_template import ChatTemplate, Tools
from sft_core.text.control_tokens import ControlTokens
from sft_core.text.profile import Profile

Span = tuple[int, int]


class TemplateSettings(Frozen):
    prompt_template: str
    responses: tuple[str, str]
    allow_control_tokens: bool


class Passage(Frozen):
    text: str
    responses: list[Span]
    """The text before each one is exactly the prompt that it gets at inference."""


class Rendered(Frozen):
    passages: list[Passage]
    """One, unless the template rewrites a turn once another follows it."""
    choices: list[str] = []
    """What follows the last prompt under each label."""
    templated: bool


class Renderer:
    def __init__(self, settings: TemplateSettings, profile: Profile, model_name: str) -> None:
        self._settings = settings
        self._model_name = model_name
        self._template = ChatTemplate(profile, model_name) if profile.chat_template else None
        self._eos = profile.named_tokens["eos_token"]
        self.end_token = self._template.end_token if self._template else self._eos
        self._control = ControlTokens(profile, self.end_token)

    def render(self, example: Example) -> Rendered:
        messages, choices = example.messages, example.choices
        if example.kind == "graded":
            prompt = render_prompt(self._settings.prompt_template, example.fields)
            messages = exchange(prompt, self._settings.responses[example.label or 0])
            choices = verdicts_of(self._settings.responses)
        messages = list(map(self._without_ending, messages))
        if not self._settings.allow_control_tokens:
            self._control.refuse(messages, example.tools, choices)

        templated = self._template is not None and example.kind != "statement"
        if self._template and templated:
            passages = _conversation(self._template, messages, example.tools)
        else:
            passages = [self._joined(example, messages)]
        if example.label is not None:
            # Whatever the template puts before the verdict, it would put before the other one.
            response = passages[-1].text[passages[-1].responses[-1][0] :]
            lead = response[: max(response.find(choices[example.label]), 0)]
            choices = [lead + choice for choice in choices]
        return Rendered(passages=passages, choices=choices, templated=templated)

    def _without_ending(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        content = self._control.without_ending(message["content"])
        if not content.strip() and "tool_calls" not in message:
            raise Unusable("the response is empty")
        return message | {"content": content}

    def _joined(self, example: Example, messages: list[Message]) -> Passage:
        if example.kind == "conversation":
            raise BadInput(
                f"The rows are conversations, but {self._model_name} has no chat template. "
                "Name a Jinja file: --set model.chat_template=FILE"
            )
        prompt = "\n\n".join(message["content"] for message in messages[:-1])
        # A pair or a statement carries its own markers and spacing; our own prompts do not.
        prompt += "" if example.kind in ("pair", "statement") else "\n\n"
        text = prompt + messages[-1]["content"] + self._eos
        return Passage(text=text, responses=[(len(prompt), len(text))])


def verdicts_of(responses: Sequence[str]) -> list[str]:
    return [response.split()[0].rstrip(",.:;!") for response in responses]


def _conversation(template: ChatTemplate, messages: list[Message], tools: Tools) -> list[Passage]:
    passages: list[Passage] = []
    for index, turn in enumerate(messages):
        if turn["role"] != "assistant" or turn.get("weight") == 0:
            continue
        prompt = template.prompt(messages[:index], tools)
        text = prompt + template.response(prompt, messages[:index], turn, tools)
        continues = passages and prompt.startswith(passages[-1].text)
        earlier = passages.pop().responses if continues else []
        passages.append(Passage(text=text, responses=[*earlier, (len(prompt), len(text))]))
    if not passages:
        raise Unusable("every assistant turn has weight 0")
    return passages
