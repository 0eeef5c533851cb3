"""Which rows ask the same question: for the split, the named sets, and what a model has seen.

Two questions are the same if they differ only in case, spacing and punctuation, or in the
instructions around them. `wrappers` judges one pair. This module finds the pairs that are worth
judging from each question's *outline*, the hashes of its clauses, and reads only their text.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path
from struct import pack
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic_core import from_json
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from xxhash import xxh3_64_intdigest

from sft_core.data.example import question_hash, question_in
from sft_core.data.similarity import SHARED, SharedClauses, ask_the_same, clauses_of
from sft_core.data.tables import NO_LABEL, Row, TableWriter, read_blocks

# A passage that more texts have is a stock phrase, and not a question in that many instructions.
_MOST_TEXTS = 64
# For a wrapper that few texts share, so many places are tried at each end of a text.
_MOST_PLACES = 12
_ONE = np.uint64(1)


@lru_cache(maxsize=64)  # The solutions to a question mostly follow one another.
def outline_of(question: str) -> bytes:
    """A hash of the whole, and one of each clause. Its last bit is set if a wrapper might end."""
    clauses = clauses_of(question)
    whole = " ".join(each.words for each in clauses) or question
    hashes = (xxh3_64_intdigest(it.words.encode()) & ~1 | (it.ending != "word") for it in clauses)
    return pack(f"<{len(clauses) + 1}Q", xxh3_64_intdigest(whole.encode()), *hashes)


def question_of(body: str) -> str:
    example = from_json(body)  # Three times as quick as an `Example`.
    is_verdict = example.get("label") is not None
    return question_in(example.get("fields", {}), example.get("messages", []), is_verdict)


def row_asking(question: str, identity: int = 0, group: int = 0) -> Row:
    """A row that holds a question and nothing else."""
    body = json.dumps({"fields": {"question": question}}, ensure_ascii=False)
    return Row(
        source=0,
        row=0,
        line=0,
        id=identity,
        group=group,
        label=NO_LABEL,
        body=body,
        question=question_hash(question),
        outline=outline_of(question),
    )


def same_questions(*tables: Path) -> NDArray[np.uint64]:
    """For each row of these tables, the `question` of the first row that asks the same."""
    hashes = np.concatenate([pq.read_table(each, columns=["question"])[0] for each in tables])
    texts, distinct = pd.factorize(hashes)
    if not len(distinct):
        return hashes
    is_first = ~pd.Index(texts).duplicated()
    outlines = _Outlines(tables, is_first)
    passages = outlines.shared_passages()
    needed = np.unique(passages.text)
    asked = dict(zip(needed, _questions(tables, is_first & np.isin(texts, needed)), strict=True))
    spellings = pd.Series(range(len(distinct))).groupby(outlines.wholes).transform("first")
    links = _of_last_passages(
        pd.DataFrame(_links(passages, asked), columns=["text", "start", "end"])
    )
    ends = np.concatenate([links, np.column_stack([spellings.index, spellings])]).T
    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (len(distinct),) * 2)
    components = connected_components(graph, directed=False)[1]
    return pd.Series(distinct).groupby(components).transform("first").to_numpy()[texts]


def among(
    tables: Sequence[Path], questions: Iterable[str]
) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """What `same_questions` gives for the tables' rows, and for these questions after them."""
    with TemporaryDirectory() as folder:
        with TableWriter(table := Path(folder, "questions.parquet")) as writer:
            for question in questions:
                writer.add(row_asking(question))
        same = same_questions(*tables, table)
    return same[: len(same) - writer.count], same[len(same) - writer.count :]


def _questions(tables: Sequence[Path], wanted: NDArray[np.bool_]) -> Iterator[str]:
    for places, block in read_blocks(*tables, columns=["body"]) if wanted.any() else ():
        yield from map(question_of, block["body"].filter(wanted[places]).to_pylist())


def _links(passages: pd.DataFrame, asked: dict[int, str]) -> Iterator[tuple[int, ...]]:
    """Each text that has a passage is compared with the one that has least around it.
    For two that ask the same, this gives each text with the passage's start and end in it."""
    clauses = lru_cache(maxsize=4096)(lambda text: clauses_of(asked[text]))
    columns = ["hash", "text", "start", "end", "sharing_head", "sharing_tail"]
    rows: Iterable[tuple[int, ...]] = passages[columns].itertuples(index=False, name=None)
    for _, sharing in groupby(rows, itemgetter(0)):
        found = {text: SharedClauses(clauses(text), *place) for _, text, *place in sharing}
        barest = min(found, key=lambda text: (len(asked[text]), asked[text]))
        for text, passage in found.items():
            if text != barest and ask_the_same(found[barest], passage, len(found)):
                yield from ((it, found[it].start, found[it].end) for it in (barest, text))


def _of_last_passages(links: pd.DataFrame) -> NDArray[np.intp]:
    """A prompt that quotes other questions as examples asks only the last, and joins no others."""
    is_last = (links.end > links.groupby("text").start.transform("max")).to_numpy(bool)
    return links.text.to_numpy(np.intp).reshape(-1, 2)[is_last.reshape(-1, 2).all(axis=1)]


