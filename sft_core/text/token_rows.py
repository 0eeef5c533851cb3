"""Tokenized rows on disk: four flat arrays, memory-mapped by whoever reads them.

There is no label array: each label is its token's own id, so spans suffice. There are no file names
or row numbers either, so the same examples give the same bytes, and are not trained on twice.
An example that an epoch sees several times is listed that often, and its ids are stored once.
An example's own sequences are followed by its *choices*: those of a held-out row with a label, or
the rejected answer of a preference pair, which has no label. A solution that is judged step by step
has a label's choices for each step in turn.
"""

from array import array
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from sft_core.text.encoding import Encoded, Masked

_EXAMPLE = np.dtype([
    ("id", "<u8"), ("group", "<u8"), ("label", "<i8"),
    ("first", "<i8"), ("sequences", "<i8"), ("choices", "<i8"),
])  # fmt: skip
_SEQUENCE = np.dtype([("start", "<i8"), ("length", "<i8"), ("first", "<i8"), ("spans", "<i8")])
_ID_BYTES = 4
_FILES = ("ids", "spans", "sequences", "examples")


class Tokens(NamedTuple):
    """One sequence, and the positions in it whose ids are to be predicted."""

    ids: NDArray[np.int32]
    targets: NDArray[np.int64]

    @classmethod
    def spanning(cls, ids: Sequence[int] | NDArray, spans: Sequence[Sequence[int]]) -> Self:
        # Nothing predicts the very first token.
        targets = [np.arange(max(start, 1), end) for start, end in spans]
        return cls(np.array(ids, np.int32), np.concatenate(targets))


class TokenWriter(ExitStack):
    def __init__(self, folder: Path, with_choices: bool) -> None:
        super().__init__()
        folder.mkdir()
        self._with_choices = with_choices
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in _FILES}
        self._ids = self._spans = self._sequences = 0

    def add(self, identity: int, group: int, label: int, encoded: Encoded) -> None:
        choices = encoded.rejected
        if self._with_choices and encoded.choices:
            choices = [
                Masked.continuing(*each) for each in product(encoded.prompts, encoded.choices)
            ]
        counts = (label, self._sequences, len(encoded.sequences), len(choices))
        self._files["examples"].write(array("Q", (identity, group)))
        self._files["examples"].write(array("q", counts))
        for ids, spans in (*encoded.sequences, *choices):
            extent = (self._ids, len(ids), self._spans, len(spans))
            self._files["sequences"].write(array("q", extent))
            self._files["ids"].write(array("i", ids))
            self._files["spans"].write(array("i", [edge for span in spans for edge in span]))
            self._ids += len(ids)
            self._spans += len(spans)
            self._sequences += 1

    def copy(self, rows: "TokenRows", which: slice, ids: NDArray, groups: NDArray) -> None:
        """Add a stretch of the distinct examples of `rows`, under new ids and groups."""
        if not len(examples := rows.examples[rows.distinct[which]]):
            return
        first, last = examples["first"][0], examples[-1]
        sequences = rows._sequences[
            first : last["first"] + last["sequences"] + last["choices"]
        ].copy()
        start, first_span = sequences["start"][0], sequences["first"][0]
        tokens, spans = int(sequences["length"].sum()), int(sequences["spans"].sum())
        examples["id"], examples["group"] = ids, groups
        examples["first"] += self._sequences - first
        sequences["start"] += self._ids - start
        sequences["first"] += self._spans - first_span
        self._files["examples"].write(examples.tobytes())
        self._files["sequences"].write(sequences.tobytes())
        self._files["spans"].write(rows._spans[first_span:][:spans].tobytes())
        with (rows.folder / "ids").open("rb") as file:  # A map would stay in memory.
            file.seek(start * _ID_BYTES)
            self._files["ids"].write(file.read(tokens * _ID_BYTES))
        self._ids += tokens
        self._spans += spans
        self._sequences += len(sequences)


def repeat_examples(folder: Path, times: NDArray[np.integer]) -> None:
    if (times > 1).any():
        np.fromfile(folder / "examples", _EXAMPLE).repeat(times).tofile(folder / "examples")


