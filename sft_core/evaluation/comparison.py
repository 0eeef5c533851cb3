"""Comparing a model with the champion and the anchor, for `sft run` and `sft eval` alike."""

import json
from pathlib import Path
from typing import NamedTuple

from sft_core.evaluation.evaluate import Assessment, EvalData, base_of, evaluate
from sft_core.evaluation.gate import METRIC_NAMES, judge
from sft_core.evaluation.paired import gate_metric
from sft_core.evaluation.scoring import Evaluator
from sft_core.model.files import load_champion
from sft_core.model.folder import METADATA_FILE
from sft_core.store.champions import Champions, held_champions, read_champions
from sft_core.store.models import Model, Start
from sft_core.store.runs import Against, Decision

ALREADY = "This model already is the champion."


class Outcome(NamedTuple):
    champions: Champions
    decision: Decision
    assessment: Assessment | None
    """None where the model already is the champion, and nothing was scored."""


def compare(
    evaluator: Evaluator, suite: EvalData, track: str, model: Model, start: Start | None
) -> Outcome:
    """Scoring can take hours. If the champion changes meanwhile, the new one is scored too."""
    home, names = evaluator.home, tuple[Against, ...](("champion", "anchor"))
    while True:
        with held_champions(home, track) as champions:
            champion = champions.current
            if champion and champion.id == model.id:
                unchanged = champion.decision.but(verdict="unchanged", reason=ALREADY)
                return Outcome(champions, unchanged, None)
            references = {
                name: load_champion(home, track, each, evaluator.do, suite.base_weights)
                for name, each in zip(names, champions.references, strict=False)
            } or {"base model": base_of(evaluator, suite, model)}
            found = evaluate(evaluator, suite, model, references, champions.history)
        latest = read_champions(home, track)
        if latest.reference_ids == champions.reference_ids:
            break
    if not evaluator.recipe.faces_gate:
        return Outcome(latest, _on_tuning_groups(found), found)
    gate = evaluator.recipe.gate
    decision = judge(gate, *found.judged, found.metrics, found.capped)
    if withdrawn := _withdrawn(latest, model, start):
        reason = f"Rolled back: someone withdrew {withdrawn}, and only `sft promote` restores it."
        decision = decision.but(promoted=False, verdict="rolled-back", reason=reason)
    return Outcome(latest, decision, found)


def _on_tuning_groups(found: Assessment) -> Decision:
    metric, groups = gate_metric(found.judged[0]), found.judged[0].group.nunique()
    reason = (
        f"On {groups:,} tuning groups, the {METRIC_NAMES[metric]} is {found.metrics[metric]:.3f}, "
        f"and the base model's is {found.reference_metrics[metric]:.3f}."
    )
    return Decision(promoted=False, reason=reason, metric=metric, groups=groups)


def _withdrawn(champions: Champions, model: Model, start: Start | None) -> str | None:
    if model.id in champions.rolled_back:
        return "this model"
    if start and model.lineage and model.lineage.start:
        # A champion is pinned by its id. A copy of its folder says the same in its marker.
        parent, marker = start.model.revision, Path(start.model.name, METADATA_FILE)
        if marker.is_absolute() and marker.exists():
            parent = json.loads(marker.read_bytes())["model"]
        if parent in champions.rolled_back:
            return "the model that this one went on from"
    return None
