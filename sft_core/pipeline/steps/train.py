"""The train step."""

import logging

from sft_core.base.errors import Failure
from sft_core.data.row_stats import RowStats
from sft_core.data.tables import TRAINING
from sft_core.evaluation.validation import Validation
from sft_core.operations.run_report import mode_in_words
from sft_core.pipeline.cost import TrainingCost, last_speed
from sft_core.pipeline.lazy_steps import Rehearsal
from sft_core.pipeline.modes import Mode, ModeChooser, Trained, Training, fallback, in_full, mode_of
from sft_core.pipeline.plan import Planner
from sft_core.pipeline.reference import with_reference
from sft_core.pipeline.step import WORKER_RETRIES, Context, RunContext, step
from sft_core.pipeline.steps.download import Downloaded
from sft_core.pipeline.upgrading import upgrade_effect
from sft_core.store import NOTHING, UNBUILT, Output, Work
from sft_core.training.launcher import continuing, tokens_to_train, train_work
from sft_core.training.stats import TrainingStats, training_report

log = logging.getLogger(__name__)

# `sft plan` tokenizes up to this much data just to state a cost, which takes some seconds.
_BYTES_TO_REHEARSE = 20_000_000


@step(WORKER_RETRIES, needs=["grade", "tokenize"])
def train(
    run: Context, inputs: Downloaded, tokens: Output, refused: Validation | None = None
) -> Output:
    """Train under DeepSpeed, from the last complete checkpoint if there is one. `refused` is the
    validation of this run's increment, after which it trains in full."""

    def do(work: Work) -> Output:
        return run.do(with_reference(run, tokens, work))

    if not run.recipe.train.incremental:
        return do(_full_training(run, inputs, tokens))
    training = _chosen(run, inputs, tokens, refused)
    log.info("%s", mode_in_words(training.mode.figures))
    return Trained(**dict(training.do(do)), mode=training.mode)


@train.checks
def _report(run: RunContext, trained: Output, *_: object, **__: object) -> None:
    figures = trained.figures | mode_of(trained).figures
    run.note(status="cached" if trained.cached else "ran", output=trained.folder, figures=figures)
    run.update(model=trained.folder / "model")
    run.show("training", f"Trained for {TrainingStats.of(trained).steps:,} steps")
    run.show("training-report", "Parameters, speed and loss", training_report(trained))


@train.plans
def _plan(
    planner: Planner, inputs: Downloaded, tokens: Output, refused: Validation | None = None
) -> Output:
    with Rehearsal(planner.home, planner.resolved, inputs.pins) as rehearsal:
        training = _foreseen(planner, rehearsal, inputs, tokens, refused)
        found = training.do(planner.look_up) if training else NOTHING
        if planner.recipe.train.incremental and (training or inputs.pins.parent):
            trained = _plan_mode(planner, training, found, has_tokens=tokens is not NOTHING)
        else:
            trained = planner.do(_full_training(planner, inputs, tokens))
            if trained is NOTHING and (effect := upgrade_effect(planner, rehearsal)):
                planner.steps["train"] = effect
    if training:
        planner.cost = TrainingCost(
            mode=training.mode.mode,
            mode_because=training.mode.mode_because,
            tokens=training.tokens if found is NOTHING else 0,
            full_tokens=training.mode.full_tokens or training.tokens,
            tokens_per_second=last_speed(planner.home, planner.resolved),
        )
    return trained


def _full_training(run: Context, inputs: Downloaded, tokens: Output) -> Work:
    base, start = inputs.pins.model, inputs.pins.start
    table = run.latest["balance"].folder / TRAINING if run.recipe.data.junk else None
    work = train_work(run.home, run.recipe, base, inputs.weights, inputs.tokenizer, tokens, table)
    return continuing(run.home, work, inputs.start, start.lineage if start else None)


def _chosen(
    run: Context, inputs: Downloaded, tokens: Output, refused: Validation | None
) -> Training:
    full = _full_training(run, inputs, tokens)
    if not run.recipe.train.incremental:
        return Training(Mode(), full, tokens_to_train(full))
    if refused:
        return fallback(full, refused.decision)
    if not (parent := inputs.pins.parent):
        is_trial = run.recipe.data.tuning
        return in_full(full, "it is a sweep's trial" if is_trial else "there is no champion yet")
    examples = run.latest["balance"]
    return ModeChooser(run.home, run.recipe, parent, full, examples, inputs.tokenizer).choose()


def _foreseen(
    planner: Planner,
    rehearsal: Rehearsal,
    inputs: Downloaded,
    tokens: Output,
    refused: Validation | None,
) -> Training | None:
    """The mode and the cost depend on the tokens. Missing ones are rehearsed if the data is small,
    or if there is a champion to add to, as then only the new rows take time."""
    steps: Context = planner
    size = None if planner.recipe.data.generating else inputs.pins.data_bytes
    is_quick = inputs.pins.parent or (size is not None and size <= _BYTES_TO_REHEARSE)
    if tokens is NOTHING and (planner.lacks_samples or planner.recipe.data.tuning or not is_quick):
        return None
    try:
        if tokens is NOTHING:
            steps, inputs, tokens = rehearsal, rehearsal["grade"], rehearsal["tokenize"]
        # If nothing has been trained, hashing the weights would tell nothing.
        if inputs.weights == UNBUILT and planner.home.output("train", "").exists():
            inputs = inputs.but(**rehearsal.starting_point)
    except Failure:  # The run will say what is wrong.
        return None
    return _chosen(steps, inputs, tokens, refused) if RowStats.of(tokens).train else None


def _plan_mode(
    planner: Planner, training: Training | None, found: Output, has_tokens: bool
) -> Output:
    """Without the real tokens, later steps cannot be looked up, even if this one is cached."""
    if training:
        planner.note("run" if found is NOTHING else "cached", mode_in_words(training.mode.figures))
    else:
        planner.note("depends", "the rows will tell whether it is incremental or full")
    if training and has_tokens and found is not NOTHING:
        return Trained(**dict(found), mode=training.mode)
    planner.has_missing_work = True
    return NOTHING
