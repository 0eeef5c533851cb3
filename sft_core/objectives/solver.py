"""A chat model that is trained on right solutions to problems (`keep: right`).

It is judged by its pass rate: how often it solves the held-out problems. A loss on a generator's
own samples would favour that generator.
"""

import pandas as pd

from sft_core.config.settings import Recipe
from sft_core.metrics import PASS_RATE
from sft_core.metrics.bounds import Estimate
from sft_core.objectives.base import GateMetric
from sft_core.objectives.chat import Chat


def _gain(ours: pd.DataFrame, theirs: pd.DataFrame) -> Estimate:
    return Estimate.of_mean(ours.group, ours.pass_rate - theirs.pass_rate, least=-1)


class ProblemSolver(Chat):
    """It keeps the name `chat`, and is listed before `Chat`, so it is taken where it applies."""

    gate = GateMetric("pass_rate", "pass rate", _gain)
    metric_sets = (PASS_RATE,)

    def applies_to(self, recipe: Recipe) -> bool:
        return bool(recipe.data.sources_to_solve)

    def measures(self, table: pd.DataFrame) -> bool:
        return "pass_rate" in table
