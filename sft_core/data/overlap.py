"""The overlap: the rows that ask a question of a named set or a reasoning problem, or reword one.

The rule for a rewording is Tülu 3's: more than half of the question's words lie in 8-grams that the
text has too. A short question has to match word for word. Three things are added. A problem with
other numbers is another problem. So is any change to a question that the benchmark itself makes
from a template. And an instruction that most of the questions share is not part of any of them.
"""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from sft_core.base.frozen import Frozen
from sft_core.data.download import data_version
from sft_core.data.questions import IDEOGRAPHS, among, question_of
from sft_core.data.source import RowTable
from sft_core.data.tables import both_sides, read_blocks, read_rows, rows_in
from sft_core.store import Output, Part, Stats, Work
from sft_core.store.outputs import same_but_for_rows
from sft_core.store.runs import Overlap

FOUND = "found.npy"
"""The hashes of the rows' questions that were found."""
LISTING = "overlap.jsonl"

_CHECKED, _REWORDED, _MATCHES = "checked.npy", "reworded.parquet", "matches.parquet"
_MATCH_TYPES = {"question": "uint64", "set": "str", "index": "int64"}
_PREFIX = "validation."  # Keeps a set's name apart from the work's other arguments.

_GRAM_WORDS = 8
# A question without numbers is looked up by its 8-grams, except those that more than this share.
_RARE = 50

_Gram = tuple[str, ...]

_WORD = re.compile(
    rf"[^\W\d_{IDEOGRAPHS}]+|\d+(?:,\d{{3}})*(?:\.\d+)?|[+*/^=<>%×÷{IDEOGRAPHS}]|-(?![a-z])"
)
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_IN_DIGITS = (
    {word: str(number) for number, word in enumerate(_UNITS.split())}
    | {word: f"{number}0" for number, word in enumerate(_TENS.split(), start=2)}
    | {"hundred": "100", "thousand": "1000", "million": "1000000", "dozen": "12"}
    | {"half": "0.5", "twice": "2", "double": "2", "thrice": "3", "triple": "3"}
)
_PUNCTUATED_NUMBER = re.compile(r"\d[,.]\d")
_NAME = re.compile(r"\b[A-Z][a-z]+\b")
_NUMBERING = re.compile(r"\s*(question|problem|exercise|q)?\s*\d+[.):]\s", re.IGNORECASE)


class OverlapStats(Stats):
    questions: dict[str, int]
    """How many each set has."""


def overlap_work(table: RowTable, measured: Mapping[str, Part]) -> Work:
    """`measured` has each set's rows, or a JSON list of questions, by name."""
    inputs = {"rows": table.rows} | {_PREFIX + name: part for name, part in measured.items()}
    version, how = data_version("pyarrow", "pandas"), {"files": table.files}
    return Work("overlap", version, overlap, Frozen(), inputs, how, builds_on=same_but_for_rows)


def overlap(
    _settings: Frozen,
    output: Path,
    rows: Path,
    files: Sequence[str],
    earlier: Sequence[Path],
    **measured: Path,
) -> OverlapStats:
    sets = {name.removeprefix(_PREFIX): _questions(path) for name, path in sorted(measured.items())}
    tables = both_sides(rows)
    hashes = np.concatenate(
        [pd.read_parquet(each, columns=["question"]).question for each in tables]
    )
    distinct, firsts = np.unique(hashes, return_index=True)
    matches, is_new = [], np.ones(len(distinct), bool)
    for folder in earlier:
        is_known = is_new & np.isin(distinct, np.load(folder / _CHECKED), assume_unique=True)
        known = pd.read_parquet(folder / _REWORDED)
        matches.append(known[known.question.isin(distinct[is_known])])
        is_new &= ~is_known
    wanted = np.isin(np.arange(len(hashes)), firsts[is_new])
    new = pd.DataFrame(
        _matches(sets, _where(tables, wanted)), columns=list(_MATCH_TYPES), dtype=object
    )
    reworded = pd.concat([*matches, new.astype(_MATCH_TYPES)]).sort_values(list(_MATCH_TYPES))
    found = pd.concat([reworded, _same(sets, tables, hashes)]).drop_duplicates()
    found = found.sort_values(list(_MATCH_TYPES))

    reworded.to_parquet(output / _REWORDED, index=False)
    found.to_parquet(output / _MATCHES, index=False)
    np.save(output / _CHECKED, distinct)
    np.save(output / FOUND, found.question.unique())
    _list(output / LISTING, found, _where(tables, np.isin(hashes, found.question)), sets, files)
    return OverlapStats(questions={name: len(questions) for name, questions in sets.items()})


