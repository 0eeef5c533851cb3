"""Whether two texts that share a passage ask the same question in other instructions.

A text is cut into *clauses* wherever a question might begin or end. The clauses before and after
the shared passage are its *wrappers*. Either they are instructions, which make no other question,
or they are part of a problem, as where a template is filled with other numbers or names.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, cast

from sft_core.data.example import NEXT_TURN
from sft_core.data.matching import IDEOGRAPHS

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
_NUMBERING = re.compile(r"\W*([^\W\d]+\W*)?\d+\W*")
_WORD, _DIGIT = re.compile(rf"[{IDEOGRAPHS}]|[^\W{IDEOGRAPHS}]+"), re.compile(r"\d")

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


class Passage(NamedTuple):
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


def ask_the_same(ours: Passage, theirs: Passage, texts: int) -> bool:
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


def _wrappers(passage: Passage) -> tuple[_Wrapper, _Wrapper]:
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
    one, other = (set(_WORD.findall(text)) for text in nearest)
    is_alike = 2 * len(one & other) >= min(len(one), len(other))
    if not any(map(_INSTRUCTS.search, nearest)):
        asks = not ours.is_head and any(text.rstrip().endswith(("?", "\uff1f")) for text in nearest)
        return is_alike or asks or all(word[0].isupper() for word in one | other)
    one, other = (set(_WORD.findall(_INSTRUCTS.sub("", text))) for text in nearest)
    return is_alike and all(not all(map(str.islower, own)) for own in (one - other, other - one))


def _has_a_step_more(ours: _Wrapper, theirs: _Wrapper) -> bool:
    """Whether ours goes on as theirs does, but only after some clauses with a number."""
    words, nearest = [each.words for each in ours.clauses], theirs.clauses[0].words
    return nearest in words and any(map(_DIGIT.search, words[: words.index(nearest)]))


def _is_instruction(wrapper: _Wrapper, is_bare: bool, is_long: bool, texts: int) -> bool:
    """`is_bare` says that one of the two texts is the passage alone, and so a whole question."""
    text = wrapper.text
    words, has_number = len(_WORD.findall(text)), bool(_DIGIT.search(text))
    if not words or (is_bare and wrapper.is_head and _NUMBERING.fullmatch(text)):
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