class TokenRows:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.examples = np.fromfile(folder / "examples", _EXAMPLE)
        self._sequences = np.fromfile(folder / "sequences", _SEQUENCE)
        self._spans = np.fromfile(folder / "spans", np.int32).reshape(-1, 2)

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def ids(self) -> NDArray[np.int32]:
        return np.memmap(self.folder / "ids", np.int32, mode="r")

    @cached_property
    def distinct(self) -> NDArray[np.intp]:
        """The examples that are not a repeat of the one before."""
        return np.flatnonzero(np.diff(self.examples["first"], prepend=-1))

    @property
    def groups_to_shuffle(self) -> NDArray[np.uint64]:
        """A group's rows stay together in an epoch. Each repeat of it goes to another place."""
        firsts = self.examples["first"]
        repeat = np.arange(len(self)) - np.searchsorted(firsts, firsts)
        return self.examples["group"] + repeat.astype(np.uint64)

    @property
    def has_pairs(self) -> bool:
        return bool(_rejected_counts(self.examples).any())

    def sizes(self) -> tuple[NDArray[np.int64], NDArray[np.intp], NDArray[np.int64]]:
        """For each sequence that is not a label's choice: its length, its example's place among
        the distinct ones, and its number of trained tokens."""
        examples = self.examples[self.distinct]
        owners = np.arange(len(examples)).repeat(examples["sequences"] + examples["choices"])
        is_own = np.arange(len(owners)) < _ends_of_trained(examples)[owners]
        sequences = self._sequences[is_own]
        before = np.concatenate([[0], np.cumsum(self._spans[:, 1] - self._spans[:, 0])])
        trained = before[sequences["first"] + sequences["spans"]] - before[sequences["first"]]
        return sequences["length"], owners[is_own], trained

    def lengths(self) -> NDArray[np.int64]:
        """Each example's number of tokens, without a label's choices."""
        before = np.concatenate([[0], np.cumsum(self._sequences["length"])])
        return before[_ends_of_trained(self.examples)] - before[self.examples["first"]]

    def fingerprints(self, examples: NDArray[np.intp]) -> NDArray[np.uint64]:
        """A hash of each one's ids, mask and choices, which is all that a model gets of it."""
        table, ids = self._sequences.view(np.int64).reshape(-1, 4), np.asarray(self.ids)

        def fingerprint(first: int, own: int, choices: int) -> int:
            hashed = xxhash.xxh3_64(seed=own)
            for start, length, first_span, spans in table[first : first + own + choices].tolist():
                hashed.update(array("q", (length, spans)))
                hashed.update(ids[start : start + length].data)
                hashed.update(self._spans[first_span : first_span + spans].tobytes())
            return hashed.intdigest()

        places = self.examples[examples][["first", "sequences", "choices"]].tolist()
        return np.fromiter((fingerprint(*each) for each in places), np.uint64)

    @property
    def longest(self) -> int:
        return int(self._sequences["length"].max())

    def longest_of(self, examples: NDArray[np.intp]) -> list[Tokens]:
        """The most of these examples that cannot be split: one sequence, or a pair's."""
        if self.has_pairs:
            example = examples[self.lengths()[examples].argmax()]
            return self.sequences(example) + self.choices(example)
        firsts, repeats = np.unique(self.examples["first"], return_counts=True)
        lengths = np.maximum.reduceat(self._sequences["length"], firsts).repeat(repeats)
        example = examples[lengths[examples].argmax()]
        return [max(self.sequences(example), key=lambda sequence: len(sequence.ids))]

    def sequences(self, example: int) -> list[Tokens]:
        _, _, _, first, count, _ = self.examples[example]
        return [self._sequence(first + index) for index in range(count)]

    def choices(self, example: int) -> list[Tokens]:
        """The prompt followed by each label's choice, or a pair's rejected sequences."""
        _, _, _, first, skipped, count = self.examples[example]
        return [self._sequence(first + skipped + index) for index in range(count)]

    def stable_sample(self, count: int | None) -> NDArray[np.intp]:
        """The examples with the lowest hashes, group by group: a stable choice as data grows.
        It has up to `count` of those with a label, and then as many of those without."""
        examples = self.examples[self.distinct]
        order = np.lexsort((examples["id"], examples["group"]))
        has_label = examples["label"][order] >= 0
        return self.distinct[np.concatenate([order[has_label][:count], order[~has_label][:count]])]

    def _sequence(self, index: int) -> Tokens:
        start, length, first, count = self._sequences[index]
        spans = self._spans[first : first + count].tolist()
        return Tokens.spanning(self.ids[start : start + length], spans)


def _rejected_counts(examples: NDArray) -> NDArray[np.int64]:
    return examples["choices"] * (examples["label"] < 0)


def _ends_of_trained(examples: NDArray) -> NDArray[np.int64]:
    return examples["first"] + examples["sequences"] + _rejected_counts(examples)
