"""How an engine gives verdicts on rows in memory: the likelihood of each choice, and no more."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from sft_core.inference.model_state import ModelState
from sft_core.inference.scorer import batch_tokens, summed_losses
from sft_core.model.out_of_memory import halving_on_oom
from sft_core.model.paths import ModelPath, PlainPath, TreePath, choose_path, obstacle_in_config
from sft_core.model.spec import Runtime
from sft_core.model.tree import common_length
from sft_core.text.token_rows import Tokens

_PROBE_LENGTH = 48


class Case(NamedTuple):
    """A prompt, and the ids that follow it under each label."""

    prompt: np.ndarray
    choices: list[list[int]]

    @property
    def length(self) -> int:
        return len(self.prompt) + max(map(len, self.choices))

    def sequences(self) -> list[Tokens]:
        start = len(self.prompt)
        whole = (np.concatenate([self.prompt, choice]) for choice in self.choices)
        return [Tokens.spanning(ids, [(start, len(ids))]) for ids in whole]


class Judge:
    def __init__(self, model: Any, state: ModelState, runtime: Runtime, probe: np.ndarray) -> None:
        """`probe` has the ids of some text, for the self-check."""
        state.reset()
        path, _ = choose_path(model, probe, _PROBE_LENGTH, runtime.share_prefixes)
        path.close()
        self._model, self._state, self._can_share = model, state, path.name == "tree"
        self._most_rows = runtime.micro_batch_size
        self.positions = 0
        """How many have gone through the model."""
        self.log_likelihoods([Case(probe, [[0]])])  # A broken model must fail now, not row by row.

    def log_likelihoods(self, cases: Sequence[Case]) -> list[np.ndarray]:
        """Of each case's choices. One that is longer than the model's chunk takes the plain path,
        and the others still share their prefixes."""
        by_path: dict[type[ModelPath], list[int]] = {}
        for index, case in enumerate(cases):
            shares = self._can_share and not obstacle_in_config(self._model, case.length)
            by_path.setdefault(TreePath if shares else PlainPath, []).append(index)
        found: dict[int, np.ndarray] = {}
        for kind, indexes in by_path.items():
            path = self._state.path(kind, self._model)
            batches = _as_trees if kind is TreePath else _as_padded
            for batch in batches(cases, indexes, batch_tokens(path), self._most_rows):
                weighed = halving_on_oom(partial(self._weigh, path), [cases[i] for i in batch])
                found.update(zip(batch, weighed, strict=True))
        return [found[index] for index in range(len(cases))]

    def _weigh(self, path: ModelPath, batch: list[Case]) -> list[np.ndarray]:
        sequences = list(chain.from_iterable(case.sequences() for case in batch))
        losses = iter(summed_losses(path, sequences, in_float32=True))
        self.positions += path.cost(sequences)
        return [-np.array(list(islice(losses, len(case.choices)))) for case in batch]


def _as_trees(
    cases: Sequence[Case], indexes: list[int], budget: int, most_rows: int | None
) -> Iterator[list[int]]:
    """In sorted order, each prompt adds to the tree what it does not share with the one before. A
    batch ends where the least is shared, which keeps the solutions to a question together."""
    order = sorted(indexes, key=lambda index: cases[index].prompt.tobytes())
    prompts = [cases[index].prompt for index in order]
    shared = np.array([0, *(common_length(*pair) for pair in pairwise(prompts)), 0])
    sizes = np.cumsum([0, *(cases[index].length for index in order)] - np.roll(shared, 1))
    start = 0
    while start < len(order):
        fitting = np.searchsorted(sizes, sizes[start] + budget - shared[start], "right") - 1
        last = min(max(int(fitting), start + 1), start + (most_rows or len(order)))
        end = min(range(last, (start + last) // 2, -1), key=shared.__getitem__)
        yield order[start:end]
        start = end


def _as_padded(
    cases: Sequence[Case], indexes: list[int], budget: int, most_rows: int | None
) -> Iterator[list[int]]:
    order = iter(sorted(indexes, key=lambda index: -cases[index].length))
    for longest in order:
        rows = min(budget // cases[longest].length, most_rows or budget)
        yield [longest, *islice(order, max(rows - 1, 0))]
