"""The balance step."""

from sft_core.data.balance import balance_work
from sft_core.data.tables import HOLDOUT
from sft_core.evaluation.gate import warn_of_few_groups
from sft_core.evaluation.limits import check_names
from sft_core.pipeline.rejections import check_rejections
from sft_core.pipeline.step import Context, Run, step
from sft_core.pipeline.steps.download import Downloaded
from sft_core.store import Output


@step(needs=["download"])
def balance(run: Context, inputs: Downloaded) -> Output:
    """Drop repeats, split by group, apply the weights, and undersample."""
    return run.do(balance_work(run.recipe.data, inputs, inputs.overlapping_questions))


@balance.checks
def _check(run: Run, examples: Output, inputs: Downloaded) -> None:
    check_rejections(run, examples)
    warn_of_few_groups(run.recipe, examples.folder / HOLDOUT)
    labels = examples.figures["by_label"]["holdout"].keys()
    check_names(run.recipe, labelled=bool(labels - {"none"}), plain="none" in labels)
