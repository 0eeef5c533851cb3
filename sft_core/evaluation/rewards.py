"""The implicit rewards of preference pairs.

objectives/preference.py lists the columns that this adds to a model's scores.
"""

from collections.abc import Mapping

import pandas as pd

from sft_core.evaluation.scoring import Evaluator
from sft_core.model.files import untrained
from sft_core.store import Part
from sft_core.store.models import Model
from sft_core.text.token_rows import TokenRows, Tokens


def references_of(
    evaluator: Evaluator, models: Mapping[str, Model], base_weights: Part
) -> dict[str, Model]:
    """Each model's own: the one that its training started from. But if the first started from
    another of them, it is measured by what it adds to that one, and so are the rest."""
    own = {who: untrained(it, evaluator.do, base_weights) for who, it in models.items()}
    first = next(iter(own.values()))
    weights = [each.trained.digest for each in models.values() if each.trained]
    if not (first.trained and first.trained.digest in weights):
        return own
    alike = [who for who, it in models.items() if it.tokenizer.digest == first.tokenizer.digest]
    return own | dict.fromkeys(alike, first)


def with_rewards(
    evaluator: Evaluator, model: Model, reference: Model, tokens: Part, scores: pd.DataFrame
) -> pd.DataFrame:
    """`scores` are the model's on these rows. They stay as they are if those are not pairs."""
    if not (rows := TokenRows(tokens.path)).has_pairs:
        return scores
    theirs, beta = evaluator.scores(reference, tokens, "the reference"), model.recipe.train.beta
    return scores.assign(
        chosen_reward=beta * (theirs.loss - scores.loss),
        rejected_reward=beta * (scores.choices.map(sum) - theirs.choices.map(sum)),
        reference_loss=theirs.loss,
        rejected_tokens=[_length(rows.choices(each)) for each in _places(rows, scores.index)],
    )


def _length(answer: list[Tokens]) -> int:
    return sum(len(each.targets) for each in answer)


def _places(rows: TokenRows, ids: pd.Index) -> list[int]:
    return pd.Index(rows.examples["id"]).get_indexer(ids).tolist()
