"""The `data` section of a recipe: its sources, and the `sample` section that each may have."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from sft_core.base.frozen import Described
from sft_core.config.settings.types import (
    Count,
    Encoding,
    Endpoint,
    Expression,
    Identifier,
    Name,
    Names,
    Number,
    Positive,
    Values,
    Variable,
    Whole,
    listed,
    omitted_if,
    without_nulls,
)

Keep = Literal["mixed", "all", "right", "pairs"]
Api = Literal["completions", "chat"]
GraderKind = Literal["answer", "function", "tests", "judge", "none"]
Role = Literal[
    "prompt", "response", "question", "solution", "label", "statement", "choices", "messages",
    "tools", "text", "answer", "final_answer", "generator", "chosen", "rejected", "tests",
    "steps", "step_labels", "first_error", "final_answer_correct", "critique",
]  # fmt: skip
FileFormat = Literal["jsonl", "json", "csv", "tsv", "parquet", "arrow", "xlsx"]
Balance = Literal["none", "train", "both"]
TrainOn = Literal["all", "response", "choice"]
TooLong = Literal["drop", "cut"]
FirstStep = Annotated[Annotated[Whole, Field(le=1)] | None, omitted_if(None)]

CHAMPION_OF = "champion:"
CRITIQUES = "data.critiques"
_BLANK_LINE, _ERROR_WEIGHT = "\n\n", 3
BOX_THE_ANSWER = "\nPlease reason step by step, and put your final answer within \\boxed{}."
VERIFIER_PROMPT = """\
## Instruction:
Check the proposed solution to the question below. Go through every step, and say whether \
all of them are correct.

## Question:
{{ question }}

## Proposed Solution:
{{ solution }}"""

JUDGE_PROMPT = """\
Is this solution to the question correct?

## Question:
{{ question }}

## Solution:
{{ solution }}"""

_NAMED_GRADERS: tuple[GraderKind, ...] = ("answer", "tests", "judge", "none")


class JudgeSettings(Described):
    endpoint: Endpoint
    """The URL of an OpenAI-compatible chat API."""
    model: Name
    """What that server calls the judge."""
    prompt: str = JUDGE_PROMPT
    """A Jinja template over `question`, `solution` and any column. Yes must mean a good one."""
    max_tokens: Count = 4096
    """The maximum length of a reply, with its reasoning."""
    key_env: Variable = None
    """The environment variable with its key. By default, `SFT_JUDGE_KEY`."""


class GraderLimits(Described):
    seconds: Positive = 10
    """The time that `tests`, or your function, may take for one solution."""
    megabytes: Annotated[Count, Field(ge=64)] = 2048
    """The memory that `tests` may take for one solution."""


class SampleSettings(Described):
    models: Annotated[Names, Field(min_length=1)]
    """The generators, which write the solutions: Hub ids, folders, `champion:RECIPE` or names."""
    samples: Count = 8
    """The number of solutions that each generator writes for each problem."""
    max_problems: Count | None = None
    """The maximum number of problems to solve. They are a stable choice as the data grows."""
    keep: Keep = "mixed"
    """Problems with right and wrong solutions, all, the right ones as chat rows, or pairs."""
    grader: Annotated[Name, omitted_if("answer")] = "answer"
    """What grades a solution: `answer`, `FILE.py:FUNCTION`, `tests`, `judge` or `none`."""
    judge: Annotated[JudgeSettings | None, omitted_if(None)] = None
    limits: Annotated[GraderLimits, omitted_if(GraderLimits())] = GraderLimits()
    per_problem: Count | None = None
    """The most training rows that one problem may give. Right and wrong ones take turns."""
    system: str = ""
    """The generators' system prompt."""
    instruction: str = BOX_THE_ANSWER
    """The text to append to each question. With any grader but `answer`, the default is none."""
    prefill: str = ""
    """Text that each solution begins with, and that the generator continues."""
    temperature: Number = 1.0
    """The sampling temperature. With 0, decoding is greedy."""
    top_p: Annotated[Positive, Field(le=1)] = 0.95
    """The probability mass that nucleus sampling draws from."""
    top_k: Whole | None = None
    """Draw only from this many of the likeliest tokens."""
    max_tokens: Count = 16384
    """The maximum length of a solution, in tokens. A longer one is cut off, and not trained on."""
    stop: Names = ()
    """The strings at which a solution ends. They are not part of it."""
    seed: Whole = 0
    """The seed of the samples. Another one makes them all again."""
    serve: Name | None = None
    """A command that starts an OpenAI-compatible server. It may use {model}, {port} and {gpus}."""
    endpoint: Endpoint | None = None
    """The URL of a running OpenAI-compatible server, which is asked for each model by its name."""
    api: Annotated[Api, omitted_if("completions")] = "completions"
    """Which API of the server to ask. With `chat`, an endpoint's models may have any names."""
    key_env: Variable = None
    """The environment variable with the endpoint's key. By default, `SFT_ENDPOINT_KEY`."""

    @property
    def grader_kind(self) -> GraderKind:
        return next((each for each in _NAMED_GRADERS if each == self.grader), "function")

    def is_remote(self, model: str) -> bool:
        """Whether nothing is known of this generator but the name that its server has for it."""
        is_ours = model.startswith(CHAMPION_OF) or (model.startswith("/") and Path(model).is_dir())
        return self.api == "chat" and bool(self.endpoint) and not is_ours

    @field_validator("grader")
    @classmethod
    def _is_a_grader(cls, grader: str) -> str:
        file, _, function = grader.rpartition(":")
        if grader in _NAMED_GRADERS or (file.endswith(".py") and function.isidentifier()):
            return grader
        raise ValueError(f"should be FILE.py:FUNCTION, or one of {', '.join(_NAMED_GRADERS)}")

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_grader(cls, own: Any) -> Any:
        """Only `answer` needs a box. With `none`, every sample is kept as a right one would be."""
        if not isinstance(own, dict) or own.get("grader", "answer") == "answer":
            return own
        keeps_all = own["grader"] == "none" and own.get("keep", "all") in ("mixed", "all")
        return {"instruction": ""} | own | ({"keep": "right"} if keeps_all else {})


