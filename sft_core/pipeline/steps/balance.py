"""The balance step."""

import numpy as np
import pandas as pd

from sft_core.base.errors import BadInput
from sft_core.data.balance import balance_work
from sft_core.data.tables import HOLDOUT
from sft_core.evaluation.gate import check_names, held_out_keys, warn_of_few_groups
from sft_core.objectives import checked_objective, form_of
from sft_core.pipeline.data_checks import check_rejections
from sft_core.pipeline.step import Context, RunContext, step
from sft_core.pipeline.steps.download import Downloaded
from sft_core.pipeline.steps.grade import Graded
from sft_core.sampling.critiques import CRITIQUED, check_taught
from sft_core.sampling.report import check_trainable
from sft_core.store import NOTHING, Output
from sft_core.store.models import GROUPS
from sft_core.store.trust import trust_settings
from sft_core.trust.findings import PREFIX, PROBE_NAMES
from sft_core.trust.junk import with_junk
from sft_core.trust.probes import ProbeStats, probes_work


@step(needs=["grade"])
def balance(run: Context, inputs: Downloaded) -> Output:
    """Drop repeats, split by group, apply the weights, and undersample."""
    critiques = None
    if isinstance(inputs, Graded):
        critiques = inputs.critiques.part(CRITIQUED) if inputs.critiques else None
        for name, graded in inputs.graded.items():
            if graded is not NOTHING:
                check_trainable(run.recipe.data, name, graded)
        if inputs.critiques and inputs.critiques is not NOTHING:
            check_taught(inputs.critiques)
    elif run.recipe.data.generating:
        raise BadInput(
            "The recipe has `sample` or `critiques`, so the flow must pass what download returns "
            "through the sample and grade steps, as flows/pipeline.py does."
        )
    work = balance_work(run.recipe, inputs.data, inputs.contaminated, critiques)
    return run.do(with_junk(work, run.recipe.data))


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
    if objective.reward or objective.measures(keys):  # Or the gate judges on something else.
        warn_of_few_groups(recipe, objective, keys)
    check_names(recipe, keys, judges_solutions=bool(objective.reward))
    if objective.reward:
        _check_probes(run, examples)
    elif any(trust_settings(recipe.validation)):
        raise BadInput(
            f"validation.prior and validation.precision are for a verifier, and these rows train a "
            f"{objective.name} model."
        )


def _check_probes(run: RunContext, examples: Output) -> None:
    """A limit on a probe that does not apply would refuse the model after its training."""
    recipe = run.recipe
    limits = [name for name in (*recipe.gate.min, *recipe.gate.max) if name in PROBE_NAMES]
    if not (limits and run.reaches("validate")):
        return
    rows, template = examples.part(HOLDOUT), recipe.data.prompt_template
    made = run.do_ahead(probes_work(rows, template, recipe.validation.max_rows))
    for probe, reason in ProbeStats.of(made).absent.items():
        for name in (each for each in limits if each.startswith(f"{PREFIX}.{probe}")):
            raise BadInput(
                f"The limit on {name} cannot be met, as that probe does not apply: {reason}."
            )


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
