"""Which examples make each optimizer step, and how it is split over ranks and micro-batches."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import count
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from sft_core.text.token_rows import TokenRows, Tokens
from sft_core.training.job import TrainingSettings

Batch = list[Tokens]
Item = TypeVar("Item")

# A larger group is shuffled in runs of this many, so that no step is all of one kind.
_LONGEST_RUN = 8


class BatchSchedule:
    """The examples of each step. They depend only on the seed, the step's number and the data."""

    def __init__(self, groups: NDArray[np.uint64], batch_size: int, seed: int) -> None:
        self._batch_size = batch_size
        self.steps = self.steps_per_epoch = math.ceil(len(groups) / batch_size)
        self._order: Callable[[int], NDArray[np.intp]]
        self._order = lru_cache(maxsize=1)(partial(shuffled, groups, seed))

    @classmethod
    def of(
        cls, rows: TokenRows, settings: TrainingSettings, order: NDArray[np.intp] | None = None
    ) -> Self:
        """With as many `steps` as the settings ask for. An increment has its own `order` of the
        examples, which it goes through once."""
        schedule = cls(rows.groups_to_shuffle, settings.batch_size, settings.seed)
        if order is None:
            for_epochs = math.ceil((settings.epochs or 1) * schedule.steps_per_epoch)
            schedule.steps = settings.max_steps or for_epochs
        else:
            schedule.steps = schedule.steps_per_epoch = math.ceil(len(order) / settings.batch_size)
            schedule._order = lambda _epoch: order
        return schedule

    def examples(self, step: int) -> NDArray[np.intp]:
        epoch, index = divmod(step, self.steps_per_epoch)
        return self._order(epoch)[index * self._batch_size :][: self._batch_size]

    def reached(self) -> NDArray[np.intp]:
        """The examples that its steps train on."""
        return self._order(0)[: self.steps * self._batch_size]

    def tokens(self, rows: TokenRows) -> int:
        """Those of all its steps."""
        (epochs, more), lengths = divmod(self.steps, self.steps_per_epoch), rows.lengths()
        last = self._order(epochs)[: more * self._batch_size]
        return int(epochs * lengths[self._order(0)].sum() + lengths[last].sum())


def shuffled(groups: NDArray[np.uint64], seed: int, epoch: int) -> NDArray[np.intp]:
    """An order of the examples that have these groups, in which a group stays together."""
    random = np.random.RandomState([seed, epoch])  # NumPy never changes its stream.
    order = random.permutation(len(groups))
    order = order[np.argsort(groups[order], kind="stable")]
    place_in_group = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    runs = np.cumsum(place_in_group % _LONGEST_RUN == 0) - 1
    return order[np.argsort(random.permutation(runs[-1] + 1)[runs], kind="stable")]


def split_step(
    groups: Sequence[list[Item]],
    ranks: int,
    cost: Callable[[list[Item]], int],
    max_tokens: int,
    max_items: int | None,
    memory_holds: Callable[[list[Item]], bool] = lambda batch: True,
) -> list[list[list[Item]]]:
    """Split a step into as few, and as even, waves as can be. A wave has a micro-batch per rank.

    An item, which is a sequence or a preference pair, stays whole. ZeRO needs every rank to run
    every wave, so a micro-batch may come out empty.
    """
    everything = [item for group in groups for item in group]
    total, most = cost(everything), max_items or len(everything)

    def fits(batch: list[Item], tokens: float) -> bool:
        if len(batch) == 1:
            return True
        return len(batch) <= most and cost(batch) <= tokens and memory_holds(batch)

    if ranks == 1 and fits(everything, max_tokens):
        return [[everything]]
    least = min(sum(cost([item]) for item in everything), total)
    for_tokens = min(math.ceil(least / max_tokens), len(everything))
    fewest = max(for_tokens, math.ceil(len(everything) / most))
    for waves in count(math.ceil(fewest / ranks)):
        batches: list[list[Item]] = [[] for _ in range(waves * ranks)]
        loads = [0] * len(batches)
        # A group stays whole, to share its prefix, unless it is well over one batch's share.
        share = min(max_tokens, 1.25 * total / len(batches))
        pieces = [piece for group in groups for piece in _pieces(group, lambda b: fits(b, share))]  # noqa: B023
        for piece in sorted(pieces, key=cost, reverse=True):
            by_load = sorted(range(len(batches)), key=loads.__getitem__)
            roomy = (i for i in by_load if fits(batches[i] + piece, max_tokens))
            if (lightest := next(roomy, None)) is None:
                break
            batches[lightest] += piece
            loads[lightest] = cost(batches[lightest])
        else:
            # A wave lasts as long as its largest batch, so batches of like size go together.
            batches.sort(key=cost, reverse=True)
            in_waves = [batches[start : start + ranks] for start in range(0, len(batches), ranks)]
            return [wave for wave in in_waves if wave[0]]
    raise AssertionError("one item to a batch always fits")


def _pieces(group: list[Item], fits: Callable[[list[Item]], bool]) -> Iterator[list[Item]]:
    if fits(group):
        yield group
    else:
        yield from _pieces(group[: len(group) // 2], fits)
        yield from _pieces(group[len(group) // 2 :], fits)