class _Outlines:
    """The distinct texts' outlines, end to end. A passage's hash is the sum of its clauses'."""

    def __init__(self, tables: Sequence[Path], wanted: NDArray[np.bool_]) -> None:
        joined, sizes = bytearray(), list[int]()
        for places, block in read_blocks(*tables, columns=["outline"]):
            outlines = block["outline"].filter(wanted[places]).to_pylist()
            joined += b"".join(outlines)
            sizes += map(len, outlines)
        hashes = np.frombuffer(joined, "<u8")
        self._lengths = np.array(sizes) // hashes.itemsize - 1
        self._firsts = np.cumsum(self._lengths + 1) - self._lengths
        self.wholes = hashes[self._firsts - 1]
        hashes[self._firsts - 1] = 0
        self._may_part = (hashes & _ONE).astype(bool)
        hashes >>= _ONE
        self._sums = np.cumsum(hashes, out=hashes)

    def shared_passages(self) -> pd.DataFrame:
        """Where two texts have the same passage, and it is all of one but for shared wrappers."""
        heads = self._wrappers(from_end=False).set_axis(["text", "start", "sharing_head"], axis=1)
        tails = self._wrappers(from_end=True).set_axis(["text", "end", "sharing_tail"], axis=1)
        cores = self._passages(heads, tails)
        cores = cores[cores.groupby("hash").text.transform("size") <= _MOST_TEXTS]
        # Any other text may have a core too, in a wrapper of its own.
        starts = self._places_of(cores.text, cores.start)
        ends = self._places_of(cores.text, cores.end - 1)
        others = self._passages(
            starts.rename(columns={"place": "start"}).merge(heads, "left").fillna(1).astype(int),
            ends.assign(end=ends.pop("place") + 1).merge(tails, "left").fillna(1).astype(int),
        )
        found = pd.concat([cores, others[others.hash.isin(cores.hash)]])
        found = found.sort_values("start", kind="stable")
        found = found.drop_duplicates(["hash", "text"], keep="last")
        texts = found.groupby("hash").text.transform("size")
        return found[texts.between(2, _MOST_TEXTS)].sort_values(["hash", "text"])

    def _hashes(self, texts: NDArray, starts: NDArray | int, ends: NDArray | int) -> NDArray:
        before = self._firsts[texts] - 1
        return self._sums[before + ends] - self._sums[before + starts]

    def _passages(self, starts: pd.DataFrame, ends: pd.DataFrame) -> pd.DataFrame:
        found = starts.merge(ends, on="text").query("start < end")
        return found.assign(hash=self._hashes(*found[["text", "start", "end"]].to_numpy().T))

    def _wrappers(self, from_end: bool) -> pd.DataFrame:
        """The places up to which whole phrases are shared by several texts, and after which
        these part, with the number of those texts. Each text's own end is such a place too."""
        texts = np.flatnonzero(self._lengths)
        found = [(texts, self._lengths[texts] * from_end, np.full(len(texts), len(self.wholes)))]
        is_open, depth = np.zeros(len(texts), bool), 0
        _, places, counts = (each.copy() for each in found[0])
        while len(texts):
            depth, lengths = depth + 1, self._lengths[texts]
            cuts = np.clip(lengths - depth if from_end else depth, 0, lengths)
            shared = self._hashes(texts, *((cuts, lengths) if from_end else (0, cuts)))
            codes = pd.factorize(shared)[0]
            sharing = np.where(depth < lengths, np.bincount(codes)[codes], 0)
            parts = is_open & (sharing < counts)
            found.append((texts[parts], places[parts], counts[parts]))
            is_cut = self._may_part[self._firsts[texts] + cuts - 1]
            is_open = is_open & ~parts | is_cut
            places, counts = np.where(is_cut, cuts, places), np.where(is_cut, sharing, counts)
            texts, is_open, places, counts = (
                each[sharing >= SHARED] for each in (texts, is_open, places, counts)
            )
        return pd.DataFrame(dict(enumerate(map(np.concatenate, zip(*found, strict=True)))))

    def _places_of(self, texts: pd.Series, places: pd.Series) -> pd.DataFrame:
        """Every text and place that has one of those clauses."""
        wanted = pd.Index(self._hashes(texts.to_numpy(), places.to_numpy(), places.to_numpy() + 1))
        wanted, found = wanted.unique(), []
        for start, end in pairwise([*range(0, len(self._sums), 1 << 20), len(self._sums)]):
            clauses = np.diff(self._sums[start : end + 1])
            found.append(start + 1 + np.flatnonzero(wanted.get_indexer(clauses) >= 0))
        owners = np.searchsorted(self._firsts, at := np.concatenate(found), side="right") - 1
        table = pd.DataFrame({"text": owners, "place": at - self._firsts[owners]})
        before, after = (table.groupby("text").cumcount(ascending=it) for it in (True, False))
        return table[np.minimum(before, after) < _MOST_PLACES]
