"""Whether an exported form of a model does as well as its original: the gate's own paired test."""

from dataclasses import replace
from pathlib import Path

from sft_core.data.tables import read_rows
from sft_core.evaluation.evaluate import EvalData, evaluate
from sft_core.evaluation.gate import held_out_keys, judge
from sft_core.evaluation.scoring import Evaluator
from sft_core.objectives import objective_of
from sft_core.store.exports import Fidelity
from sft_core.store.models import Model
from sft_core.store.runs import Decision
from sft_core.text.rendering import Rendered

_ORIGINAL = "original"
# llama.cpp's server scores one token at a time. A loss is paired so closely that few rows do.
_ENOUGH_CONVERSATIONS = 200


def compare_export(
    evaluator: Evaluator, suite: EvalData, exported: Model, name: str
) -> tuple[Fidelity, Decision]:
    """`name` is what progress messages call the export. The recipe's limits are on its original,
    and do not apply."""
    recipe, objective = evaluator.recipe, objective_of(exported)
    is_slow = evaluator.spec(exported).gguf and objective.converses and not objective.has_pairs
    if is_slow:
        sizes = held_out_keys(suite.held_out.rows.path).groupby("group").size()
        enough = max(_ENOUGH_CONVERSATIONS, int(sizes.head(2 * recipe.gate.min_groups).sum()))
        most = min(enough, recipe.validation.max_rows or enough)
        recipe = recipe.but(validation=recipe.validation.but(max_rows=most))
    found = evaluate(
        replace(evaluator, recipe=recipe),
        replace(suite.held_out_only(with_trust=True), to_solve=None),
        {name: exported, _ORIGINAL: exported.but(exported=None)},
    )
    decision = judge(recipe.gate.but(min={}, max={}), found.held_out, found.metrics, found.capped)
    scores = found.held_out.judged
    drift = float(scores.objective.drift(scores.ours, scores.theirs).max())
    fidelity = Fidelity(
        metrics=found.metrics,
        reference=found.reference_metrics,
        metric=decision.metric,
        drift=drift,
        finding=f"{decision.finding} Its scores differ by up to {drift:.2g}.",
        trust=found.trusts.get(exported.id),
    )
    if fidelity.is_equal:
        within = (
            f"on {len(scores.ours):,} rows, its scores are within {drift:.1g} of the original's."
        )
        fidelity = fidelity.but(finding=within)
    return fidelity, decision


def texts_of(rows: Path) -> list[str]:
    """From `Evaluator.texts`: each row's last prompt, and its whole text."""
    texts: dict[str, None] = {}
    for row in (row for table in sorted(rows.glob("*.parquet")) for row in read_rows(table)):
        for each in Rendered.model_validate_json(row.body).passages:
            start, end = each.responses[-1]
            texts |= dict.fromkeys(filter(None, (each.text[:start], each.text[:end])))
    return list(texts)
