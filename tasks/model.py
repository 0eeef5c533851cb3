"""The tasks that make, judge and release the model."""

import logging

from sft_core import steps
from sft_core.release import publish as release
from sft_core.steps import Downloaded
from sft_core.store.outputs import Output
from sft_core.validation import validate as validation
from sft_core.validation.report import training_report, validation_report
from sft_core.validation.validate import Validation
from tasks.reporting import show
from tasks.run import Run
from tasks.step import NETWORK, WORKER, step

log = logging.getLogger("sft_core.steps")


@step(retry_after=WORKER)
def train(run: Run, inputs: Downloaded, tokens: Output) -> Output:
    """Train under DeepSpeed, from the last whole checkpoint if there is one."""
    rows, holdout = tokens.part("train"), tokens.part("holdout")
    trained = run.do(steps.train(run.recipe, inputs, rows, holdout, run.home.root))
    run.update(model=trained.folder / "model")
    show("training-report", "Parameters, speed and loss", training_report(trained))
    return trained


@step(retry_after=WORKER)
def validate(
    run: Run, inputs: Downloaded, examples: Output, tokens: Output, trained: Output
) -> Validation:
    """Score the candidate and its reference on the same rows, and ask the gate."""
    result = validation.validate(run.home, run.resolved, inputs, examples, tokens, trained, run.do)
    run.update(metrics=result.metrics, reference=result.reference, gate=result.decision)
    log.info("%s", result.decision.reason)
    show("validation-report", "The gate's decision", validation_report(result))
    return result


@step(retry_after=NETWORK)
def publish(run: Run, inputs: Downloaded, trained: Output, result: Validation) -> None:
    """Upload a promoted model in one commit, and then make it the champion."""
    run.note(status="skipped")
    if result.decision.promoted:
        done = release.publish(run.home, run.resolved, run.id, inputs, trained, result)
        run.note(status="ran" if done.changed else "skipped", output=done.folder)
        run.update(published=done.published)
