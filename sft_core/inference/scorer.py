"""How an engine scores: each row's loss and, in the same pass, the likelihood of its choices."""

import logging
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from tokenizers import Tokenizer

from sft_core.base.errors import Failure
from sft_core.memory.budget import CPU, GPU
from sft_core.model.out_of_memory import halving_on_oom
from sft_core.model.paths import ModelPath
from sft_core.model.spec import ModelSpec
from sft_core.text.profile import load_tokenizer
from sft_core.text.token_rows import TokenRows, Tokens

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 20


def score_examples(
    path: ModelPath, spec: ModelSpec, rows: TokenRows, examples: list[int], name: str | None
) -> pd.DataFrame:
    score_batch = partial(_score_batch, path, rows, load_tokenizer(spec.tokenizer))
    scores: list[dict[str, Any]] = []
    started = reported = time.monotonic()
    for batch in _batches(path, rows, examples, spec.runtime.micro_batch_size):
        scores += halving_on_oom(score_batch, batch)
        is_last = len(scores) == len(examples) and reported > started
        if name and (is_last or time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS):
            log.info("Scoring %s: %.0f%%", name, 100 * len(scores) / len(examples))
            reported = time.monotonic()
    return pd.DataFrame(scores).astype({"id": "uint64", "group": "uint64"} if scores else {})


def summed_losses(path: ModelPath, sequences: list[Tokens], in_float32: bool) -> list[float]:
    sums = [float(each.sum()) for each in path.losses(sequences, in_float32)]
    if not np.isfinite(sums).all():
        raise Failure("The model gives a loss that is not a number. Try a wider model.dtype.")
    return sums


def batch_tokens(path: ModelPath) -> int:
    """How many positions to send through the model at once."""
    # The plain path holds the logits of all its labels at once, which leaves room for fewer.
    enough = (GPU if path.device.type == "cuda" else CPU).enough_tokens
    return enough // (4 if path.name == "plain" else 1)


def _batches(
    path: ModelPath, rows: TokenRows, examples: list[int], most: int | None
) -> Iterator[list[int]]:
    budget = batch_tokens(path)
    batch: list[int] = []
    sequences = []
    for example in examples:
        own = rows.sequences(example) + rows.choices(example)
        sequences += own
        if batch and (len(batch) == most or path.cost(sequences) > budget):
            yield batch
            batch, sequences = [], own
        batch.append(example)
    if batch:
        yield batch


def _score_batch(
    path: ModelPath, rows: TokenRows, tokenizer: Tokenizer, batch: list[int]
) -> Iterator[dict[str, Any]]:
    parts = [(rows.sequences(example), rows.choices(example)) for example in batch]
    every_sequence = [each for sequences, choices in parts for each in sequences + choices]
    has_verdicts = any(choices for _, choices in parts)
    losses = iter(summed_losses(path, every_sequence, in_float32=has_verdicts))
    for example, (sequences, choices) in zip(rows.examples[batch], parts, strict=True):
        targets = [sequence.ids[sequence.targets].tolist() for sequence in sequences]
        yield {
            **{name: example[name] for name in ("id", "group", "label")},
            "loss": sum(next(losses) for _ in sequences),
            "tokens": sum(map(len, targets)),
            # Without special tokens, whose spelling differs from one tokenizer to the next.
            "bytes": max(1, sum(len(tokenizer.decode(ids).encode()) for ids in targets)),
            "choices": np.array([-next(losses) for _ in choices]),
        }
