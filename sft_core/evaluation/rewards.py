"""The implicit rewards of preference pairs, and the length of a model's own answers.

objectives/preference.py lists the columns that this adds to a model's scores.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from sft_core.base.digests import digest_of
from sft_core.base.frozen import Frozen
from sft_core.evaluation.scoring import Evaluator
from sft_core.inference.interface import Sampling
from sft_core.inference.jobs import Executor, GenerationJob, Goal, complete
from sft_core.model.files import untrained
from sft_core.model.spec import Numerics
from sft_core.store import Figures, Part, Work
from sft_core.store.models import Model
from sft_core.text.token_rows import TokenRows, Tokens

_VERSION, _LENGTHS = "1", "lengths.parquet"
# Enough to show that answers have grown by a fifth, in one batch of a GPU.
_PROMPTS = 64
_FEWEST_TOKENS, _MOST_TOKENS = 128, 1024


class WritingSettings(Frozen):
    model: Numerics
    prompts: str
    """Their digest."""
    max_tokens: int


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


def with_written_lengths(
    evaluator: Evaluator, model: Model, tokens: Part, scores: pd.DataFrame, name: str
) -> pd.DataFrame:
    """The model answers the first prompts greedily, with room for twice their longest answer."""
    if not (rows := TokenRows(tokens.path)).has_pairs:
        return scores
    examples = _places(rows, asked := scores.drop_duplicates("group").index[:_PROMPTS])
    firsts = (rows.sequences(each)[0] for each in examples)
    prompts = [ids[: targets[0]].tolist() for ids, targets in firsts]
    longest = max(
        _length(half(each)) for each in examples for half in (rows.sequences, rows.choices)
    )
    room = int(np.clip(2 << longest.bit_length(), _FEWEST_TOKENS, _MOST_TOKENS))
    spec = evaluator.spec(model)
    settings = WritingSettings(model=spec.numerics, prompts=digest_of(prompts), max_tokens=room)
    inputs = {"tokenizer": model.tokenizer, **model.parts}
    how = {"executor": Executor.of(evaluator.replicas, spec), "prompts": prompts, "name": name}
    close = evaluator.replicas.close
    work = Work("write", _VERSION, _write, settings, inputs, how, close, is_inference=True)
    return scores.join(pd.read_parquet(evaluator.do(work).folder / _LENGTHS).set_axis(asked))


def _write(
    settings: WritingSettings,
    output: Path,
    tokenizer: Path,
    executor: Executor,
    prompts: list[list[int]],
    name: str,
    **weights: Path,
) -> Figures:
    job = GenerationJob(
        model=executor.spec(settings.model, **weights).but(tokenizer=tokenizer),
        work=output.parent,
        sampling=Sampling(max_tokens=settings.max_tokens),
        goal=Goal(what=f"Answering with the {name}", samples=0),
    )
    samples = complete(executor.replicas, job, prompts)
    lengths = [(each.tokens, each.cut_off) for each in samples]
    table = pd.DataFrame(lengths, columns=["written_tokens", "written_cut_off"], dtype=float)
    table.to_parquet(output / _LENGTHS)
    return {"prompts": len(prompts)}


def _length(answer: list[Tokens]) -> int:
    return sum(len(each.targets) for each in answer)


def _places(rows: TokenRows, ids: pd.Index) -> list[int]:
    return pd.Index(rows.examples["id"]).get_indexer(ids).tolist()