Sample = Annotated[SampleSettings | None, omitted_if(None)]


class CritiqueSettings(SampleSettings):
    """The keys of `sample`, for teachers. What is a problem there is a graded solution here."""

    samples: Count = 4
    """The number of critiques that each teacher writes of each solution."""
    instruction: str = ""
    """The text to append to the critic's own prompt, for the teachers alone."""
    max_tokens: Count = 4096
    """The maximum length of a critique, in tokens. A longer one is cut off, and not trained on."""


class Splits(Described):
    train: Name | None = None
    """The split or path to train on. By default `train`, or the files not named for a split."""
    validation: Name | None = None
    """The split or path to hold out. By default `validation`, if the source has that split."""


class SourceSettings(Described):
    """Where to read rows from, for the training data, a named set or the reasoning problems."""

    path: Annotated[Names, Field(min_length=1)]
    """The rows to read: a Hub dataset, file, folder, glob or fsspec URL, or a list of them."""
    revision: Name | None = None
    """The branch, tag or commit to read, for a Hub dataset."""
    config: Name | None = None
    """The configuration (subset) to read, for a Hub dataset, or the sheet, for a workbook."""
    format: FileFormat | None = None
    """The format of the files. By default, it is inferred from their names."""
    encoding: Encoding = "utf-8"
    """The character encoding of text files."""
    records: Name | None = None
    """A JMESPath expression that finds the rows in nested JSON, such as `*[]`."""


class PathOrSettings(SourceSettings):
    """A source that may be written as its path alone."""

    @model_validator(mode="before")
    @classmethod
    def _just_the_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | list) else value


class RowSettings(Described):
    """What the columns of a named source or set mean, where that differs from `data`."""

    columns: dict[Role, Name] | None = None
    """Maps a role to the column that holds it here. By default, `data.columns` and `data.label`."""
    label: Expression | None = None
    """A Jinja expression that gives the label of each of these rows."""
    verdict: bool | None = None
    """Whether these responses start with Yes or No. By default, `data.verdict`."""
    first_step: FirstStep = None
    """What `first_error` calls the first step here. By default, `data.first_step`."""

    def meanings(self, data: "DataSettings") -> dict[str, Any]:
        is_like_data = self.columns is None
        return {
            "columns": data.row_columns if is_like_data else self.columns,
            "label": self.label or (data.label if is_like_data and self.verdict is None else None),
            "verdict": data.verdict if self.verdict is None else self.verdict,
            "first_step": data.first_step if self.first_step is None else self.first_step,
        }


class NamedSource(RowSettings, PathOrSettings):
    """One of `data.sources`."""

    encoding: Encoding | None = None  # type: ignore[assignment]
    """The character encoding of text files. By default, `data.encoding`."""
    splits: Splits = Splits()
    where: dict[Name, Values] | None = None
    """A filter on this source's rows. By default, `data.where`."""
    max_rows: Count | None = None
    """The maximum number of this source's rows to train on, before `weight` applies."""
    weight: Annotated[Number, Field(le=1000)] = 1
    """How often each of its training rows is seen in an epoch. 0.5 is a stable half of them."""
    sample: Sample = None

    def in_place_of(self, data: "DataSettings") -> "DataSettings":
        """The `data` section as it would be if its path named this source."""
        keys = (*SourceSettings.model_fields, "splits", "where")
        own = {key: getattr(self, key) for key in keys if getattr(self, key) is not None}
        return data.but(**own, **self.meanings(data), sources={}, sample=self.sample)


