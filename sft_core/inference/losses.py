"""How an engine computes losses: which path each row takes, and which rows share a batch."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np

from sft_core.base.errors import Failure
from sft_core.inference.interface import Losses, Sequences
from sft_core.memory.budget import CPU, GPU
from sft_core.model.out_of_memory import halving_on_oom
from sft_core.model.paths import ModelPath, PlainPath, TreePath, choose_path, obstacle_in_config
from sft_core.model.spec import Runtime
from sft_core.model.tree import common_length, containing, inputs_of
from sft_core.text.token_rows import Tokens

log = logging.getLogger(__name__)

_PROBE_LENGTH = 48
# In budgets. A GPU's is never stretched, as a loaded model reserves the memory for just that much.
_WORTH_SHARING, _STRETCH = 1 / 8, 4


class Scorer:
    """For one loaded model and adapter, on which it runs the fast path's self-check once."""

    def __init__(
        self,
        model: Any,
        runtime: Runtime,
        open_path: Callable[[type[ModelPath]], ModelPath],
    ) -> None:
        """`open_path` makes the model ready for a path, and undoes what the last one changed."""
        self._model, self._runtime, self._open_path = model, runtime, open_path
        self._is_checked = False
        self._plain_because: str | None = None

    def plain_because(self, ids: np.ndarray, longest: int) -> str | None:
        """Why not all rows of up to this length can take the fast path. `ids` are real text."""
        if self._runtime.share_prefixes and (obstacle := obstacle_in_config(self._model, longest)):
            log.warning("Using the plain path: %s", obstacle)
            return obstacle
        return self._self_check(ids, longest)

    def losses(
        self,
        rows: Sequence[Sequences],
        in_float32: bool,
        plain: bool,
        on_batch: Callable[[int], None] | None,
    ) -> Losses:
        found: dict[int, np.ndarray] = {}
        positions = 0

        def compute(path: ModelPath, batch: list[int]) -> list[np.ndarray]:
            nonlocal positions
            sequences = list(chain.from_iterable(rows[index] for index in batch))
            sums = iter(_summed_losses(path, sequences, in_float32))
            positions += path.cost(sequences)
            return [np.array(list(islice(sums, len(rows[index])))) for index in batch]

        for kind, indexes in self._by_path(rows, plain).items():
            path = self._open_path(kind)
            in_rows = partial(_as_padded, mixes_lengths=path.device.type == "cuda")
            batches = _as_trees if kind is TreePath else in_rows
            for batch in batches(rows, indexes, _budget(path), self._runtime.micro_batch_size):
                found.update(zip(batch, halving_on_oom(partial(compute, path), batch), strict=True))
                if on_batch:
                    on_batch(len(batch))
        return Losses([found[index] for index in range(len(rows))], positions)

    def _by_path(self, rows: Sequence[Sequences], plain: bool) -> dict[type[ModelPath], list[int]]:
        """A row that is longer than the model's chunk takes the plain path, and the others still
        share their prefixes."""
        can_share = rows and not plain and not self._self_check(rows[0][0].ids, _PROBE_LENGTH)
        by_path: dict[type[ModelPath], list[int]] = {}
        for index, row in enumerate(rows):
            shares = can_share and not obstacle_in_config(self._model, _length(row))
            by_path.setdefault(TreePath if shares else PlainPath, []).append(index)
        return by_path

    def _self_check(self, ids: np.ndarray, longest: int) -> str | None:
        if not self._is_checked:
            self._open_path(PlainPath)
            wanted = self._runtime.share_prefixes
            path, self._plain_because = choose_path(self._model, ids, longest, wanted)
            path.close()
            self._is_checked = True
        return self._plain_because


def _summed_losses(path: ModelPath, sequences: list[Tokens], in_float32: bool) -> list[float]:
    sums = [float(each.sum()) for each in path.losses(sequences, in_float32)]
    if not np.isfinite(sums).all():
        raise Failure("The model gives a loss that is not a number. Try a wider model.dtype.")
    return sums


def _budget(path: ModelPath) -> int:
    """How many positions to send through the model at once."""
    # The plain path holds the logits of all its labels at once, which leaves room for fewer.
    enough = (GPU if path.device.type == "cuda" else CPU).enough_tokens
    return enough // (4 if path.name == "plain" else 1)


def _as_trees(
    rows: Sequence[Sequences], indexes: list[int], budget: int, most_rows: int | None
) -> Iterator[list[int]]:
    """In sorted order, each row adds to the tree what it does not share with the one before. A
    batch ends where the least is shared, which keeps the solutions to a question together. If the
    next would still repeat much of it, as with a search's beams, it may outgrow the budget."""
    trunks = {index: max(map(inputs_of, rows[index]), key=len) for index in indexes}
    order = sorted(indexes, key=lambda index: trunks[index].tobytes())
    shared = np.array([0, *(common_length(trunks[a], trunks[b]) for a, b in pairwise(order)), 0])
    sizes = np.cumsum([0, *(TreePath.cost(rows[index]) for index in order)] - np.roll(shared, 1))

    def best_end(start: int, positions: int) -> int:
        fitting = np.searchsorted(sizes, sizes[start] + positions - shared[start], "right") - 1
        last = min(max(int(fitting), start + 1), start + (most_rows or len(order)))
        return min(range(last, (start + last) // 2, -1), key=shared.__getitem__)

    start = 0
    while start < len(order):
        if shared[end := best_end(start, budget)] > _WORTH_SHARING * budget:
            end = best_end(start, min(_STRETCH * budget, GPU.enough_tokens))
        yield order[start:end]
        start = end


def _as_padded(
    rows: Sequence[Sequences],
    indexes: list[int],
    budget: int,
    most_rows: int | None,
    mixes_lengths: bool,
) -> Iterator[list[int]]:
    """From the longest row to the shortest, so that a batch has little padding. Only a GPU gains
    from padding a row to another's length, and that moves the output of a few models."""
    batch: list[int] = []
    lines = 0
    for index in sorted(indexes, key=lambda index: -_length(rows[index])):
        own = len(set(containing(rows[index])))
        width = _length(rows[batch[0] if batch else index])
        fits = (lines + own) * width <= budget and (mixes_lengths or _length(rows[index]) == width)
        if batch and (len(batch) == most_rows or not fits):
            yield batch
            batch, lines = [], 0
        batch.append(index)
        lines += own
    yield batch


def _length(row: Sequences) -> int:
    return max(len(each.ids) for each in row)
