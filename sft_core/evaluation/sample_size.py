"""Whether the gate will have enough groups, which can be told before any training."""

import logging
from pathlib import Path

import pandas as pd

from sft_core.config.settings import Recipe
from sft_core.data.tables import count_rows
from sft_core.evaluation.gate import groups_for_a_tie, way_to_more_groups

log = logging.getLogger(__name__)


def is_capped(recipe: Recipe, held_out: Path) -> bool:
    most = recipe.validation.max_rows
    return most is not None and most < count_rows(held_out)


def warn_of_few_groups(recipe: Recipe, held_out: Path) -> None:
    hashes = pd.read_parquet(held_out, columns=["group"]).group
    groups = hashes.sort_values().iloc[: recipe.validation.max_rows].nunique()  # As scoring picks.
    if groups < recipe.gate.min_groups:
        need = f"gate.min_groups asks for {recipe.gate.min_groups}"
    elif groups < (least := groups_for_a_tie(recipe.gate.tolerance) or 0):
        need = f"a model that only equals the champion needs about {least}"
    else:
        return
    advice = way_to_more_groups(is_capped(recipe, held_out))
    log.warning("The gate will judge on %d groups, and %s. For more, %s", groups, need, advice)
