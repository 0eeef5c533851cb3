"""`Source`: the one type for rows from anywhere."""

from typing import Literal, Self

from pydantic import Field, JsonValue

from sft_core.base.frozen import Frozen
from sft_core.config.settings import DataSettings
from sft_core.config.settings.data import FileFormat
from sft_core.data.pinning import Pin
from sft_core.data.prompt_template import variables_of
from sft_core.store import Part


class Source(Frozen, serialize_by_alias=True):
    """Exact versions of some files, and every setting that decides how their rows are read.

    The training data, each evaluation set and the reasoning problems are all sources. A source is
    also the cache key for reading its rows. Most fields are the recipe's `data` keys of that name.
    """

    pins: tuple[Pin, ...] = Field(serialization_alias="sources")
    format: FileFormat | None
    encoding: str
    columns: dict[str, str]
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
    """The most reasoning problems to keep."""
    for_earlier_model: Literal[True] | None = None
    """Set when rereading for an earlier model, whose recipe may name columns that are now gone."""

    @classmethod
    def of(cls, data: DataSettings, pins: tuple[Pin, ...] = ()) -> Self:
        return cls(
            pins=pins,
            format=data.format,
            encoding=data.encoding,
            columns=data.columns,  # type: ignore[arg-type]
            where=data.where,
            group_by=data.group_by,
            verdict=data.verdict,
            strip_thinking=data.strip_thinking,
            prompt_variables=variables_of(data.prompt_template),
        )

    def side_to_score(self, has_holdout: bool) -> str:
        """The named split if there is one, else the validation split, else all the rows."""
        return "holdout" if has_holdout and self.split is None else "train"


class Table(Frozen):
    """Rows that have been read from a source, as Parquet in the store."""

    source: Source
    rows: Part
    files: tuple[str, ...]
    """The names of the source's files. A row holds only an index into these."""
