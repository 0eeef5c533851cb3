"""The validate step: score the candidate and its reference on the same rows, and ask the gate."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from sft_core import steps
from sft_core.errors import Failure
from sft_core.recipe import Resolved
from sft_core.release.export import GROUPS, WEIGHT_FILES, model_id
from sft_core.store.champions import Champion, champion_folder, read_champions
from sft_core.store.contents import is_whole
from sft_core.store.home import Home
from sft_core.store.outputs import Output, Work, part_of
from sft_core.store.runs import Decision, Metrics
from sft_core.validation.gate import judge
from sft_core.validation.metrics import metrics_of
from sft_core.validation.scoring import SCORES

Do = Callable[[Work], Output]


@dataclass(frozen=True)
class Validation:
    candidate: str
    against: str | None
    """The champion's id, or None for the base model."""
    metrics: Metrics
    reference: Metrics
    decision: Decision


def validate(
    home: Home,
    resolved: Resolved,
    inputs: steps.Downloaded,
    examples: Output,
    tokens: Output,
    trained: Output,
    do: Do,
) -> Validation:
    recipe, champion = resolved.recipe, read_champions(home, resolved.line).current
    candidate = model_id(trained, inputs.weights)
    if champion and champion.id == candidate:
        decision = champion.decision.but(reason="This model already is the champion.")
        return Validation(candidate, candidate, champion.metrics, champion.metrics, decision)

    holdout = tokens.part("holdout")
    ours = do(
        steps.score(recipe, holdout, inputs.tokenizer, inputs.weights, steps.model_of(trained))
    )
    seen = [np.load(trained.folder / GROUPS)]
    if champion:
        folder = champion_folder(home, resolved.line, champion.id)
        theirs = do(_score_champion(resolved, champion, folder, inputs, examples, do))
        seen.append(np.load(folder / GROUPS))
    else:
        theirs = do(steps.score(recipe, holdout, inputs.tokenizer, inputs.weights, None))

    scores, reference = _paired(ours, theirs, np.concatenate(seen))
    decision = judge(recipe.gate, scores, reference, has_champion=champion is not None)
    return Validation(
        candidate,
        champion.id if champion else None,
        metrics_of(scores),
        metrics_of(reference),
        decision,
    )


def _score_champion(
    resolved: Resolved,
    champion: Champion,
    folder: Path,
    inputs: steps.Downloaded,
    examples: Output,
    do: Do,
) -> Work:
    """Tonight's held-out rows, through the champion's own prompt, template, tokenizer and base."""
    if not is_whole(folder, champion.files):
        raise Failure(
            f"The champion in {folder} is damaged or missing, so nothing can be compared with it. "
            f"Restore it, or move {folder.parent} away to start again from the base model."
        )
    now, then = resolved.recipe, champion.recipe
    # Which tokens are scored must be the same for both, or their losses would not compare.
    scored = {key: getattr(now.data, key) for key in ("train_on", "max_length", "too_long")}
    recipe = now.but(model=then.model, lora=then.lora, data=then.data.but(**scored))
    tokenizer = part_of(folder, champion.files, "tokenizer")
    rendered = do(
        steps.template(recipe, examples.part("rows/holdout.parquet"), tokenizer, inputs.files)
    )
    tokens = do(steps.tokenize(recipe, rendered.part("rows"), tokenizer, inputs.files))
    if not tokens.figures.get("holdout"):
        raise Failure(
            "The champion cannot read any of the held-out rows: "
            f"{', '.join(rendered.figures['reasons'] or tokens.figures['reasons']) or 'too long'}. "
            "Give the recipe another name, to start a champion of its own."
        )
    weights = inputs.weights
    if then.lora.rank and weights.digest != champion.base_digest:
        weights = do(steps.weights(champion.base)).part("weights")
        if weights.digest != champion.base_digest:
            raise Failure(
                f"The champion's base model, {champion.base.name}, has been changed. "
                f"Restore it, or move {folder.parent} away to start again from the new one."
            )
    model = part_of(folder, champion.files, "model", WEIGHT_FILES)
    return steps.score(recipe, tokens.part("holdout"), tokenizer, weights, model)


def _paired(ours: Output, theirs: Output, seen: np.ndarray) -> tuple[pd.DataFrame, pd.DataFrame]:
    first, second = (
        pd.read_parquet(each.folder / SCORES).set_index("id") for each in (ours, theirs)
    )
    first = first[first.index.isin(second.index) & ~first.group.isin(seen)]
    if first.empty:
        raise Failure(
            "The champion was trained on every held-out row, so the two cannot be compared. "
            "Restore the split, or give the recipe another name."
        )
    return first, second.loc[first.index]
