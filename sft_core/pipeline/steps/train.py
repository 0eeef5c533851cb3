"""The train step."""

from sft_core.pipeline.plan import Planner
from sft_core.pipeline.step import WORKER_RETRIES, Context, RunContext, step
from sft_core.pipeline.steps.download import Downloaded
from sft_core.pipeline.upgrading import upgrade_effect
from sft_core.store import NOTHING, Output
from sft_core.training.launcher import continuing, train_work
from sft_core.training.stats import TrainingStats, training_report


@step(WORKER_RETRIES, needs=["grade", "tokenize"])
def train(run: Context, inputs: Downloaded, tokens: Output) -> Output:
    """Train under DeepSpeed, from the last complete checkpoint if there is one."""
    base, start = inputs.pins.model, inputs.pins.start
    work = train_work(run.home, run.recipe, base, inputs.weights, inputs.tokenizer, tokens)
    return run.do(continuing(run.home, work, inputs.start, start.lineage if start else None))


@train.checks
def _report(run: RunContext, trained: Output, inputs: Downloaded, tokens: Output) -> None:
    run.update(model=trained.folder / "model")
    run.show("training", f"Trained for {TrainingStats.of(trained).steps:,} steps")
    run.show("training-report", "Parameters, speed and loss", training_report(trained))


@train.plans
def _plan(planner: Planner, inputs: Downloaded, tokens: Output) -> Output:
    trained = train.work(planner, inputs, tokens)
    if trained is NOTHING and (effect := upgrade_effect(planner, inputs.pins)):
        planner.steps["train"] = effect
    return trained
