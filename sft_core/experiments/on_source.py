"""The rows that `sft eval --on` names. They are read as a named set is."""

from pathlib import Path
from typing import NamedTuple

from sft_core.base.errors import BadInput
from sft_core.config.layers import merge, nest, value_at
from sft_core.config.recipe import Request
from sft_core.config.settings import Recipe
from sft_core.data.columns import COLUMNS
from sft_core.data.download import download_work, named_set_work
from sft_core.data.ledger import check_rejected, file_names
from sft_core.data.source import Source, Table
from sft_core.data.tables import HOLDOUT
from sft_core.pipeline.pins import pin_set
from sft_core.pipeline.rejections import warn_of_rejections
from sft_core.store import Do, Output

_NAME = "on"
_MAX_ROWS = ("validation", "max_rows")


class Rows(NamedTuple):
    table: Table
    columns: Path
    """Their values in the columns to slice by."""
    set_aside: int = 0


def with_set(
    request: Request, recipe: Recipe, on: str, split: str | None = None
) -> tuple[Request, str]:
    """The request with `on` among its named sets, and that set's name. `on` may be the name of one
    of the recipe's own. All its rows are scored, unless the request itself sets a limit."""
    named = recipe.validation.sets.get(on)
    name, path = (on, list(named.path)) if named else (_NAME, [on])
    own = {"path": path, "split": split} if split else {"path": path}
    overrides = merge(nest(_MAX_ROWS, None), request.overrides or {})
    return request.but(overrides=merge(overrides, nest(("validation", "sets", name), own))), name


def with_placeholder(request: Request, on: str) -> Request:
    """Lets the request resolve if it has settings for the set `on`, which has no path yet."""
    if value_at(request.overrides, keys := ("validation", "sets", _NAME)) is None:
        return request
    return request.but(overrides=merge(request.overrides or {}, nest(keys, {"path": on})))


def read_set(recipe: Recipe, name: str, kept_columns: tuple[str, ...], do: Do) -> Rows:
    source = pin_set(recipe, name).but(kept_columns=kept_columns)
    source, read = _read(source, recipe.validation.sets[name].columns is None, do)
    check_rejected([read], recipe.data.max_rejected)
    warn_of_rejections(read)
    distinct = do(named_set_work(source, read.part("rows")))
    table = Table(source=source, rows=distinct.part(HOLDOUT), files=file_names(read))
    return Rows(table, read.folder / COLUMNS, read.figures.get("rejected", 0))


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
