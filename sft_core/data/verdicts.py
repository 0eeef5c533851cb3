"""The words in which a model gives a verdict, and the parts of a critique that ends in one."""

import re
from typing import NamedTuple

from sft_core.data.reasoning import Markup, split

ACCEPTS, REJECTS = "yes|correct|true", "no|incorrect|false"
WORD = rf"({ACCEPTS}|right|pass(?:ed)?|accept(?:ed)?|{REJECTS}|wrong|fail(?:ed)?|reject(?:ed)?)"
MARK = r"""[\s*_`"'#>\[\](){}]"""
MARKED = re.compile(rf"(?im)verdict{MARK}*(?:is|:|=|-|(?<=>)){MARK}*{WORD}(?![\w/-]| +\w)")

_CLOSING = re.compile(
    rf"(?i)(?:^|(?<=[.?!:\n]))[^\w.?!:]*+(?:(?:the |my )?(?:final )?answer(?: is)?\W*+)?"
    rf"(?:boxed\W*+(?:text\W*+)?)?{WORD}\W*+\Z"
)
_ON_A_STEP = re.compile(r"(?i)\W*step [0-9].*\b(?:correct|incorrect|right|wrong|true|false)\W*")
_BEFORE_THE_WORD = re.compile(r"(?i)(?:\b(?:the|my|final|overall) |[<*_#`\[ ])*\Z")
_NAMED_STEPS = (
    re.compile(
        r"(?i)(?:first|earliest) (?:(?:wrong|incorrect) step|error|mistake)\W{0,8}"
        r"(?:(?:is|occurs|in|at|step|boxed)\W{1,8}){0,4}([0-9]{1,4})\b"
    ),
    re.compile(r"(?i)step ([0-9]{1,4})\W{1,4}is (?:the first )?(?:wrong|incorrect)"),
)
# A verdict is looked for in this many characters at the end.
_ENDING = 200


class Critique(NamedTuple):
    text: str
    """Without its verdict, and without the marks around any reasoning."""
    label: int | None
    """None if it does not end in a verdict."""
    first_error: int | None
    """The step that it calls the first wrong one, from 0. It is taken to count from 1."""


def accepts(word: str) -> bool:
    return bool(re.match(f"(?i){ACCEPTS}|right|pass|accept", word))


def parse_critique(written: str, markup: Markup | None = None) -> Critique:
    """Only the last verdict near its end counts, since it may quote one, or change its mind."""
    reasoning, answer, _ = split(written, markup)
    text, label = "\n\n".join(filter(None, (reasoning, answer.strip()))), None
    start = max(len(text) - _ENDING, 0)
    if marked := list(MARKED.finditer(text, start)):
        found = marked[-1]
        before = text[:start] + _BEFORE_THE_WORD.sub("", text[start : found.start()])
        after = re.sub(r"^(?:</verdict>|\W)*", "", text[found.end() :])
        text, label = f"{before.rstrip()}\n{after}", int(accepts(found[1]))
    elif (closing := _CLOSING.search(text, start)) and not _ends_on_a_step(text):
        text, label = text[: closing.start()], int(accepts(closing[1]))
    stated, implied = (pattern.findall(text) for pattern in _NAMED_STEPS)
    named = stated[-1:] or implied[:1]
    return Critique(text.strip(), label, int(named[0]) - 1 if named else None)


def _ends_on_a_step(text: str) -> bool:
    """As with "Step 3: correct.", which says nothing of the steps before it."""
    return bool(_ON_A_STEP.fullmatch(text.rpartition("\n")[2]))
