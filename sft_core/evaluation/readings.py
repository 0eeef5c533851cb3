"""Each model's own reading of the rows that are scored, and which of them it was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sft_core.base.errors import Failure
from sft_core.config.settings import DataSettings, Recipe
from sft_core.data.aligning import OWN_HASHES
from sft_core.data.prompt_template import variables_of
from sft_core.data.reading import group_of
from sft_core.data.row_reader import UNKNOWN_GROUP
from sft_core.data.tables import HOLDOUT
from sft_core.pipeline import works as steps
from sft_core.pipeline.pins import Pins
from sft_core.pipeline.works import HeldOut
from sft_core.store.models import Model
from sft_core.store.outputs import Do, Output, Part


@dataclass(frozen=True)
class Readings:
    recipe: Recipe
    pins: Pins
    rows: HeldOut
    do: Do
    set_name: str | None = None

    def table_for(self, model: Model) -> Part:
        """With the columns that its prompt needs."""
        own = model.recipe.data
        if model.form.kind != "graded" or _text(own) == _text(self.recipe.data):
            return self.rows.rows
        return self._aligned(own, own.group_by).part(HOLDOUT)

    def trained_on(
        self, model: Model, scores: pd.DataFrame, earlier: Sequence[DataSettings]
    ) -> pd.Series:
        """For each row, whether it or its group was. `earlier` are the settings of the models that
        this one may have gone on from, whose groups it has inherited."""
        groups, ids, own = model.groups(), model.row_ids(), model.recipe.data
        seen = scores.group.isin(groups) | scores.index.isin(ids)
        if not model.trained:
            return seen
        inherited = earlier if model.lineage and model.lineage.start else ()
        now = self.recipe.data
        for group_by in dict.fromkeys(each.group_by for each in (own, *inherited)):
            if group_by == now.group_by and _text(own) == _text(now):
                continue
            hashes = pd.read_parquet(self._aligned(own, group_by).folder / OWN_HASHES)
            was_seen = hashes.own_group.isin(groups) | hashes.own_id.isin(ids)
            if group_by == own.group_by and not len(ids):
                was_seen |= _unknown(model, hashes.own_group)
            seen |= scores.index.isin(hashes.id[was_seen])
        return seen

    def _aligned(self, own: DataSettings, group_by: tuple[str, ...]) -> Output:
        data = self.recipe.data.but(
            prompt_template=own.prompt_template,
            strip_thinking=own.strip_thinking,
            group_by=group_by,
        )
        reread = self.do(steps.reread(self.recipe.but(data=data), self.pins, self.set_name))
        return self.do(steps.align(self.rows.rows, reread.part("rows")))


def _text(data: DataSettings) -> tuple[object, ...]:
    """What decides the text that a graded row keeps."""
    return {"question", "solution", *variables_of(data.prompt_template)}, data.strip_thinking


def _unknown(model: Model, groups: pd.Series) -> pd.Series:
    """A model that noted only its groups may have seen any row whose group cannot be told."""
    unknown = groups == np.uint64(group_of(UNKNOWN_GROUP))
    if len(unknown) and unknown.all():
        raise Failure(
            f"Model {model.id[:8]} was trained with data.group_by="
            f"{','.join(model.recipe.data.group_by)}, which the data no longer has, so the rows "
            "that it has seen cannot be told. Restore that column, or give the recipe another name."
        )
    return unknown