def overlaps_with(found: Output, training_rows: Path) -> Iterator[Overlap]:
    matches = pd.read_parquet(found.folder / _MATCHES)
    trained = pd.read_parquet(training_rows, columns=["question"]).question
    for name, questions in OverlapStats.of(found).questions.items():
        own = matches[matches["set"] == name]
        yield Overlap(
            name=name,
            questions=questions,
            in_data=own["index"].nunique(),
            in_training=own["index"][own.question.isin(trained)].nunique(),
            training_rows=trained.isin(own.question).sum(),
        )


def _questions(path: Path) -> list[str]:
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    return list({row.question: question_of(row.body) for row in read_rows(path)}.values())


def _where(tables: Sequence[Path], wanted: np.ndarray) -> Iterator[pa.Table]:
    if wanted.any():
        yield from (block.filter(wanted[places]) for places, block in read_blocks(*tables))


def _same(
    sets: Mapping[str, list[str]], tables: Sequence[Path], hashes: np.ndarray
) -> pd.DataFrame:
    theirs, ours = among(tables, (each for questions in sets.values() for each in questions))
    places = [(name, index) for name, questions in sets.items() for index in range(len(questions))]
    measured = pd.DataFrame(places, columns=["set", "index"]).assign(same=ours)
    rows = pd.DataFrame({"question": hashes, "same": theirs})[np.isin(theirs, ours)]
    return rows.drop_duplicates().merge(measured)[list(_MATCH_TYPES)].astype(_MATCH_TYPES)


def _matches(
    sets: Mapping[str, list[str]], blocks: Iterator[pa.Table]
) -> Iterator[tuple[int, str, int]]:
    benchmarks = {name: Benchmark(questions) for name, questions in sets.items()}
    for block in blocks:
        for question, body in zip(
            *block.select(["question", "body"]).to_pydict().values(), strict=True
        ):
            text = Text(question_of(body))
            for name, benchmark in benchmarks.items():
                yield from ((question, name, index) for index in benchmark.asked_in(text))


def _list(
    file: Path,
    found: pd.DataFrame,
    blocks: Iterator[pa.Table],
    sets: Mapping[str, list[str]],
    files: Sequence[str],
) -> None:
    """Write each such row beside the first question that it matches, for people to read."""
    first = {question: (name, index) for question, name, index in found[::-1].itertuples(False)}
    with file.open("w", encoding="utf-8", errors="backslashreplace") as listing:
        for row in (row for block in blocks for row in rows_in(block)):
            name, index = first[row.question]
            entry = {"file": files[row.source], "row": row.row, "question": question_of(row.body)}
            entry |= {"set": name, "its_question": sets[name][index]}
            listing.write(json.dumps(entry, ensure_ascii=False) + "\n")


