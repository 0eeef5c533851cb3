"""The rows that `sft eval --on` names. They are read as a named set is."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from sft_core.base.errors import BadInput
from sft_core.config.layers import merge
from sft_core.config.recipe import Request
from sft_core.config.settings import Recipe
from sft_core.data.columns import COLUMNS
from sft_core.data.download import download_work, named_set_work
from sft_core.data.ledger import check_rejected, file_names
from sft_core.data.source import Source, Table
from sft_core.data.tables import HOLDOUT, count_rows
from sft_core.pipeline.pins import pin_set
from sft_core.pipeline.rejections import warn_of_rejections
from sft_core.store import Do, Output

_NAME = "on"


class Rows(NamedTuple):
    table: Table
    columns: Path
    """Their values in the columns to slice by."""
    set_aside: int = 0
    conflicts: int = 0
    """Rows that repeat an earlier one but for their label. The first label counts."""


def with_set(request: Request, on: str) -> Request:
    """The request with `on` as the path of a named set, all of whose rows are scored unless the
    request itself sets a limit."""
    overrides = merge({"validation": {"max_rows": None}}, request.overrides or {})
    own = {"validation": {"sets": {_NAME: {"path": on}}}}
    return request.but(overrides=merge(overrides, own))


def read_set(
    recipe: Recipe, on: str, split: str | None, kept_columns: tuple[str, ...], do: Do
) -> Rows:
    """`recipe` has been through `with_set`. `on` may also be the name of a set of its own."""
    name = on if on in recipe.validation.sets else _NAME
    settings = recipe.validation.sets[name]
    settings = settings.but(split=split or settings.split)
    source = pin_set(recipe, name, settings).but(kept_columns=kept_columns)
    source, read = _read(source, settings.columns is None, do)
    check_rejected([read], recipe.data.max_rejected)
    warn_of_rejections(read)
    distinct = do(named_set_work(source, read.part("rows")))
    table = Table(source=source, rows=distinct.part(HOLDOUT), files=file_names(read))
    side = source.side_to_score(has_holdout=count_rows(read.folder / HOLDOUT) > 0)
    keys = pd.read_parquet(read.folder / f"rows/{side}.parquet", columns=["id", "label"])
    conflicts = int((keys.label != keys.groupby("id").label.transform("first")).sum())
    return Rows(table, read.folder / COLUMNS, read.figures.get("rejected", 0), conflicts)


def _read(source: Source, has_recipes_columns: bool, do: Do) -> tuple[Source, Output]:
    """The file may lack the columns of `data.group_by`, and may use the standard names where the
    training data has its own. An error is reported for the recipe's columns."""
    ungrouped = source.but(group_by=())
    readings = [source, ungrouped]
    if has_recipes_columns:
        readings.append(ungrouped.but(columns={}, label=None))
    errors: dict[str, BadInput] = {}
    for each in readings:
        if (work := download_work(each)).key not in errors:
            try:
                return each, do(work)
            except BadInput as error:
                errors[work.key] = error
    raise errors[download_work(ungrouped).key]
