"""`AnswerComparer`: compares final answers by their values. Formulas are evaluated in
subprocesses, which are killed if one takes too long."""

import pickle
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import ExitStack
from decimal import Context
from functools import lru_cache
from pathlib import Path
from typing import Self

from sft_core.base.digests import source_version
from sft_core.data.problem_format import Problem
from sft_core.grading.answers import reference_answer, stated_answer
from sft_core.grading.grader import Attempt, Grade, Grader, Outcome, thread_for_each_core
from sft_core.grading.parsing import LONGEST_ANSWER, Parser, normalize_answer
from sft_core.grading.values import (
    Compound,
    Expression,
    Keyword,
    Point,
    Quantity,
    Unreadable,
    Value,
    Words,
    same,
    signatures,
    usual_reading,
)
from sft_core.host.sandbox import Failed, OverLimit, Sandbox, SandboxLimits

FOR_A_FORMULA = SandboxLimits(seconds=5, megabytes=1024)

_PLACES = 50
_FORMULAS = "formulas.pickle"
_LIBRARIES = ("math-verify", "latex2sympy2_extended", "sympy", "pint", "text2num", "pyarrow")


def grading_version(*sources: str) -> str:
    """The version of a step that grades, and that has these sources of its own."""
    return source_version(("grading/*.py", "data/reasoning.py", *sources), _LIBRARIES)


class AnswerComparer(ExitStack):
    """No subprocess starts until a formula turns up, and no formula is evaluated twice."""

    def __init__(self, earlier: Sequence[Path] = ()) -> None:
        """`earlier` are folders in which one of this version has saved its formulas."""
        super().__init__()
        self._threads = thread_for_each_core()
        self._sandboxes: dict[int, Sandbox] = {}
        self.callback(self._stop)
        self._known: dict[str, Expression | None] = {}
        for folder in earlier:
            self._known |= pickle.loads((folder / _FORMULAS).read_bytes())
        self._used: dict[str, Expression | None] = {}
        self._parse = lru_cache(maxsize=1 << 14)(Parser(self._evaluate).parse)

    def save(self, folder: Path, keeps_earlier: bool = False) -> None:
        """The formulas that it was asked about and, with `keeps_earlier`, the others it knows."""
        kept = self._known if keeps_earlier else self._used
        (folder / _FORMULAS).write_bytes(pickle.dumps(dict(sorted(kept.items()))))

    def outcomes(self, pairs: Sequence[tuple[str | None, str]]) -> list[Outcome]:
        """For each final answer, with the reference that it should equal."""
        references = {text: reference_answer(text) for _, text in pairs}
        values = self.values([*references.values(), *(given for given, _ in pairs if given)])
        found: dict[tuple[str | None, str], Outcome] = {
            (given, text): _outcome(values[given], values[references[text]])
            for given, text in set(pairs)
            if given
        }
        return [found.get(pair, "no_answer") for pair in pairs]

    def can_read(self, reference: str) -> bool:
        """If not, only the same text is right, and no answer is wrong."""
        return not isinstance(usual_reading(self._parse(reference_answer(reference))), Unreadable)

    def by_meaning(self, answers: Iterable[str]) -> dict[str, str]:
        return classes_of(self.values(answers))

    def values(self, answers: Iterable[str]) -> dict[str, Value]:
        """Each answer's value. They are read on all cores."""
        distinct = list(set(answers))
        return dict(zip(distinct, self._threads.map(self._parse, distinct), strict=True))

    def _evaluate(self, latex: str) -> Expression | None:
        from sft_core.grading import formulas  # SymPy takes most of a second to load.

        if latex not in self._known:
            sandbox = self._sandboxes.setdefault(threading.get_ident(), Sandbox())
            try:
                self._known[latex] = sandbox.call(FOR_A_FORMULA, formulas.evaluate, latex)
            except (OverLimit, Failed):
                self._known[latex] = None
        return self._used.setdefault(latex, self._known[latex])

    def _stop(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for sandbox in self._sandboxes.values():
            sandbox.stop()


class AnswerGrader(Grader):
    """`grader: answer`. It stores no grades, as it makes one about as fast as a bank finds it."""

    kind = "answer"

    def open(self, earlier: Sequence[Path] = (), stored_only: bool = False) -> Self:
        self._comparer = self.enter_context(AnswerComparer(earlier))
        return self

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        pairs = [(stated_answer(each.response), each.problem.answer) for each in attempts]
        outcomes = self._comparer.outcomes(pairs)
        return [Grade(it, given) for it, (given, _) in zip(outcomes, pairs, strict=True)]

    def can_grade(self, problem: Problem) -> bool:
        return self._comparer.can_read(problem.answer)

    def save(self, output: Path, keeps_earlier: bool) -> None:
        self._comparer.save(output, keeps_earlier)


def classes_of(values: dict[str, Value]) -> dict[str, str]:
    """Maps each answer to one spelling for all those that mean the same."""
    spelled = {answer: _spelling(answer, value) for answer, value in values.items()}
    classes: dict[str, str] = {}
    firsts: dict[Hashable, list[str]] = defaultdict(list)
    for answer in sorted(values, key=lambda it: (len(spelled[it]), spelled[it], len(it), it)):
        value, keys = values[answer], sorted(signatures(values[answer]), key=repr)
        alike = (each for key in keys for each in firsts[key] if same(value, values[each]))
        classes[answer] = next(alike, answer)
        for key in keys if classes[answer] == answer else ():
            firsts[key].append(answer)
    # Only its unit tells `9 hours` from `9 minutes`.
    uses = Counter(spelled[first] for first in set(classes.values()))
    return {it: spelled[one] if uses[spelled[one]] == 1 else one for it, one in classes.items()}


def _spelling(answer: str, value: Value) -> str:
    """`$1,200.00` is `1200`, and `(b)` is `B`."""
    match usual_reading(value):
        case Keyword(kind="choice", name=letter):
            return letter
        case Words(words):
            return " ".join(words).casefold()
        case Quantity(Expression(points=[Point(number, 0, True)])):
            if not re.search(r"[\\/^%°!:(]", answer) and 10**_PLACES % number.denominator == 0:
                digits = Context(prec=LONGEST_ANSWER).divide(number.numerator, number.denominator)
                return f"{digits:f}"
    return normalize_answer(answer)


def _outcome(given: Value, reference: Value) -> Outcome:
    if (verdict := same(given, reference)) is not None:
        return "right" if verdict else "wrong"
    match usual_reading(given), usual_reading(reference):
        case (_, Words() | Compound() | Unreadable()):
            return "ungradable"
        case (
            Words(words=[_, _, *_]) | Compound(shape="series"),
            _,
        ):  # `I cannot say`, or `3 or 4`.
            return "no_answer"
    return "ungradable"
