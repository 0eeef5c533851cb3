"""The `data` section of a recipe."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from sft_core.base.frozen import Frozen
from sft_core.config.settings.types import Count, Encoding, Name, Names, Number, Values, listed

Role = Literal[
    "prompt", "response", "question", "solution", "label", "statement", "choices", "messages",
    "tools", "text",
]  # fmt: skip
FileFormat = Literal["jsonl", "json", "csv", "tsv", "parquet", "arrow"]
Balance = Literal["none", "train", "both"]
TrainOn = Literal["all", "response", "choice"]
TooLong = Literal["drop", "cut"]


VERIFIER_PROMPT = """\
## Instruction:
Check the proposed solution to the question below. Go through every step, and say whether \
all of them are correct.

## Question:
{{ question }}

## Proposed Solution:
{{ solution }}"""


class Splits(Frozen):
    train: Name | None = None
    """The split, or path, to train on. By default `train`, or all that has no split's name."""
    validation: Name | None = None
    """The split, or path, to hold out. By default `validation`, where the source has one."""


class SourceSettings(Frozen):
    """Where rows are. The training data, a named set and the reasoning problems all say it so."""

    path: Annotated[Names, Field(min_length=1)]
    """A Hub dataset, file, folder, glob or fsspec URL, or a list of them."""
    revision: Name | None = None
    """A branch, tag or commit of a Hub dataset."""
    config: Name | None = None
    """Which configuration of a Hub dataset."""
    format: FileFormat | None = None
    """The files' format, where their names do not tell."""
    encoding: Encoding = "utf-8"
    """The encoding of text files."""


class DataSettings(SourceSettings):
    splits: Splits = Splits()
    columns: dict[Role, Name] = {}
    """The column that plays each role, where it is not named after it."""
    where: dict[Name, Values] = {}
    """Keep only rows whose column has one of these values."""
    verdict: bool = False
    """Every response starts with Yes or No, and that is the row's label."""
    prompt_template: str = VERIFIER_PROMPT
    """Jinja over the roles and columns, which makes the prompt of a graded solution."""
    responses: tuple[Name, Name] = (
        "No, I think there might be some mistakes in the proposed solution.",
        "Yes, I'm sure that every step is absolutely correct.",
    )
    """The responses to a wrong and to a right solution. Their first words must differ."""
    strip_thinking: bool = False
    """Remove a solution's own think block."""
    fold_system: bool = False
    """Make each system turn the start of the next user turn, for a template that has none."""
    holdout: Annotated[Number, Field(gt=0, lt=1)] = 0.1
    """The share of groups held out, where the source has no validation split."""
    group_by: Annotated[tuple[Name, ...], BeforeValidator(lambda names: listed(names or []))] = ()
    """The columns whose rows stay on one side of the split. By default, the question."""
    balance: Balance = "none"
    """Which splits are undersampled to equal classes."""
    train_on: TrainOn = "response"
    """What the loss falls on: every token, the assistant's turns, or a choice's first token."""
    allow_control_tokens: bool = False
    """Let a row's text hold tokens such as `<|im_start|>`, with which it can forge a turn."""
    max_length: Annotated[Count, Field(gt=1)] | None = None
    """The longest row, in tokens. The model's own limit always applies."""
    too_long: TooLong = "drop"
    """What becomes of a longer row."""
    max_rejected: Annotated[Number, Field(le=1)] | None = 0.05
    """The share of any one file that may be unusable before the run fails."""
    max_rows: Count | None = None
    """The most rows to train on."""

    @field_validator("responses")
    @classmethod
    def _told_apart(cls, responses: tuple[str, str]) -> tuple[str, str]:
        if len({tuple(response.split()[:1]) for response in responses} - {()}) < 2:
            raise ValueError("should start with different words")
        return responses
