"""DPO's reference: the model that training starts from. It scores the pairs beforehand, as cached
work, so training holds one model, and a pair is scored once for all nights, seeds and rates."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sft_core.inference.jobs import SCORES, Executor, reference_work
from sft_core.inference.replicas import Replicas
from sft_core.model.spec import runtime_for
from sft_core.pipeline.step import Context
from sft_core.store import Output, Part, Work
from sft_core.text.token_rows import TokenRows
from sft_core.training.batching import BatchSchedule
from sft_core.training.job import TrainingSettings


def with_reference(run: Context, tokens: Output, work: Work) -> Work:
    """Lets a DPO training ask for its scores. They follow from what is in its key, and are not
    needed if it is cached."""
    if not (isinstance(work.settings, TrainingSettings) and work.settings.beta):
        return work
    score = partial(_scores, run, tokens, work, work.settings)
    return replace(work, how={**work.how, "score_reference": score})


def _scores(
    run: Context, tokens: Output, training: Work, settings: TrainingSettings
) -> dict[str, Path]:
    """The fields of its `Job`. Only the pairs that the training will reach are scored."""
    parts = {"weights": training.inputs["weights"]}
    # An increment goes on with the full training's work, and so keeps that one's reference.
    if (start := training.inputs.get("start")) and not settings.increment:
        parts["adapter" if settings.lora else "weights"] = start

    def score(pairs: Part, examples: NDArray[np.intp]) -> Path:
        executor = Executor(replicas, runtime_for(run.home, run.recipe), training.how["tokenizer"])
        work = reference_work(settings.model, parts, pairs, examples.tolist(), executor)
        return run.do(work).folder / SCORES

    rows = TokenRows(training.inputs["rows"].path)
    reached = BatchSchedule.of(rows, settings, training.how.get("order")).reached()
    is_used = np.isin(rows.examples["id"][rows.distinct], rows.examples["id"][reached])
    with Replicas() as replicas:
        files = {"reference": score(training.inputs["rows"], rows.distinct[is_used])}
        if run.recipe.train.eval_steps:
            holdout = training.inputs.get("holdout") or tokens.part("holdout")
            measured = TokenRows(holdout.path).stable_sample(run.recipe.validation.max_rows)
            files["holdout_reference"] = score(holdout, measured)
    return files
