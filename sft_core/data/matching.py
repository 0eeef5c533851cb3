"""Whether a text asks one of a benchmark's questions, perhaps in slightly other words.

The rule is Tülu 3's: more than half of the question's words lie in 8-grams that the text has too.
A short question has to match word for word. Two things are added. A problem with other numbers is
another problem. And an instruction that many of the questions share is not part of any of them.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

N = 8
_MOST_THAT_SHARE_A_PHRASE = 20

Gram = tuple[str, ...]

_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"  # Written without spaces, so each counts as a word.
_WORD = re.compile(
    rf"[^\W\d_{_IDEOGRAPHS}]+|\d+(?:,\d{{3}})*(?:\.\d+)?|[+*/^=<>%×÷{_IDEOGRAPHS}]|-(?![a-z])"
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


def words_of(text: str) -> list[str]:
    """Words, numbers and operators, whatever their case and punctuation. `Three` is `3`."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("−", "-")
    words = _WORD.findall(text)
    if _PUNCTUATED_NUMBER.search(text):
        words = [word if word.isalpha() else _plain_number(word) for word in words]
    return list(map(_IN_DIGITS.get, words, words))


class _Question(NamedTuple):
    words: list[str]
    own: set[int]
    """The positions of the words that are in no stock phrase."""


class Benchmark:
    def __init__(self, questions: Sequence[str]) -> None:
        texts = list(map(words_of, questions))
        shares = Counter(gram for words in texts for gram in set(_grams(words)))
        most = max(2, min(_MOST_THAT_SHARE_A_PHRASE, len(texts) // 2))
        self._questions: list[_Question] = []
        self._exact: dict[Gram, list[int]] = defaultdict(list)
        self._places: dict[Gram, list[tuple[int, int]]] = defaultdict(list)
        for index, words in enumerate(texts):
            grams = list(enumerate(_grams(words)))
            own = set(range(len(words))) - _covered(at for at, gram in grams if shares[gram] > most)
            self._questions.append(_Question(words, own))
            if words:
                self._exact[tuple(words)].append(index)
            for at, gram in grams:
                if len(own) >= N and shares[gram] <= most:
                    self._places[gram].append((index, at))

    def asked_in(self, words: list[str]) -> set[int]:
        """The indexes of the questions that a text asks."""
        found = set(self._exact.get(tuple(words), ()))
        if self._places.keys().isdisjoint(_grams(words)):
            return found
        shared: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for ours, gram in enumerate(_grams(words)):
            for index, theirs in self._places.get(gram, ()):
                shared[index].append((ours, theirs))
        for index, places in shared.items():
            question = self._questions[index]
            if 2 * len(question.own & _covered(at for _, at in places)) > len(question.own):
                passage = words[places[0][0] : places[-1][0] + N]
                if _has_same_numbers(question.words, words, passage):
                    found.add(index)
        return found


def _has_same_numbers(question: list[str], text: list[str], passage: list[str]) -> bool:
    """The text has each of the question's numbers, and the passage that is like it has no other.
    They come in the same order or, if sentences were moved, each beside a word that it had."""
    asked, given = _numbers(question), _numbers(text)
    if not Counter(_numbers(passage)) <= Counter(asked) <= Counter(given):
        return False
    remaining = iter(given)
    if all(number in remaining for number in asked):
        return True
    pairs = set(pairwise(text))
    around = zip(["", *question], question, [*question[1:], ""], strict=False)
    return all(
        (before, word) in pairs or (word, after) in pairs
        for before, word, after in around
        if word[0].isdecimal()
    )


def _numbers(words: list[str]) -> list[str]:
    return [word for word in words if word[0].isdecimal()]


def _plain_number(word: str) -> str:
    """`1,200.50` is `1200.5`."""
    word = word.replace(",", "")
    return word.rstrip("0").rstrip(".") if "." in word else word


def _grams(words: list[str]) -> Iterator[Gram]:
    return zip(*(words[start:] for start in range(N)), strict=False)


def _covered(starts: Iterator[int]) -> set[int]:
    return {at for start in starts for at in range(start, start + N)}
