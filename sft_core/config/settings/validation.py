"""The `validation` and `gate` sections of a recipe."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from sft_core.base.frozen import Frozen
from sft_core.config.settings.data import DataSettings, Role, SourceSettings, Splits
from sft_core.config.settings.types import (
    Count,
    Limits,
    Name,
    Names,
    Number,
    Positive,
    Values,
    listed,
    unless_null,
)


class Slicing(Frozen):
    column: Name | None = None
    label: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _just_the_column(cls, value: Any) -> Any:
        return value if isinstance(value, dict | cls) else {"column": value}


class ScoredSource(SourceSettings):
    """Rows that a model is measured on, and never trained on."""

    split: Name | None = None
    """Which split. By default the validation split, or else the only one."""

    @model_validator(mode="before")
    @classmethod
    def _just_the_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | list) else value

    def in_place_of(self, data: DataSettings) -> DataSettings:
        """The `data` section as it would be if it named these rows."""
        location = {name: getattr(self, name) for name in SourceSettings.model_fields}
        return data.but(**location, splits=Splits(train=self.split), where={})


class SetSettings(ScoredSource):
    columns: dict[Role, Name] | None = None
    """As `data.columns`, which is the default."""
    where: dict[Name, Values] = {}
    """As `data.where`, which does not apply here."""

    def in_place_of(self, data: DataSettings) -> DataSettings:
        columns = data.columns if self.columns is None else self.columns
        return super().in_place_of(data).but(columns=columns, where=self.where)


class ReasoningSettings(ScoredSource):
    columns: dict[Literal["question", "answer"], Name] = {}
    """The columns of the `question` and the `answer`, where they have other names."""
    max_rows: Count | None = None
    """The most problems to solve."""
    samples: Count = 1
    """Solutions to each problem."""
    instruction: str = "\nPlease reason step by step, and put your final answer within \\boxed{}."
    """Follows the question."""
    temperature: Number = 0.6
    """0 is greedy."""
    top_p: Annotated[Positive, Field(le=1)] = 0.95
    """For nucleus sampling."""
    max_tokens: Count = 16384
    """A solution that reaches this is cut off."""
    stop: Names = ("\n</think>",)
    """Generation ends at any of these."""
    serve: Name | None = None
    """Starts an OpenAI-compatible server to generate through, given {model}, {port} and {gpus}."""
    endpoint: Annotated[str, Field(pattern=r"^https?://[^@]+$")] | None = None
    """Or through one that is running, and loads the folder that a request names."""

    def in_place_of(self, data: DataSettings) -> DataSettings:
        return super().in_place_of(DataSettings(path=self.path)).but(columns=self.columns)


class ValidationSettings(Frozen):
    max_rows: Count | None = None
    """The most held-out rows to score, and the most of each set."""
    slice_by: Annotated[tuple[Slicing, ...], BeforeValidator(lambda by: listed(by or []))] = ()
    """Columns to break the metrics down by. `{column: …, label: …}` scores against other labels."""
    sets: Annotated[
        dict[Annotated[Name, Field(pattern=r"^\w[\w-]*$")], SetSettings],
        BeforeValidator(unless_null),
    ] = {}
    """Further rows to score, by name: a path, or settings as for `validation.reasoning`."""
    reasoning: ReasoningSettings | None = None


class GateSettings(Frozen):
    tolerance: Number = 0.02
    """How much worse than the champion a model may be: absolute for accuracy, relative for loss."""
    min_groups: Annotated[int, BeforeValidator(lambda value: value or 0), Field(ge=0)] = 30
    """The fewest held-out groups on which a model can be promoted."""
    min: Limits = {}
    """The least that each of these metrics may be, such as `{recall_0: 0.8, hard.auroc: 0.7}`."""
    max: Limits = {}
    """The most that each may be."""
