"""Lays sequences out as one prefix tree, so that a token which several share is computed once.

    rows        A B C D x      layout     A B C D   E F   G        ← one segment for each row
                A B E F y      position   0 1 2 3   2 3   0
                G z

A segment is what a row adds to the tree. Its queries attend to the row's whole path, which ends
with the segment itself: causal attention, aligned at the bottom right. A row's last token is only
ever predicted, so it is not in the layout, unless the row is a `WholeRow`. This file is all NumPy;
no kernel is called here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from sft_core.text.token_rows import Tokens

Indices = NDArray[np.int64]


class WholeRow(Tokens):
    """A row that goes through the model to its very end, as a router's loss counts every token."""


@dataclass(frozen=True)
class Tree:
    ids: Indices
    positions: Indices
    query_offsets: Indices
    """Segment i is `ids[query_offsets[i]:query_offsets[i + 1]]`."""
    keys: Indices
    key_offsets: Indices
    """Segment i attends to the places `keys[key_offsets[i]:key_offsets[i + 1]]`."""
    label_places: Indices
    label_ids: Indices
    """The output at each label's place should predict its id. At a branch, a place has several."""
    labels_of: list[Indices]
    """For each sequence, in the order given, which of the labels are its targets."""
    places_of: list[Indices]
    """For each sequence, in any order, the places of its tokens."""

    @property
    def row_counts(self) -> Indices:
        """How many sequences pass through each place."""
        return np.bincount(np.concatenate(self.places_of))

    @property
    def label_counts(self) -> Indices:
        return np.bincount(np.concatenate(self.labels_of))


def build_tree(sequences: Sequence[Tokens]) -> Tree:
    inputs = [inputs_of(sequence) for sequence in sequences]
    ids, positions, paths, places_of = [], [], [], []
    pairs: dict[int, Indices] = {}
    previous, path, size = inputs[0][:0], np.arange(0), 0
    for index in sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes()):
        shared, length = common_length(previous, inputs[index]), len(inputs[index])
        path = np.concatenate([path[:shared], np.arange(size, size + length - shared)])
        places_of.append(path)
        if length > shared:
            ids.append(inputs[index][shared:])
            positions.append(np.arange(shared, length))
            paths.append(path)
        previous, size = inputs[index], size + length - shared
        tokens, targets = sequences[index]
        pairs[index] = path[targets - 1] << 32 | tokens[targets]

    in_order = [pairs[index] for index in range(len(inputs))]
    labels, which = np.unique(np.concatenate(in_order), return_inverse=True)
    return Tree(
        ids=np.concatenate(ids).astype(np.int64),
        positions=np.concatenate(positions),
        query_offsets=_offsets(ids),
        keys=np.concatenate(paths),
        key_offsets=_offsets(paths),
        label_places=labels >> 32,
        label_ids=labels & 0xFFFFFFFF,
        labels_of=np.split(which, _offsets(in_order)[1:-1]),
        places_of=places_of,
    )


def tree_size(sequences: Sequence[Tokens]) -> int:
    """How many tokens the tree of these sequences would have, without building it."""
    return sum(queries for queries, _ in segment_lengths(sequences))


def segment_lengths(sequences: Sequence[Tokens]) -> list[tuple[int, int]]:
    """How many queries and keys each segment of their tree would have."""
    inputs = sorted(map(inputs_of, sequences), key=lambda ids: ids.tobytes())
    shared = [0, *map(common_length, inputs, inputs[1:])]
    lengths = zip(map(len, inputs), shared, strict=False)
    return [(length - common, length) for length, common in lengths if length > common]


def containing(sequences: Sequence[Tokens]) -> list[int]:
    """For each sequence, the index of one whose inputs begin with its own, and are not the start of
    any longer one's. A pass over those few gives the outputs of them all."""
    inputs = [inputs_of(each).tobytes() for each in sequences]
    found = list(range(len(inputs)))
    for later, index in pairwise(sorted(found, key=inputs.__getitem__, reverse=True)):
        if inputs[later].startswith(inputs[index]):
            found[index] = found[later]
    return found


def inputs_of(sequence: Tokens) -> NDArray[np.int32]:
    return sequence.ids if isinstance(sequence, WholeRow) else sequence.ids[: sequence.targets[-1]]


def common_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def _offsets(pieces: Sequence[NDArray]) -> Indices:
    return np.cumsum([0, *map(len, pieces)])
