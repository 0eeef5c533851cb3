"""Finds the rows of a table that an earlier output of the same step has already dealt with.

A row's text and its ids depend on nothing but that row. So each output lists a hash of every row
that went into it, and the next one copies the results for the hashes that it has too.
"""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from sft_core.data.tables import Row, read_blocks, rows_in, runs

log = logging.getLogger(__name__)

NEW = -1


class Reuse:
    def __init__(self, table: Path, earlier: Sequence[Path], in_order: bool = False) -> None:
        """With `in_order`, an output is of no use if its rows have been shuffled since."""
        self._table, self._file = table, f"{table.stem}.inputs.npy"
        self.hashes = np.fromiter(_hashes(table), np.uint64)
        self.outputs = np.full(len(self.hashes), NEW, np.int32)
        """For each row, the index of the earlier output that has it, or `NEW`."""
        self.positions = np.zeros(len(self.hashes), np.int64)
        """For each row, its place in that output's list."""
        for index, folder in enumerate(earlier):
            if (folder / self._file).exists() and (self.outputs == NEW).any():
                self._take_from(index, np.load(folder / self._file), in_order)
        self.new_rows = int((self.outputs == NEW).sum())
        if reused := len(self.hashes) - self.new_rows:
            side = "training" if table.stem == "train" else "held-out"
            log.info(
                f"{reused:,} of {len(self.hashes):,} {side} rows were done before, and are reused"
            )

    def new_rows_by_block(self) -> Iterator[list[Row]]:
        for places, block in read_blocks(self._table):
            yield rows_in(block.filter(self.outputs[places] == NEW))

    def stretches(self, rows: slice) -> Iterator[tuple[slice, int, int]]:
        """Cut these rows into stretches that are all new, or that lie in a row in one output.
        Each is a slice of `rows`, with the index of its output and its first position there."""
        outputs, positions = self.outputs[rows], self.positions[rows]
        breaks = (np.diff(outputs) != 0) | ((np.diff(positions) != 1) & (outputs[1:] != NEW))
        for run in runs(breaks, len(outputs)):
            yield run, int(outputs[run.start]), int(positions[run.start])

    def save(self, output: Path, has_result: NDArray[np.bool_]) -> None:
        np.save(output / self._file, self.hashes[has_result])

    def _take_from(self, index: int, theirs: NDArray[np.uint64], in_order: bool) -> None:
        if not len(theirs):
            return
        order, rows = np.argsort(theirs), np.flatnonzero(self.outputs == NEW)
        positions = order[np.searchsorted(theirs[order], self.hashes[rows]) % len(order)]
        is_there = theirs[positions] == self.hashes[rows]
        rows, positions = rows[is_there], positions[is_there]
        if not in_order or (np.diff(positions) < 0).sum() <= 10 + len(rows) // 100:
            self.outputs[rows], self.positions[rows] = index, positions


def _hashes(table: Path) -> Iterator[int]:
    for _, block in read_blocks(table):
        bodies, labels = block["body"].cast("binary").to_pylist(), block["label"].to_pylist()
        yield from map(xxhash.xxh3_64_intdigest, bodies, (label + 1 for label in labels))
