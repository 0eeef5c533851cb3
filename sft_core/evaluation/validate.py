"""The validate step: assess the candidate beside the champion and the anchor, and ask the gate."""

from pathlib import Path

from sft_core.base.documents import Document
from sft_core.evaluation.contest import contest
from sft_core.evaluation.evaluator import Assessment, Evaluator
from sft_core.model import champions as contenders
from sft_core.release.export_check import ReferenceLosses, reference_losses_of
from sft_core.store.models import Model
from sft_core.store.outputs import Output
from sft_core.store.runs import Decision, Metrics, Slice

VALIDATION = "validation.json"


class Validation(Document):
    """Kept with the run, so that `sft promote` can take it up later."""

    candidate: Model
    against: str | None
    """The champion's id, or None for the base model."""
    decision: Decision
    metrics: Metrics
    reference: Metrics
    slices: tuple[Slice, ...] = ()
    witnesses: ReferenceLosses | None = None
    report: Path | None = None


def validate(
    assessor: Evaluator, track: str, examples: Output, trained: Output
) -> tuple[Validation, Assessment | None]:
    recipe, inputs = assessor.recipe, assessor.inputs
    candidate = contenders.candidate(recipe, inputs, examples, trained)
    outcome = contest(assessor, track, candidate, inputs.pins.start, examples)
    champion, found = outcome.champions.current, outcome.found
    metrics = found.metrics if found else champion.metrics if champion else {}
    return Validation(
        candidate=candidate,
        against=champion.id if champion else None,
        decision=outcome.decision,
        metrics=metrics,
        reference=found.reference if found else metrics,
        slices=found.slices if found else (),
        witnesses=reference_losses_of(recipe, found.scores, found.tokens) if found else None,
    ), found
