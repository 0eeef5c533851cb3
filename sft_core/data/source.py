"""`Source`: the one type for rows from anywhere. A `Mix` is several of them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

from pydantic import Field, JsonValue

from sft_core.base.errors import BadInput
from sft_core.base.frozen import Frozen
from sft_core.base.locations import is_hub_id
from sft_core.config.settings import DataSettings
from sft_core.config.settings.data import FileFormat, GraderKind, NamedSource
from sft_core.data.pinning import Pin
from sft_core.data.prompt_template import variables_of
from sft_core.data.steps import StepReading
from sft_core.store import Part

_OWN_KEYS = re.compile(rf"(?<![\w/.-])data\.(?=({'|'.join(NamedSource.model_fields)})\b)")


class Source(Frozen, serialize_by_alias=True):
    """Exact versions of some files, and every setting that decides how their rows are read.

    The training data, each evaluation set and the reasoning problems are all sources. A source is
    also the cache key for reading its rows. Most fields are the recipe's `data` keys of that name.
    """

    pins: tuple[Pin, ...] = Field(serialization_alias="sources")
    section: str | None = None
    """Where its settings are in the recipe, such as `data.sources.exam`, unless that is `data`."""
    format: FileFormat | None
    encoding: str
    sheet: str | None = None
    records: str | None = None
    columns: dict[str, str]
    generator: str | None = Field(default=None, exclude_if=lambda column: column is None)
    """The column of that role, which any row format may have, and so is not among `columns`."""
    label: str | None = None
    where: dict[str, tuple[JsonValue, ...]]
    group_by: tuple[str, ...]
    verdict: bool  # Each response starts with Yes or No, which becomes the label.
    strip_thinking: bool
    prompt_variables: tuple[str, ...]
    kept_columns: tuple[str, ...] = ()
    """Columns to store beside the rows, for `validation.slice_by`."""
    split: str | None = None
    """The split to score, if one is named. Its rows are stored as `train`, but only scored."""
    max_rows: int | None = None
    """The most problems to keep, if it holds problems."""
    graded_by: GraderKind | None = None
    """If it holds problems that are not graded by their `answer`."""
    for_earlier_model: Literal[True] | None = None
    """Set when rereading for an earlier model, whose recipe may name columns that are now gone."""
    pairs: Literal[True] | None = None
    """Set if each row's `rejected` answer is read too."""
    steps: StepReading | None = None
    """Set if its rows are read in the formats of `STEP_FORMATS`."""
    by_line: Literal[True] | None = None
    """Set for JSON Lines that sft has written. Each line is a row, and means the same whatever the
    others are, so one that was read before need not be read again."""

    @classmethod
    def of(cls, data: DataSettings, pins: tuple[Pin, ...] = (), section: str | None = None) -> Self:
        return cls(
            pins=pins,
            section=section,
            format=data.format,
            encoding=data.encoding,
            sheet=None if any(map(is_hub_id, data.path)) else data.config,
            records=data.records,
            columns={role: name for role, name in data.columns.items() if role != "generator"},
            generator=data.columns.get("generator"),
            label=data.label,
            where=data.where,
            group_by=data.group_by,
            verdict=data.verdict,
            strip_thinking=data.strip_thinking,
            prompt_variables=variables_of(data.prompt_template),
        )

    @property
    def name(self) -> str:
        return (self.section or "data").rpartition(".")[2]

    @property
    def is_scored_only(self) -> bool:
        return (self.section or "").startswith("validation.")

    @property
    def members(self) -> tuple["Source", ...]:
        """A source can stand wherever a `Mix` can, as a mix of one."""
        return (self,)

    def each_but(self, **changes: Any) -> Self:
        return self.but(**changes)

    def each(self, change: Callable[["Source"], "Source"]) -> "Source":
        return change(self)

    def side_to_score(self, has_holdout: bool) -> str:
        """The named split if there is one, else the validation split, else all the rows."""
        return "holdout" if has_holdout and self.split is None else "train"


class Mix(Frozen):
    """The sources of `data.sources`, in order. Their weights have no bearing on reading them."""

    members: tuple[Source, ...]

    def each_but(self, **changes: Any) -> Self:
        return self.but(members=tuple(each.but(**changes) for each in self.members))

    def each(self, change: Callable[[Source], Source]) -> Self:
        return self.but(members=tuple(map(change, self.members)))


class RowTable(Frozen):
    """Rows that have been read from a source, as Parquet in the store."""

    source: Source | Mix
    rows: Part
    files: tuple[str, ...]
    """The names of the source's files. A row holds only an index into these."""


def under(section: str | None, message: str) -> str:
    """Readers name a setting as `data.where`. This gives it the name that it has in `section`."""
    if section is None:
        return message
    if section.startswith("validation."):
        message = message.replace("data.splits.train", "data.split")
    return _OWN_KEYS.sub(f"{section}.", message)


@contextmanager
def errors_under(section: str | None) -> Iterator[None]:
    """Make each `BadInput` name the source that it is about."""
    try:
        yield
    except BadInput as error:
        if section is None:
            raise
        message = under(section, str(error))
        raise BadInput(message if section in message else f"{section}: {message}") from None
