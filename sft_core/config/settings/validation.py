"""The `validation` and `gate` sections of a recipe."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from sft_core.base.frozen import Described
from sft_core.config.settings.data import (
    BOX_THE_ANSWER,
    DataSettings,
    PathOrSettings,
    RowSettings,
    SourceSettings,
    Splits,
)
from sft_core.config.settings.types import (
    Count,
    Endpoint,
    Identifier,
    Limits,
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

TASK_FILES = (".yaml", ".yml")
END_OF_THINKING = "\n</think>"

Aggregate = Literal["min", "product", "last"]
SCORING = {"aggregate", "votes", "critique_tokens"}
"""The keys of `validation` that change a verifier's score, for its callers too."""
_Share = Annotated[Annotated[Number, Field(gt=0, lt=1)] | None, omitted_if(None)]


class Slicing(Described):
    column: Name | None = None
    label: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _just_the_column(cls, value: Any) -> Any:
        return value if isinstance(value, dict | cls) else {"column": value}


class ScoredSource(PathOrSettings):
    """Rows that a model is measured on, and never trained on."""

    split: Name | None = None
    """The split to read. By default, the validation split, or else the source's only split."""

    def in_place_of(self, data: DataSettings) -> DataSettings:
        """The `data` section as it would be if it named these rows."""
        location = {name: getattr(self, name) for name in SourceSettings.model_fields}
        splits = Splits(train=self.split)
        return data.but(**location, splits=splits, where={}, sources={}, sample=None)


class SetSettings(RowSettings, ScoredSource):
    where: dict[Name, Values] = {}
    """A filter on this set's rows, written like `data.where`, which does not apply to a set."""

    def in_place_of(self, data: DataSettings) -> DataSettings:
        return super().in_place_of(data).but(**self.meanings(data), where=self.where)


class ReasoningSettings(ScoredSource):
    columns: dict[Literal["question", "answer"], Name] = {}
    """Maps `question` and `answer` to the columns that hold them, if those have other names."""
    max_rows: Count | None = None
    """The maximum number of problems to solve."""
    samples: Count = 1
    """The number of solutions to sample for each problem."""
    instruction: str = BOX_THE_ANSWER
    """The text to append to each question."""
    temperature: Number = 0.6
    """The sampling temperature. With 0, decoding is greedy."""
    top_p: Annotated[Positive, Field(le=1)] = 0.95
    """The probability mass that nucleus sampling draws from."""
    max_tokens: Count = 16384
    """The maximum length of a solution, in tokens. A longer one is cut off."""
    stop: Names = (END_OF_THINKING,)
    """The strings at which generation stops. The default means the model's own end of reasoning."""
    serve: Name | None = None
    """A command that starts an OpenAI-compatible server. It may use {model}, {port} and {gpus}."""
    endpoint: Endpoint | None = None
    """The URL of a running OpenAI-compatible server that loads the model folder a request names."""
    key_env: Variable = None
    """The environment variable with the endpoint's key. By default, `SFT_ENDPOINT_KEY`."""

    def in_place_of(self, data: DataSettings) -> DataSettings:
        return super().in_place_of(DataSettings(path=self.path)).but(columns=self.columns)


class BenchmarkSettings(Described):
    task: Name
    """The name of a task or group of `lm-eval`, or the path of a task's YAML file."""
    max_rows: Count | None = None
    """The number of documents to take from the start of each task. By default, all."""
    shots: Whole | None = None
    """The number of examples in each prompt. By default, the task's own."""
    chat_template: bool = False
    """Put each prompt through the model's chat template."""

    @model_validator(mode="before")
    @classmethod
    def _just_the_task(cls, value: Any) -> Any:
        return {"task": value} if isinstance(value, str) else value

    @property
    def is_file(self) -> bool:
        return self.task.endswith(TASK_FILES)


class ValidationSettings(Described):
    max_rows: Count | None = None
    """The maximum number of rows to score, in the held-out split and in each named set."""
    slice_by: Annotated[tuple[Slicing, ...], BeforeValidator(lambda by: listed(by or []))] = ()
    """The columns to break metrics down by. `{column: A, label: B}` takes its labels from B."""
    sets: Annotated[dict[Identifier, SetSettings], BeforeValidator(without_nulls)] = {}
    """Extra evaluation sets by name. Each is a path, or settings such as `path` and `split`."""
    prior: _Share = None
    """For a verifier, the share of right solutions in use. By default, the held-out rows'."""
    precision: _Share = None
    """The precision that a verifier's `accept` must be shown to have, at that prior."""
    aggregate: Annotated[Aggregate, omitted_if("min")] = "min"
    """What a step verifier makes of its steps' scores, as the solution's."""
    votes: Annotated[Count, Field(le=64), omitted_if(1)] = 1
    """The number of critiques that a critic's score is the mean over. One is written greedily."""
    critique_tokens: Annotated[Count | None, omitted_if(None)] = None
    """Where a critic's critique is cut off. By default, any that it was trained on would fit."""
    reasoning: ReasoningSettings | None = None
    benchmarks: Annotated[
        dict[Identifier, BenchmarkSettings],
        BeforeValidator(without_nulls),
        Field(exclude_if=lambda benchmarks: not benchmarks),
    ] = {}
    """Tasks of `lm-eval` by name, for the candidate and its reference. A list of tasks will do."""


class GateSettings(Described):
    tolerance: Number = 0.02
    """How much worse than the champion a candidate may be: absolute accuracy, or relative loss."""
    min_groups: Annotated[int, BeforeValidator(lambda value: value or 0), Field(ge=0)] = 30
    """The minimum number of held-out groups (of related rows) needed to promote a model."""
    min: Limits = {}
    """The lowest value of each metric that allows promotion: `{recall_0: 0.8, hard.auroc: 0.7}`."""
    max: Limits = {}
    """The highest value of each metric that allows promotion: `{calibration_error: 0.1}`."""
