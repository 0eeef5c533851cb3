"""What a chat model writes for a few held-out prompts: to be read, and for its length.

It adds the columns `written_prompt`, `written_text`, `written_tokens` and `written_cut_off` to the
model's scores. They are empty for the other rows.
"""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd

from sft_core.base.errors import Failure
from sft_core.data.source import RowTable
from sft_core.evaluation.answering import queries_of
from sft_core.evaluation.scoring import Evaluator
from sft_core.store import Part
from sft_core.store.models import Model
from sft_core.text.profile import load_tokenizer
from sft_core.text.token_rows import TokenRows

log = logging.getLogger(__name__)

_TO_READ = 4
# For pairs: enough to show that answers have grown by a fifth, in one batch of a GPU.
_TO_MEASURE = 64
_FEWEST_TOKENS, _MOST_TOKENS = 128, 1024
_MOST_TO_READ, _START_OF_A_TEXT = 256, 48


def prompts_of(evaluator: Evaluator, model: Model, table: RowTable) -> Part:
    """The rows with only their responses as targets, which shows where each prompt ends."""
    recipe = evaluator.recipe
    if recipe.data.train_on == "all":
        recipe = recipe.but(data=recipe.data.but(train_on="response"))
    return replace(evaluator, recipe=recipe).tokens(model, table)


def with_written(
    evaluator: Evaluator, model: Model, tokens: Part, scores: pd.DataFrame, name: str
) -> pd.DataFrame:
    """The model answers the first prompts greedily, with room for twice their longest answer. Of a
    plain text, it is given the start."""
    rows = TokenRows(tokens.path)
    places = pd.Series(rows.distinct, rows.examples["id"][rows.distinct])
    asked = scores.drop_duplicates("group").index.intersection(places.index, sort=False)
    asked = asked[: _TO_MEASURE if rows.has_pairs else _TO_READ]
    if asked.empty:
        return scores
    answers = (half(each) for each in places[asked] for half in (rows.sequences, rows.choices))
    longest = max(sum(len(each.targets) for each in answer) for answer in answers)
    most = _MOST_TOKENS if rows.has_pairs else _MOST_TO_READ
    room = int(np.clip(2 << longest.bit_length(), _FEWEST_TOKENS, most))
    queries = []
    for query, place in zip(queries_of(tokens, asked), places[asked], strict=True):
        ids = rows.sequences(place)[0].ids
        start = ids[: min(len(ids) // 2, _START_OF_A_TEXT)].tolist()
        prompt = query.prompt if len(query.prompt) > 1 else start
        queries.append(query._replace(prompt=prompt, max_new_tokens=room))
    try:
        written = pd.DataFrame(evaluator.inference(model, f"the {name}").generate(queries), asked)
    except Failure as failure:
        if rows.has_pairs:
            raise
        log.warning("The report will not show what the %s writes: %s", name, failure)
        return scores  # No metric needs it.
    prompts = load_tokenizer(model.tokenizer.path).decode_batch([each.prompt for each in queries])
    written = written.astype({"tokens": float, "cut_off": float}).assign(prompt=prompts)
    return scores.join(written.add_prefix("written_"))
