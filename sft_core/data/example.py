"""`Example`: the one form that every row is converted to, whatever format it came in."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import xxhash
from pydantic import Field

from sft_core.base.first_error import CLEAN
from sft_core.base.frozen import Frozen
from sft_core.data.steps import split_steps

Message = dict[str, Any]
"""An OpenAI-style turn: `role`, `content`, and perhaps `reasoning` and `tool_calls`."""

SOLUTION_HEADING = "## Proposed Solution:"
QUESTION_HEADING = "## Question:"
NEXT_TURN = "\u2029"
"""What separates the user's turns in a question. It is white space, so no hash depends on it."""

_HEADING = r"(?im)(?:^|(?<=[.?!] )|\u2029)[ #*]*(?:[\w'’]+ ){{0,2}}(?:{0})[ *]*(?::|$)|<(?:{0})>"
_QUESTION, _SOLUTION, _ANSWER = (
    re.compile(_HEADING.format(names))
    for names in ("question|problem", "solution", "solution|answer|response")
)


class Alternative(NamedTuple):
    """A step that was rated in the place of one of a solution's own."""

    place: int
    text: str
    label: int


class Example(Frozen):
    kind: Literal["pair", "instruction", "conversation", "graded", "statement", "text"]
    messages: list[Message] = Field(default_factory=list)  # A default is copied, which is slow.
    """Ends with an assistant's turn. A graded row has none until its prompt is rendered."""
    tools: list[dict[str, Any]] | None = None
    fields: dict[str, Any] = Field(default_factory=dict)
    """For a graded row, the prompt template's variables: its question, solution and the like."""
    choices: list[str] = Field(default_factory=list)
    """How the answer begins under each label."""
    label: int | None = None
    group: str
    """Rows of one group stay on one side of the split, and near each other in training."""
    template_options: dict[str, Any] = Field(default_factory=dict)
    """The row's own variables for the chat template."""
    final_answer: str | None = None
    """The answer that a graded solution arrives at, if the row has a column for it."""
    rejected: list[Message] = Field(default_factory=list)
    """For a preference pair, the turns of the worse answer. `messages` ends with the better."""
    prompt_turns: int = 0
    """For a preference pair, how many of `messages` come before either answer."""
    steps: list[str] = Field(default_factory=list)
    """A graded row's solution, if it has been split."""
    first_error: int | None = None
    """The place of the first wrong one, or `CLEAN`. None if only the solution has a label."""
    alternatives: list[Alternative] = Field(default_factory=list)
    answer_is_right: bool | None = None
    """Whether its final answer is right, whatever its steps are, if the row says."""
    critique: str = ""
    """What a critic is to write before its verdict."""

    def in_steps(self, separator: str | None) -> "Example":
        """With its solution split, unless it is already. With None, as a solution that is not."""
        if self.kind != "graded" or (self.steps and separator):
            return self
        return self.but(steps=split_steps(self.fields["solution"], separator) if separator else [])

    def branches(self) -> list["Example"]:
        """For each alternative, the solution that ends in it."""
        return [
            self.but(
                steps=[*self.steps[:place], text],
                first_error=CLEAN if label else place,
                label=label,
                alternatives=[],
            )
            for place, text, label in self.alternatives
        ]

    def answers(self) -> tuple["Example", "Example"]:
        """A preference pair as two chat rows: the chosen one, and the rejected one."""
        chosen = self.but(rejected=[], prompt_turns=0)
        return chosen, chosen.but(messages=[*self.messages[: self.prompt_turns], *self.rejected])

    def as_json(self) -> str:
        return self.but(group="").model_dump_json(exclude_defaults=True)

    def question(self) -> str:
        return question_in(self.fields, self.messages, self.label is not None)

    def identity(self) -> int:
        """The row's id: a hash of its content or, if it has a label, of its input alone. Training
        is keyed by bytes that include it, so any change to it costs every user a retraining."""
        messages = [
            {key: value for key, value in with_think_tags(message).items() if key != "loss"}
            for message in self.messages
        ]
        if self.label is None:
            return stable_hash(self.but(messages=messages, template_options={}).as_json())
        choices = self.choices if self.kind == "statement" else None
        return stable_hash([messages[:-1], self.fields, choices, *self.steps])


def question_in(fields: dict[str, Any], messages: list[Message], is_verdict: bool) -> str:
    """What a row asks: a graded row's question, else what the user says, else its whole text.
    From a finished verifier prompt, such as VeriThinker's, it is the part under its heading."""
    if "question" in fields:
        return fields["question"]
    asked = NEXT_TURN.join(each["content"] for each in messages if each["role"] == "user")
    before = asked.rpartition(SOLUTION_HEADING)[0]
    if before:
        return before.partition(QUESTION_HEADING)[2] or before
    return (is_verdict and _before_solution(asked)) or asked or messages[-1]["content"]


def _before_solution(prompt: str) -> str:
    """In a verifier prompt of another make, what comes before a heading such as `Student's answer:`
    that follows one such as `Problem:`, or else before a `Solution:` that follows some number."""
    questions = reversed(list(_QUESTION.finditer(prompt)))
    headings = [found for each in questions if (found := _ANSWER.search(prompt, each.end()))]
    if not headings and (number := re.search(r"\d", prompt)):
        headings = list(_SOLUTION.finditer(prompt, number.end()))[-1:]
    if headings and prompt[headings[0].end() :].strip():
        return prompt[: headings[0].start()]
    return ""


def question_hash(question: str) -> int:
    return xxhash.xxh3_64_intdigest(" ".join(question.split()).encode())


def exchange(prompt: str, response: str, system: str = "") -> list[Message]:
    opening = [{"role": "system", "content": system}] if system.strip() else []
    return [
        *opening,
        {"role": "user", "content": prompt},
        {"role": "assistant", "content": response},
    ]


def verdicts_of(responses: Sequence[str]) -> list[str]:
    """The word that each response starts with."""
    return [response.split()[0].rstrip(",.:;!") for response in responses]


def with_think_tags(message: Message) -> Message:
    """The turn with its reasoning written into its text."""
    if "reasoning" not in message:
        return message
    text = f"<think>\n{message['reasoning']}\n</think>\n\n{message['content']}"
    return {key: value for key, value in message.items() if key != "reasoning"} | {"content": text}


def is_context_only(message: Message) -> bool:
    """Whether the row says that this turn is to carry no loss."""
    return message.get("weight") == 0 or message.get("loss") is False


def stable_hash(value: object) -> int:
    """The hash that decides the split. Changing it would move held-out rows into training."""
    return xxhash.xxh3_64_intdigest(json.dumps(value, sort_keys=True).encode(), seed=42)
