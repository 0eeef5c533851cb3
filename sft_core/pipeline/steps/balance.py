"""The balance step."""

import numpy as np
import pandas as pd

from sft_core.base.errors import BadInput
from sft_core.data.balance import balance_work
from sft_core.data.overlap import FOUND
from sft_core.data.tables import HOLDOUT
from sft_core.evaluation.gate import check_names, held_out_keys, warn_of_few_groups
from sft_core.objectives import checked_objective, form_of
from sft_core.pipeline.data_checks import check_rejections
from sft_core.pipeline.step import Context, RunContext, step
from sft_core.pipeline.steps.download import Downloaded
from sft_core.pipeline.steps.grade import Graded
from sft_core.sampling.report import check_trainable
from sft_core.store import NOTHING, Output
from sft_core.store.models import GROUPS
from sft_core.trust.junk import with_junk


@step(needs=["grade"])
def balance(run: Context, inputs: Downloaded) -> Output:
    """Drop repeats, split by group, apply the weights, and undersample."""
    if isinstance(inputs, Graded):
        for name, graded in inputs.graded.items():
            if graded is not NOTHING:
                check_trainable(run.recipe.data, name, graded)
    elif inputs.to_solve:
        raise BadInput(
            "A source has `sample`, so the flow must pass what download returns through the sample "
            "and grade steps, as flows/pipeline.py does."
        )
    overlap = inputs.overlap.part(FOUND) if inputs.overlap else None
    return run.do(with_junk(balance_work(run.recipe, inputs.data, overlap), run.recipe.data))


@balance.checks
def _check(run: RunContext, examples: Output, inputs: Downloaded) -> None:
    check_rejections(run, examples)
    recipe = run.recipe
    objective = checked_objective(recipe, form_of(recipe, examples))
    run.update(objective=objective.name)
    if not recipe.faces_gate:
        _check_tuning_groups(examples, inputs)
        return
    keys = held_out_keys(examples.folder / HOLDOUT)
    if objective.measures(keys):  # Or the gate judges on something else than these rows.
        warn_of_few_groups(recipe, objective, keys)
    check_names(recipe, keys)


def _check_tuning_groups(examples: Output, inputs: Downloaded) -> None:
    """The model of `train.init_from` was trained on the training side, the tuning groups too."""
    groups = pd.read_parquet(examples.folder / HOLDOUT, columns=["group"]).group
    for seen in inputs.start.path.glob(GROUPS) if inputs.start else ():
        groups = groups[~groups.isin(np.load(seen))]
    if groups.nunique() < 2:
        advice = "Add --set train.init_from=null." if inputs.start else "Raise data.tuning."
        raise BadInput(
            f"There are {groups.nunique()} tuning groups that no model was trained on, which is "
            f"too few to compare trials. {advice}"
        )
