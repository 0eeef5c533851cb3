"""The validate step: assess the candidate beside the champion and the anchor, and ask the gate."""

from pathlib import Path

from sft_core import contenders
from sft_core.release.witness import Witnesses, witnesses_of
from sft_core.store.champions import read_champions
from sft_core.store.documents import Document
from sft_core.store.models import Model
from sft_core.store.outputs import Output
from sft_core.store.runs import Against, Decision, Metrics, Slice
from sft_core.validation.assessment import Assessment, Assessor
from sft_core.validation.gate import judge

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
    witnesses: Witnesses | None = None
    report: Path | None = None


def validate(
    assessor: Assessor, line: str, examples: Output, trained: Output
) -> tuple[Validation, Assessment | None]:
    home, recipe, inputs = assessor.home, assessor.recipe, assessor.inputs
    candidate = contenders.candidate(recipe, inputs, examples, trained)
    champions = read_champions(home, line)
    champion, anchor = champions.current, champions.anchor
    if champion and champion.id == candidate.id:
        reason = "This model already is the champion."
        return Validation(
            candidate=candidate,
            against=champion.id,
            decision=champion.decision.but(verdict="unchanged", reason=reason),
            metrics=champion.metrics,
            reference=champion.metrics,
        ), None

    references: dict[Against, Model] = {"base model": candidate.untrained()}
    if champion and anchor:
        references = {
            "champion": contenders.crowned(home, line, champion, assessor.do, inputs.weights)
        }
        if anchor.id != champion.id:
            references["anchor"] = contenders.crowned(
                home, line, anchor, assessor.do, inputs.weights
            )
    found = assessor.assess(candidate, references, examples)
    decision = judge(recipe.gate, found.scores, found.references, found.metrics)
    if candidate.id in champions.rolled_back:
        reason = "Rolled back: someone withdrew this model, and only `sft promote` restores it."
        decision = decision.but(promoted=False, verdict="rolled-back", reason=reason)
    return Validation(
        candidate=candidate,
        against=champion.id if champion else None,
        decision=decision,
        metrics=found.metrics,
        reference=found.reference,
        slices=found.slices,
        witnesses=witnesses_of(recipe, found.scores, found.tokens),
    ), found
