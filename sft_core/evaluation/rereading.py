"""This run's held-out rows under an earlier model's settings.

A champion may have had another prompt, with other columns, and another `data.group_by`. The source
is then read again under its settings, to give it its own prompt and to tell what it was trained on.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from sft_core.base.errors import Failure
from sft_core.config.settings import DataSettings
from sft_core.data.aligning import OWN_HASHES, align_work
from sft_core.data.download import download_work
from sft_core.data.prompt_template import variables_of
from sft_core.data.reading import group_of
from sft_core.data.row_reader import UNKNOWN_GROUP
from sft_core.data.source import Table
from sft_core.data.tables import HOLDOUT
from sft_core.store.models import Model
from sft_core.store.outputs import Do, Output


def as_read_by(model: Model, table: Table, do: Do) -> Table:
    """The table with the columns that the model's own prompt needs."""
    own = model.recipe.data
    if model.form.kind != "graded" or _keeps_same_text(own, table):
        return table
    return table.but(rows=_reread(table, own, own.group_by, do).part(HOLDOUT))


def trained_on(
    model: Model, table: Table, scores: pd.DataFrame, earlier: Sequence[DataSettings], do: Do
) -> pd.Series:
    """For each scored row, whether the model was trained on it or on its group. `earlier` are the
    settings of the models that this one may have continued from, whose groups it has inherited."""
    groups, ids, own = model.groups(), model.row_ids(), model.recipe.data
    seen = scores.group.isin(groups) | scores.index.isin(ids)
    if not model.trained:
        return seen
    inherited = earlier if model.lineage and model.lineage.start else ()
    for group_by in dict.fromkeys(each.group_by for each in (own, *inherited)):
        if group_by == table.source.group_by and _keeps_same_text(own, table):
            continue
        hashes = pd.read_parquet(_reread(table, own, group_by, do).folder / OWN_HASHES)
        was_seen = hashes.own_group.isin(groups) | hashes.own_id.isin(ids)
        if group_by == own.group_by and not len(ids):
            was_seen |= _of_unknown_group(model, hashes.own_group)
        seen |= scores.index.isin(hashes.id[was_seen])
    return seen


def _reread(table: Table, own: DataSettings, group_by: tuple[str, ...], do: Do) -> Output:
    source = table.source.but(
        prompt_variables=variables_of(own.prompt_template),
        strip_thinking=own.strip_thinking,
        group_by=group_by,
        kept_columns=(),
        for_earlier_model=True,
    )
    return do(align_work(table.rows, do(download_work(source, "reread")).part("rows")))


def _keeps_same_text(own: DataSettings, table: Table) -> bool:
    """Whether a graded row would have the fields that it has in the table."""
    other_variables = {*variables_of(own.prompt_template)} ^ {*table.source.prompt_variables}
    same_columns = other_variables <= {"question", "solution"}
    return same_columns and own.strip_thinking == table.source.strip_thinking


def _of_unknown_group(model: Model, groups: pd.Series) -> pd.Series:
    """A model that stored only its groups may have seen any row whose group is unknown."""
    unknown = groups == np.uint64(group_of(UNKNOWN_GROUP))
    if len(unknown) and unknown.all():
        raise Failure(
            f"Model {model.id[:8]} was trained with data.group_by="
            f"{','.join(model.recipe.data.group_by)}, which the data no longer has, so the rows "
            "that it has seen cannot be told. Restore that column, or give the recipe another name."
        )
    return unknown
