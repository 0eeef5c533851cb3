"""`Reuse`: which of a step's items, such as rows, an earlier output of that step has dealt with.

An item's result depends on nothing but that item. So each output lists a hash of every item that
went into it, and the next one copies the results for the hashes that it has too.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sft_core.data.tables import runs

NEW = -1


class Reuse:
    def __init__(
        self, hashes: NDArray[np.uint64], earlier: Sequence[Path], file: str, in_order: bool = False
    ) -> None:
        """`file` is the name of the list in each output. With `in_order`, an output is of no use if
        its items have been shuffled since."""
        self.hashes, self._file = hashes, file
        self.outputs = np.full(len(hashes), NEW, np.int32)
        """For each item, the index of the earlier output that has it, or `NEW`."""
        self.positions = np.zeros(len(hashes), np.int64)
        """For each item, its place in that output's list."""
        for index, folder in enumerate(earlier):
            if (folder / file).exists() and self.is_new.any():
                self._take_from(index, np.load(folder / file), in_order)

    @property
    def is_new(self) -> NDArray[np.bool_]:
        return self.outputs == NEW

    def by_output(
        self, items: slice = slice(None)
    ) -> Iterator[tuple[int, NDArray[np.intp], NDArray[np.int64]]]:
        """The index of each output that has some of these items, their places among `items`, and
        their positions there."""
        outputs, positions = self.outputs[items], self.positions[items]
        for index in sorted(set(outputs.tolist()) - {NEW}):
            found = np.flatnonzero(outputs == index)
            yield index, found, positions[found]

    def stretches(self, items: slice = slice(None)) -> Iterator[tuple[slice, int, int]]:
        """Cut these items into stretches that are all new, or that lie in a row in one output.
        Each is a slice of `items`, with the index of its output and its first position there."""
        outputs, positions = self.outputs[items], self.positions[items]
        breaks = (np.diff(outputs) != 0) | ((np.diff(positions) != 1) & (outputs[1:] != NEW))
        for run in runs(breaks, len(outputs)):
            yield run, int(outputs[run.start]), int(positions[run.start])

    def save(self, output: Path, with_results: NDArray | slice = slice(None)) -> None:
        """List the items whose results the output has, in their order there."""
        np.save(output / self._file, self.hashes[with_results])

    def _take_from(self, index: int, theirs: NDArray[np.uint64], in_order: bool) -> None:
        if not len(theirs):
            return
        order, items = np.argsort(theirs), np.flatnonzero(self.is_new)
        positions = order[np.searchsorted(theirs[order], self.hashes[items]) % len(order)]
        is_there = theirs[positions] == self.hashes[items]
        items, positions = items[is_there], positions[is_there]
        if not in_order or (np.diff(positions) < 0).sum() <= 10 + len(items) // 100:
            self.outputs[items], self.positions[items] = index, positions