class Text:
    """Words, numbers and operators, whatever their case and punctuation. `Three` is `3`."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.numbering = found[0] if (found := _NUMBERING.match(text)) else ""
        text = unicodedata.normalize("NFKC", text).casefold().replace("−", "-")
        words = _WORD.findall(text)
        if _PUNCTUATED_NUMBER.search(text):
            words = [word if word.isalpha() else _plain_number(word) for word in words]
        self.words: list[str] = list(map(_IN_DIGITS.get, words, words))

    def grams(self) -> Iterator[_Gram]:
        return zip(*(self.words[start:] for start in range(_GRAM_WORDS)), strict=False)

    def template_grams(self) -> Iterator[_Gram]:
        """Its 8-grams, with one word in the place of every name, and one for every number."""
        blanked = Text(_NAME.sub("name", self._text))
        blanked.words = ["0" if _is_number(word) else word for word in blanked.words]
        return blanked.grams()


class _Question:
    def __init__(self, index: int, text: Text, instruction: set[_Gram]) -> None:
        self.index, self._words, self.grams = index, text.words, list(text.grams())
        shared = _covered(at for at, gram in enumerate(self.grams) if gram in instruction)
        self._numbering = range(len(Text(text.numbering).words))
        self._own = set(range(len(text.words))) - shared - set(self._numbering)
        self.numbers = {self._words[at] for at in self._own if _is_number(self._words[at])}

    def is_asked_in(self, text: Text, places: Mapping[_Gram, int]) -> bool:
        """`places` has the position of each of the text's 8-grams."""
        starts = [at for at, gram in enumerate(self.grams) if gram in places]
        covered = _covered(starts)
        if len(self._own) < _GRAM_WORDS:  # Too short to be reworded and still be told from others.
            is_alike = self._own <= covered and 2 * len(covered) > len(self._words)
        else:
            is_alike = 2 * len(self._own & covered) > len(self._own)
        if not is_alike:
            return False
        theirs = [places[self.grams[at]] for at in starts]
        return self._has_same_numbers(text, text.words[min(theirs) : max(theirs) + _GRAM_WORDS])

    def is_made_from(self, grams: Iterable[_Gram], template: set[_Gram]) -> bool:
        covered = _covered(at for at, gram in enumerate(grams) if gram in template)
        return 2 * len(self._own & covered) > len(self._own)

    def _has_same_numbers(self, text: Text, passage: list[str]) -> bool:
        """The text has each of the question's numbers, and its matching passage has no other.
        They come in the same order or, if sentences were moved, each beside a word that it had."""
        words, given = self._words, _numbers(text.words)
        counted = self._own.union(self._numbering if text.numbering else ())
        asked = [at for at in sorted(counted) if _is_number(words[at])]
        has_all = Counter(words[at] for at in asked) <= Counter(given)
        if not (has_all and Counter(_numbers(passage)) <= Counter(_numbers(words))):
            return False
        remaining, pairs = iter(given), set(pairwise(text.words))
        if all(words[at] in remaining for at in asked):
            return True
        return all(pairs.intersection(pairwise(words[max(at - 1, 0) : at + 2])) for at in asked)


class Benchmark:
    """A set's questions, indexed to find those that a text rewords."""

    def __init__(self, questions: Sequence[str]) -> None:
        texts = list(map(Text, questions))
        shares = Counter(gram for text in texts for gram in set(text.grams()))
        instruction = {gram for gram, count in shares.items() if count > max(2, len(texts) / 2)}
        self._grams = shares.keys() - instruction
        self._exact: dict[_Gram, list[int]] = defaultdict(list)
        # Each question is listed under something that any text that asks it must have.
        self._by_number: dict[str, list[_Question]] = defaultdict(list)
        self._by_gram: dict[_Gram, list[_Question]] = defaultdict(list)
        indexed = [_Question(index, text, instruction) for index, text in enumerate(texts)]
        uses = Counter(number for question in indexed for number in question.numbers)
        counts = Counter(gram for text in texts for gram in set(text.template_grams()))
        template = {gram for gram, count in counts.items() if count > 2}
        for question, text in zip(indexed, texts, strict=True):
            if text.words:
                self._exact[tuple(text.words)].append(question.index)
            if question.is_made_from(text.template_grams(), template):
                continue
            if question.numbers:
                self._by_number[min(question.numbers, key=uses.__getitem__)].append(question)
                continue
            for gram in question.grams:
                if shares[gram] <= _RARE:
                    self._by_gram[gram].append(question)

    def asked_in(self, text: Text) -> set[int]:
        """The indexes of the questions that a text asks."""
        found = set(self._exact.get(tuple(text.words), ()))
        if self._grams.isdisjoint(text.grams()):
            return found
        numbers = set(_numbers(text.words))
        listed = (self._by_number.get(number, ()) for number in numbers)
        likely = {each for questions in listed for each in questions if each.numbers <= numbers}
        for gram in self._by_gram.keys() & text.grams() if self._by_gram else ():
            likely.update(self._by_gram[gram])
        places = {gram: at for at, gram in enumerate(text.grams())} if likely else {}
        return found | {each.index for each in likely if each.is_asked_in(text, places)}


def _is_number(word: str) -> bool:
    return word[0].isdecimal()


def _numbers(words: list[str]) -> list[str]:
    return [word for word in words if word[0].isdecimal()]  # As `_is_number`, without the calls.


def _plain_number(word: str) -> str:
    """`1,200.50` is `1200.5`."""
    word = word.replace(",", "")
    return word.rstrip("0").rstrip(".") if "." in word else word


def _covered(starts: Iterable[int]) -> set[int]:
    return {at for start in starts for at in range(start, start + _GRAM_WORDS)}
