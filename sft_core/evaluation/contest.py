"""The one gate, for `sft run` and `sft eval`: a model beside the champion and the anchor."""

import json
from dataclasses import dataclass
from pathlib import Path

from sft_core.evaluation.evaluator import Assessment, Evaluator
from sft_core.evaluation.gate import judge
from sft_core.model import champions as contenders
from sft_core.release.export import MARKER
from sft_core.store.champions import Champions, held_champions, read_champions
from sft_core.store.models import Model
from sft_core.store.outputs import Output
from sft_core.store.runs import Against, Decision
from sft_core.training.start import Start

ALREADY = "This model already is the champion."


@dataclass(frozen=True)
class Contest:
    champions: Champions
    decision: Decision
    found: Assessment | None
    """None where the model already is the champion, and nothing was scored."""


def contest(
    assessor: Evaluator, track: str, model: Model, start: Start | None, examples: Output
) -> Contest:
    """Scoring can take hours. If the champion has changed by then, the new one is the rival."""
    while True:
        with held_champions(assessor.home, track) as champions:
            champion = champions.current
            if champion and champion.id == model.id:
                unchanged = champion.decision.but(verdict="unchanged", reason=ALREADY)
                return Contest(champions, unchanged, None)
            references = _references(assessor, track, champions, model)
            found = assessor.assess(model, references, examples, champions.history)
        latest = read_champions(assessor.home, track)
        if latest.reference_ids == champions.reference_ids:
            break
    decision = judge(
        assessor.recipe.gate, found.scores, found.references, found.metrics, found.capped
    )
    if withdrawn := _withdrawn(latest, model, start):
        reason = f"Rolled back: someone withdrew {withdrawn}, and only `sft promote` restores it."
        decision = decision.but(promoted=False, verdict="rolled-back", reason=reason)
    return Contest(latest, decision, found)


def _references(
    assessor: Evaluator, track: str, champions: Champions, model: Model
) -> dict[Against, Model]:
    home, at_hand = assessor.home, assessor.inputs.weights
    names: tuple[Against, ...] = ("champion", "anchor")
    return {
        name: contenders.load_champion(home, track, rival, assessor.do, at_hand)
        for name, rival in zip(names, champions.contenders, strict=False)
    } or {"base model": assessor.base_of(model)}


def _withdrawn(champions: Champions, model: Model, start: Start | None) -> str | None:
    if model.id in champions.rolled_back:
        return "this model"
    if start and model.lineage and model.lineage.start:
        # A champion is pinned by its id. A copy of its folder says the same in its marker.
        parent, marker = start.model.revision, Path(start.model.name, MARKER)
        if marker.is_absolute() and marker.exists():
            parent = json.loads(marker.read_bytes())["model"]
        if parent in champions.rolled_back:
            return "the model that this one went on from"
    return None
