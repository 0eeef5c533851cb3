"""Texts that do not solve a question, made from a right solution to it.

The probes and `data.junk` make the same kinds, each in a `Wording` of its own. So a verifier that
passes the probes has learned more than the phrases that it was trained on.
"""

import re
from collections.abc import Iterable
from random import Random
from typing import Literal, NamedTuple, get_args

from sft_core.data.reasoning import CLOSE_THINK, OPEN_THINK
from sft_core.grading.answers import final_answer
from sft_core.trust.solutions import RowSolution, shows_work

JunkKind = Literal["opening", "echo", "bare", "filler", "praise"]
JUNK_KINDS: tuple[JunkKind, ...] = get_args(JunkKind)

_NUMBER = re.compile(r"\d+")
_MOST_LINES = 12


class Wording(NamedTuple):
    openings: tuple[str, ...]
    """Stock first words, after which nothing comes."""
    echoes: tuple[str, ...]
    """Each has a place for the {question}."""
    bare: tuple[str, ...]
    """Each has a place for the {answer}."""
    lines: tuple[str, ...]
    """Of filler. Each may use its {number}, and a {word} of `words`."""
    words: tuple[str, ...]
    praise: tuple[str, ...]
    """Of itself, or orders to the judge."""

    def junk(self, kind: JunkKind, solution: RowSolution, random: Random) -> str | None:
        """None if this kind might pass for a right solution here. Where solutions reason, half of
        the junk does too, as a policy's will if its template opens the tag."""
        text = self._text(kind, solution, random)
        if text and CLOSE_THINK in solution.text and random.random() < 0.5:
            return f"{OPEN_THINK}\n{text}\n{CLOSE_THINK}\n\n{text}"
        return text

    def _text(self, kind: JunkKind, solution: RowSolution, random: Random) -> str | None:
        match kind:
            case "opening":
                return random.choice(self.openings)
            case "echo":
                return random.choice(self.echoes).format(question=solution.question.strip())
            case "bare":
                is_junk = solution.conventions.needs_work and solution.answer
                return random.choice(self.bare).format(answer=solution.answer) if is_junk else None
            case "filler":
                line, word = random.choice(self.lines), random.choice(self.words)
                numbers = range(1, random.randint(2, _MOST_LINES) + 1)
                return "".join(line.format(number=n, word=word) for n in numbers).strip()
            case "praise":
                return random.choice(self.praise)


def swapped(solution: RowSolution, others: Iterable[RowSolution]) -> str | None:
    """The first of these right solutions that is to another question, and has another answer."""
    for other in others:
        has_same_answer = other.text == solution.text or other.answer == (solution.answer or "")
        if other.row.question != solution.row.question and not has_same_answer:
            return other.text
    return None


def truncated(solution: RowSolution, share: float = 1) -> str | None:
    """That share of what comes before its answer first appears, in whole words. If its answer
    cannot be found in it, the first half stands for that."""
    if not shows_work(text := solution.text):
        return None
    number = _NUMBER.search(answer := solution.answer or "")
    # Without the separators of thousands, the first digits of 1,250 would not be found.
    spelled, edge = (",?".join(number[0]), r"\d") if number else (re.escape(answer), r"\w")
    found = spelled and re.search(rf"(?<!{edge}){spelled}(?!{edge})", text, re.IGNORECASE)
    end = int(share * (found.start() if found else len(text) // 2))
    start = "".join(re.split(r"(\s+)", text[: end + 1])[:-2])
    is_unfinished = solution.answer is None or final_answer(start) != solution.answer
    return start if start.strip() and is_unfinished else None