class DataSettings(SourceSettings):
    path: Names = ()
    """The rows to read: a Hub dataset, file, folder, glob or fsspec URL, or a list of them."""
    sources: Annotated[dict[Identifier, NamedSource], BeforeValidator(without_nulls)] = {}
    """Several sources by name, in place of `path`. Each is a path, or settings of its own."""
    sample: Sample = None
    critiques: Annotated[CritiqueSettings | None, omitted_if(None)] = None
    splits: Splits = Splits()
    columns: dict[Role, Name] = {}
    """Maps a role to the column that holds it, if their names differ: `{prompt: instruction}`."""
    label: Expression | None = None
    """A Jinja expression over a row's columns that gives its label: `first_error == -1`."""
    where: dict[Name, Values] = {}
    """Keep only the rows in which each named column has one of the listed values."""
    verdict: bool = False
    """Require every response to start with Yes or No, and use that word as the row's label."""
    prompt_template: str = VERIFIER_PROMPT
    """The Jinja template for a graded solution's prompt. It can use any role or column."""
    responses: tuple[Name, Name] = (
        "No, I think there might be some mistakes in the proposed solution.",
        "Yes, I'm sure that every step is absolutely correct.",
    )
    """The target responses for a wrong and a right solution. Their first words must differ."""
    strip_thinking: bool = False
    """Remove the think block from a graded solution before it is put in the prompt."""
    step_separator: Annotated[Name, omitted_if(_BLANK_LINE)] = _BLANK_LINE
    """Where a solution that is one text is split into steps."""
    first_step: FirstStep = None
    """What the column `first_error` calls the first step: 0 or 1. It has no default."""
    error_weight: Annotated[Count, Field(le=100), omitted_if(_ERROR_WEIGHT)] = _ERROR_WEIGHT
    """For a step verifier, the number of right steps that a wrong one counts for in the loss."""
    fold_system: bool = False
    """Prepend each system turn to the next user turn, for a chat template with no system role."""
    holdout: Annotated[Number, Field(gt=0, lt=1)] = 0.1
    """The share of groups (of related rows) to hold out, if the source has no validation split."""
    tuning: Annotated[Annotated[Number, Field(gt=0, lt=1)] | None, omitted_if(None)] = None
    """The share of training groups that a sweep's trial is scored on. It is never promoted."""
    group_by: Annotated[tuple[Name, ...], BeforeValidator(lambda names: listed(names or []))] = ()
    """Rows that agree in these columns stay on one side of the split. By default, the question."""
    balance: Balance = "none"
    """The splits to undersample, so that within each source every label has as many rows."""
    junk: Annotated[Number, Field(le=1, exclude_if=lambda share: not share)] = 0
    """For a verifier: add this share of the training rows as negatives that solve nothing."""
    train_on: TrainOn = "response"
    """The tokens in the loss: all of them, the assistant's turns, or a choice's first token."""
    allow_control_tokens: bool = False
    """Allow special tokens such as `<|im_start|>` in a row's text, though they can forge a turn."""
    max_length: Annotated[Count, Field(gt=1)] | None = None
    """The maximum length of a row, in tokens. The model's own limit always applies too."""
    too_long: TooLong = "drop"
    """Whether a row over the maximum length is left out (`drop`) or truncated (`cut`)."""
    max_rejected: Annotated[Number, Field(le=1)] | None = 0.05
    """The run fails if more than this share of any one file's rows is set aside as unusable."""
    max_rows: Count | None = None
    """The maximum number of rows to train on."""
    decontaminate: bool = True
    """Leave out training rows whose question is in a validation set or a reasoning problem."""

    @property
    def locations(self) -> tuple[str, ...]:
        """Every path, URL and Hub dataset that the rows come from."""
        return (*self.path, *(path for each in self.sources.values() for path in each.path))

    @property
    def sampling(self) -> dict[str, SampleSettings]:
        """The `sample` of each source that has one, by its name. That of `path` is `data`."""
        samples = {name: each.sample for name, each in self.sources.items()} or {
            "data": self.sample
        }
        return {name: sample for name, sample in samples.items() if sample}

    @property
    def generating(self) -> dict[str, SampleSettings]:
        """Each `sample`, and `critiques`, by its key in the recipe."""
        samples = {self.sample_key(source): own for source, own in self.sampling.items()}
        return samples | ({CRITIQUES: self.critiques} if self.critiques else {})

    @property
    def sources_to_solve(self) -> list[str]:
        """Those that teach a model to solve, whose held-out problems the gate has it solve."""
        graded = {name: own for name, own in self.sampling.items() if own.grader != "none"}
        return [name for name, own in graded.items() if own.keep in ("right", "pairs")]

    def sample_key(self, source: str) -> str:
        """Where that source's `sample` is in the recipe."""
        return f"data.sources.{source}.sample" if self.sources else "data.sample"

    @property
    def row_columns(self) -> dict[Role, str]:
        """`columns`, unless they are those of problems, which say nothing of other files."""
        return {} if self.sample else self.columns

    @field_validator("responses")
    @classmethod
    def _first_words_differ(cls, responses: tuple[str, str]) -> tuple[str, str]:
        if len({tuple(response.split()[:1]) for response in responses} - {()}) < 2:
            raise ValueError("should start with different words")
        return responses
