"""Whether a text rewords one of a benchmark's questions, which `data.decontaminate` allows for.

The rule is Tülu 3's: more than half of the question's words lie in 8-grams that the text has too.
A short question has to match word for word. Three things are added. A problem with other numbers is
another problem. So is any change to a question that the benchmark itself makes from a template. And
an instruction that most of the questions share is not part of any of them.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple, cast

from sft_core.data.example import NEXT_TURN

N = 8
# A question without numbers is looked up by its 8-grams, except those that more than this share.
_RARE = 50

Gram = tuple[str, ...]

IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"  # Written without spaces, so each counts as a word.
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

    def grams(self) -> Iterator[Gram]:
        return zip(*(self.words[start:] for start in range(N)), strict=False)

    def template_grams(self) -> Iterator[Gram]:
        """Its 8-grams, with one word in the place of every name, and one for every number."""
        blanked = Text(_NAME.sub("name", self._text))
        blanked.words = ["0" if _is_number(word) else word for word in blanked.words]
        return blanked.grams()


class _Question:
    def __init__(self, index: int, text: Text, instruction: set[Gram]) -> None:
        self.index, self._words, self.grams = index, text.words, list(text.grams())
        shared = _covered(at for at, gram in enumerate(self.grams) if gram in instruction)
        self._numbering = range(len(Text(text.numbering).words))
        self._own = set(range(len(text.words))) - shared - set(self._numbering)
        self.numbers = {self._words[at] for at in self._own if _is_number(self._words[at])}

    def is_asked_in(self, text: Text, places: Mapping[Gram, int]) -> bool:
        """`places` has the position of each of the text's 8-grams."""
        starts = [at for at, gram in enumerate(self.grams) if gram in places]
        covered = _covered(starts)
        if len(self._own) < N:  # Too short to be reworded and still be told from others.
            is_alike = self._own <= covered and 2 * len(covered) > len(self._words)
        else:
            is_alike = 2 * len(self._own & covered) > len(self._own)
        if not is_alike:
            return False
        theirs = [places[self.grams[at]] for at in starts]
        return self._has_same_numbers(text, text.words[min(theirs) : max(theirs) + N])

    def is_made_from(self, grams: Iterable[Gram], template: set[Gram]) -> bool:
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
    def __init__(self, questions: Sequence[str]) -> None:
        texts = list(map(Text, questions))
        shares = Counter(gram for text in texts for gram in set(text.grams()))
        instruction = {gram for gram, count in shares.items() if count > max(2, len(texts) / 2)}
        self._grams = shares.keys() - instruction
        self._exact: dict[Gram, list[int]] = defaultdict(list)
        # Each question is listed under something that any text that asks it must have.
        self._by_number: dict[str, list[_Question]] = defaultdict(list)
        self._by_gram: dict[Gram, list[_Question]] = defaultdict(list)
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
    return {at for start in starts for at in range(start, start + N)}


# JOINED: Whether two texts that share a passage ask the same question in other instructions.  A
# JOINED: text is cut into *clauses* wherever a question might begin or end. The clauses before
# JOINED: and after the shared passage are its *wrappers*. Either they are instructions, which
# JOINED: make no other question, or they are part of a problem, as where a template is filled
# JOINED: with other numbers or names.

SHARED = 3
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


class SharedClauses(NamedTuple):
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


def ask_the_same(ours: SharedClauses, theirs: SharedClauses, texts: int) -> bool:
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


def _wrappers(passage: SharedClauses) -> tuple[_Wrapper, _Wrapper]:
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
        if wrapper.texts >= max(SHARED, texts):
            return True
        return is_long and (is_bare or texts <= SHARED) if has_number else is_bare or is_long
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
