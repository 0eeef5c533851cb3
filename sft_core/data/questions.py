"""Which rows ask the same question: for the split, the named sets, and what a model has seen.

Two questions are the same if they differ only in case, spacing and punctuation, or in the
instructions around them. A text is cut into *clauses* wherever a question might begin or end, and
its *outline* is the hashes of those. The outlines show which texts share a passage, so only those
are read. The clauses before and after the passage are its *wrappers*. Either they are instructions,
which make no other question, or they are part of a problem, as where a template is filled with
other numbers or names.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path
from struct import pack
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple, cast

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic_core import from_json
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from xxhash import xxh3_64_intdigest

from sft_core.data.example import NEXT_TURN, question_hash, question_in
from sft_core.data.tables import NO_LABEL, Row, TableWriter, read_blocks

IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"  # Written without spaces, so each counts as a word.


_SHARED = 3
"""So many texts must share a wrapper that is worded as an instruction, for it to count as one."""
_WIDELY_SHARED = 20  # Whatever its words, which may be in any language.
_LONG = 50  # In bytes. A passage that long is not in two texts by chance.

_CAPITAL = "A-ZÀ-ÖØ-ÞΑ-ΩА-Я"
_WIDE_STOPS = "\u3002\uff1f\uff01\uff1a\uff1b"  # Those of Chinese, which no space follows.
_CUT = re.compile(
    rf"""(?=[\s.?!:;,<\["”{_WIDE_STOPS}\uff0c])(?:
        (?P<tag> </?\w+> | <\|\w+\|> | \[/?[A-Z]{{3,}}\] )
      | (?P<sentence> [.?!:;]["”’'*`]*\s+ | \s?[\n{NEXT_TURN}]\s* |
            [{_WIDE_STOPS}] | [?:](?<=[^\W\d].) | \.(?=[A-Z][a-z]) )
      | (?P<phrase> \s(?=[{_CAPITAL}{IDEOGRAPHS}"“]) | ["”]\s )
      | (?P<word> \s(?<=[a-z]\s)(?=[\d$\\(]) | ,\s(?=[a-z]) | \uff0c | \s(?=please\b) )
    )""",
    re.VERBOSE,
)
_MARKUP = " \"“”'‘’*`#"
_STOPS = _MARKUP + _WIDE_STOPS + ".?:;,\uff0c"
_INSTRUCTS = re.compile(
    r"\b(?:(?i:solve|answer|question|problem|exercise|task|instruction|solution|please|explain"
    r"|respond|response|reasoning|boxed|step.by.step|user|assistant|inst)s?"
    r"|Think|Reason|Consider|Read|Work|Try|Tackle|Help|Give|Show|Put|Provide|Return|Output|Reply"
    r"|Check|Verify|Round|Express|Let['’]s|You|Here|Q(?=:)|A(?=:))\b"
)
_INTRODUCES = re.compile(r"(?i)\b(solve|answer|question|problem|following|this)\W*$")
_BARE_NUMBERING = re.compile(r"\W*([^\W\d]+\W*)?\d+\W*")
_PLAIN_WORD, _DIGIT = re.compile(rf"[{IDEOGRAPHS}]|[^\W{IDEOGRAPHS}]+"), re.compile(r"\d")

Break = Literal["sentence", "phrase", "word"]
"""What ends a clause: a stop or a tag; a quote or the capital after it; a comma or a number."""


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
        found = {text: _SharedClauses(clauses(text), *place) for _, text, *place in sharing}
        barest = min(found, key=lambda text: (len(asked[text]), asked[text]))
        for text, passage in found.items():
            if text != barest and _ask_the_same(found[barest], passage, len(found)):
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
                each[sharing >= _SHARED] for each in (texts, is_open, places, counts)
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


class Clause(NamedTuple):
    text: str
    words: str
    """The same whatever the case, the spacing, and the punctuation at either end."""
    ending: Break


def clauses_of(text: str) -> list[Clause]:
    clauses, start = list[Clause](), 0
    for end, ending in _cuts(text):
        words = " ".join(text[start:end].casefold().split()).lstrip(_MARKUP).rstrip(_STOPS)
        if words.endswith("!") and words[-2:-1].isalpha():  # After a number it is a factorial.
            words = words[:-1]
        if words:
            clauses.append(Clause(text[start:end], words, ending))
        elif clauses:
            last = clauses.pop()
            ending = ending if ending == "sentence" else last.ending
            clauses.append(Clause(last.text + text[start:end], last.words, ending))
        start = end
    return clauses


def _cuts(text: str) -> Iterator[tuple[int, Break]]:
    for cut in _CUT.finditer(text):
        if cut.lastgroup == "tag":
            yield from ((cut.start(), "sentence"), (cut.end(), "sentence"))
        else:
            yield cut.end(), cast(Break, cut.lastgroup)
    yield len(text), "sentence"


class _SharedClauses(NamedTuple):
    """A run of a text's clauses, which another text has too."""

    clauses: Sequence[Clause]
    start: int
    end: int
    sharing_head: int
    sharing_tail: int
    """How many texts begin with the clauses before it, and end with those after it."""

    @property
    def words(self) -> str:
        return " ".join(each.words for each in self.clauses[self.start : self.end])


class _Wrapper(NamedTuple):
    clauses: Sequence[Clause]
    """In the order in which they lead away from the passage."""
    is_head: bool
    texts: int
    """How many have it."""
    joint: Clause
    """The clause that ends where it meets the passage."""
    is_outermost: bool = True

    @property
    def is_set_apart(self) -> bool:
        """Whether it stands alone, or goes on in the passage as `Tell me about` does in `Peru`."""
        if self.joint.ending == "sentence":
            return True
        nearest = self.clauses[0].text
        return bool(_INTRODUCES.search(nearest) if self.is_head else _INSTRUCTS.match(nearest))

    @property
    def text(self) -> str:
        return "".join(each.text for each in self.clauses[:: -1 if self.is_head else 1]).strip()


def _ask_the_same(ours: _SharedClauses, theirs: _SharedClauses, texts: int) -> bool:
    """`texts` is how many have the passage. An instruction is commoner than what it wraps."""
    if ours.words != theirs.words:
        return False
    heads, tails = map(_differing, _wrappers(ours), _wrappers(theirs))
    if _are_variants(*heads) or _are_variants(*tails):
        return False
    is_bare = any(
        not (head.clauses or tail.clauses) for head, tail in zip(heads, tails, strict=True)
    )
    is_long = len(ours.words.encode()) >= _LONG
    wrappers = (each for each in (*heads, *tails) if each.clauses)
    return all(_is_instruction(each, is_bare, is_long, texts) for each in wrappers)


def _wrappers(passage: _SharedClauses) -> tuple[_Wrapper, _Wrapper]:
    clauses, start, end, sharing_head, sharing_tail = passage
    return (
        _Wrapper(clauses[:start][::-1], True, sharing_head, clauses[start - 1]),
        _Wrapper(clauses[end:], False, sharing_tail, clauses[end - 1]),
    )


def _differing(ours: _Wrapper, theirs: _Wrapper) -> tuple[_Wrapper, _Wrapper]:
    """Both, without the clauses that they have in common at either end."""
    one, other = list(ours.clauses), list(theirs.clauses)
    joints = ours.joint, theirs.joint
    while one and other and one[0].words == other[0].words:
        passed = one.pop(0), other.pop(0)
        joints = joints if ours.is_head else passed
    is_outermost = not (one and other and one[-1].words == other[-1].words)
    while one and other and one[-1].words == other[-1].words:
        del one[-1], other[-1]
    first, second = (
        _Wrapper(own, it.is_head, it.texts, own[0] if it.is_head and own else joint, is_outermost)
        for it, own, joint in zip((ours, theirs), (one, other), joints, strict=True)
    )
    return first, second


def _are_variants(ours: _Wrapper, theirs: _Wrapper) -> bool:
    """Whether the two fill one place in a template, with other numbers, names or things to find."""
    if not (ours.clauses and theirs.clauses):
        return False
    if _has_a_step_more(ours, theirs) or _has_a_step_more(theirs, ours):
        return True
    nearest = ours.clauses[0].text, theirs.clauses[0].text
    if all(map(_DIGIT.search, nearest)):
        return True
    one, other = (set(_PLAIN_WORD.findall(text)) for text in nearest)
    is_alike = 2 * len(one & other) >= min(len(one), len(other))
    if not any(map(_INSTRUCTS.search, nearest)):
        asks = not ours.is_head and any(text.rstrip().endswith(("?", "\uff1f")) for text in nearest)
        return is_alike or asks or all(word[0].isupper() for word in one | other)
    one, other = (set(_PLAIN_WORD.findall(_INSTRUCTS.sub("", text))) for text in nearest)
    return is_alike and all(not all(map(str.islower, own)) for own in (one - other, other - one))


def _has_a_step_more(ours: _Wrapper, theirs: _Wrapper) -> bool:
    """Whether ours goes on as theirs does, but only after some clauses with a number."""
    words, nearest = [each.words for each in ours.clauses], theirs.clauses[0].words
    return nearest in words and any(map(_DIGIT.search, words[: words.index(nearest)]))


def _is_instruction(wrapper: _Wrapper, is_bare: bool, is_long: bool, texts: int) -> bool:
    """`is_bare` says that one of the two texts is the passage alone, and so a whole question."""
    text = wrapper.text
    words, has_number = len(_PLAIN_WORD.findall(text)), bool(_DIGIT.search(text))
    if not words or (is_bare and wrapper.is_head and _BARE_NUMBERING.fullmatch(text)):
        return wrapper.is_set_apart or not has_number
    if _INSTRUCTS.search(text) and (wrapper.is_set_apart or is_bare or is_long):
        if wrapper.texts >= max(_SHARED, texts):
            return True
        return is_long and (is_bare or texts <= _SHARED) if has_number else is_bare or is_long
    if NEXT_TURN in wrapper.joint.text:  # Another turn makes another conversation.
        return False
    is_common = wrapper.texts >= max(_WIDELY_SHARED, texts)
    if has_number:  # It may be one more step of the problem.
        is_whole = is_long or (wrapper.is_set_apart and words > 3)
        return is_common and wrapper.is_outermost and is_whole
    if not wrapper.is_set_apart:
        return words > 1 and (is_bare + is_long + is_common) > 1
    is_label = wrapper.is_head and text.endswith((":", "\uff1a"))
    return is_common or (is_bare and (is_long or is_label))
