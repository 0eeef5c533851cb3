"""From the text of an answer to its value. What cannot be read whole is `Unreadable`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from fractions import Fraction
from itertools import pairwise

from sft_core.grading.notation import outside_brackets, plain
from sft_core.grading.quantities import Evaluate, formula_in, quantity_in, ungrouped
from sft_core.grading.units import unit_of
from sft_core.grading.values import (
    Ambiguous,
    Clock,
    Compound,
    Equation,
    Expression,
    Keyword,
    Point,
    Quantity,
    Unreadable,
    Value,
    Words,
    same,
)

LONGEST_ANSWER = 500

_INFINITY, _MINUS_INFINITY = Keyword("infinity", "+"), Keyword("infinity", "-")
_KEYWORDS: dict[str, Value] = {
    r"yes|true|correct": Keyword("truth", "yes"),
    r"no|false|incorrect": Keyword("truth", "no"),
    r"(?:increas|ris)(?:e|es|ed|ing)|grow(?:s|ing)?|goes up": Keyword("trend", "up"),
    r"decreas(?:e|es|ed|ing)|falls|falling|drops|goes down": Keyword("trend", "down"),
    r"\+? ?(?:\\infty|inf(?:inity|inite)?)|infinitely many": _INFINITY,
    r"(?:-|negative|minus) ?(?:\\infty|inf(?:inity)?)": _MINUS_INFINITY,
    r"none|no (?:real )?(?:solution|root)s?|(?:the )?empty set|\\\{ ?\\\}": Keyword("nothing", ""),
    r"dne|does not exist|undefined": Unreadable("undefined"),
    r"\\mathbb\{r\}|all real(?:s| numbers)": Compound(
        "interval", (_MINUS_INFINITY, _INFINITY), "()"
    ),
}
_CHOICE = re.compile(
    r"(?:(?i:option|choice) )?(?:[(\[]([A-Ja-j])[)\]][.:]?(?: ?([^-+^\\].*| [-\\].*))?"
    r"|([A-J])(?:[.):]|(?= \(| - ))(?: (.*))?|([A-Ja-h]))"
)
_LABEL = re.compile(r"(?:^|(?<=[ ,;]))\(?([a-h]|i{1,3}|iv)\) ")
_CLOCK = re.compile(r"(\d\d?)(?::([0-5]\d)(?::([0-5]\d))?)? ?(?:([ap])\.? ?m\.?|(o'clock))?", re.I)
_DATES = ("%Y-%m-%d", "%B %d %Y", "%b %d %Y", "%d %B %Y", "%d %b %Y")
_MATRIX = re.compile(
    r"[(\[]?\\begin\{([pb]?matrix|array)\}(?:\{[lcr]+\})?((?:(?!\\begin).)*)\\end\{\1\}[)\]]?"
)
_BRACKETED = re.compile(r"(\(|\[|\\?\{)(.+?)(\)|\]|\\?\})")
_SYMBOL = r"(?:[a-zA-Z]|\\(?!pi|infty)[a-z]+)(?:_\w|_\{\w+\})?"
_NAME = re.compile(
    rf"{_SYMBOL}|\([a-z, ]+\)"
    r"|(?:[^\W\d_]|_\w|_\{\w+\}|[ :|{}]|\\(?:angle|frac|overline|triangle))+(?:\([^()]*\))?"
)
_VARIABLE = re.compile(
    r"(?<![a-zA-Z\\])(?![ckm]m|kg|ft| ?x \d)[a-zA-Z]{1,2}(?![a-zA-Z])"
    r"|\\(?:theta|alpha|beta|phi|lambda)"
)
_RESTATED = re.compile(r"(.+) \((?:or |i\.e\.,? )?(.+)\)")
_SERIES, _COMMA = re.compile(r"[,;]? (?:and|or) "), re.compile(r"[,;]")
_BETWEEN_ITEMS = re.compile(rf"{_SERIES.pattern}|[,;] ")
_UNION, _ANYWHERE = re.compile("∪| U "), re.compile("(?=.)")
_EQUALS, _ORDER = re.compile("[=≈∈]"), re.compile("[<>≤≥≠]")
_BEFORE_A_SMALLER_UNIT = re.compile(r"(?<=[a-z]),? (?:and )?(?=\d)")


def normalize_answer(answer: str) -> str:
    """The answer in the plain notation, without the punctuation of its sentence."""
    text = re.sub(r"(?i)^(?:the )?(?:final )?answer(?: is|:) ", "", plain(answer))
    return re.sub(r"(?<!\.)\.$", "", text.strip(" ,:;")).strip()


@dataclass(frozen=True)
class Parser:
    evaluate: Evaluate

    def parse(self, answer: str) -> Value:
        if len(answer) > LONGEST_ANSWER:
            return Unreadable(answer)
        text = normalize_answer(answer)
        try:
            usual, others = self._value(text), tuple(map(self._value, _respellings(text)))
        except RecursionError:
            return Unreadable(text)
        return Ambiguous(usual, others) if others else usual

    def _value(self, text: str) -> Value:
        text = text.strip()
        # The first reader that accounts for the whole text decides.
        readers = (
            *(_keyword, _date, _time, self._labelled, self._total, self._several, _choice),
            *(self._restated, self._equation, self._inequality, self._bracketed, _letters),
            *(self._quantity, _words),
        )
        found = (value for read in readers if text and (value := read(text)))
        return next(found, Unreadable(re.sub(r"(?<!\d) | (?!\d)", "", text)))

    def _values(self, texts: list[str]) -> tuple[Value, ...]:
        return tuple(map(self._value, texts))

    def _labelled(self, text: str) -> Value | None:
        """`(a) 2, (b) 7`"""
        before, *pieces = _LABEL.split(text)
        if before or len(pieces) < 4:
            return None
        texts = [re.sub(r"[,;.]? (and )?$", "", each) for each in pieces[1::2]]
        return Compound("list", tuple(map(Equation, pieces[::2], self._values(texts))))

    def _several(self, text: str) -> Value | None:
        """`3, 8`, `x = 3 or x = 8`, `±3`, and a union"""
        if len(texts := _split(_BETWEEN_ITEMS, text)) > 1:
            # `two hundred and five` and `2 and a half` are each one number.
            if re.search(r"(hundred|thousand|illion),? | and (an? |one[ -]|\d+/)", text) and (
                number := self._quantity(text)
            ):
                return Ambiguous(number, (self._list(texts),))
            return self._list(texts, is_series=len(_split(_SERIES, text)) > 1)
        if len(_split(_COMMA, ungrouped(text))) > 1:
            return self._list(_split(_COMMA, text))
        if len(texts := _split(_UNION, text)) > 1 and not _EQUALS.search(text):
            return Compound("union", self._values(texts))
        return self._list([text], is_series=True) if text.count("±") == 1 else None

    def _list(self, texts: list[str], is_series: bool = False) -> Compound:
        items: list[Value] = []
        for text in texts:
            signed = [text.replace("±", sign) for sign in "+-"] if text.count("±") == 1 else [text]
            for item in self._values(signed):
                items += (
                    item.items if isinstance(item, Compound) and item.shape == "list" else [item]
                )
        return Compound("series" if is_series else "list", tuple(items))

    def _total(self, text: str) -> Value | None:
        """`1 hour and 30 minutes`"""
        if len(texts := _BEFORE_A_SMALLER_UNIT.split(text)) < 2 or not text[0].isdigit():
            return None
        total, measures, unit = Fraction(0), [], ""
        for piece in map(self._quantity, texts):
            if not (isinstance(piece, Quantity) and piece.unit and not piece.amount.variables):
                return None
            unit, [point] = piece.unit, piece.amount.points
            if not (point and (measure := unit_of(unit).measure)):
                return None
            total += point.real * measure.factor
            measures.append(measure)
        if not all(a.base == b.base and a.factor > b.factor for a, b in pairwise(measures)):
            return None
        amount = Expression((Point(total / measures[-1].factor, is_exact=False),))
        return Ambiguous(Quantity(amount, unit), (self._list(texts),))

    def _restated(self, text: str) -> Value | None:
        """`0.5 (or 1/2)`. Parentheses that hold another number are an aside, or else a factor."""
        if not (found := _RESTATED.fullmatch(text)) or not (first := self._quantity(found[1])):
            return None
        if not (second := self._quantity(found[2])):
            return None
        if same(first, second):
            return first
        is_a_number = isinstance(second, Quantity) and not second.amount.variables
        return Unreadable(text) if is_a_number else None

    def _equation(self, text: str) -> Value | None:
        if len(sides := _split(_EQUALS, text)) < 2:
            return None
        if "≈" in text and sides[-2] and not _NAME.fullmatch(sides[-2]):
            return self._value(text.rpartition("≈")[0])  # The exact value is the answer.
        left, right = sides[0], self._value(sides[-1])
        name = left.replace(" ", "") if _NAME.fullmatch(left) else None
        variables = right.amount.variables if isinstance(right, Quantity) else ()
        if name and not variables:
            return Equation(name, right)
        if not name and not variables and not _VARIABLE.search(left):
            return right  # The left side is the working, as in `$3 + $4 = $7`.
        difference = formula_in(f"({left})-({sides[-1]})", self.evaluate)
        name = None if name in variables else name
        return Equation(name, right, difference) if name or difference else None

    def _inequality(self, text: str) -> Value | None:
        """`1 < x ≤ 5` gives x an interval."""
        signs = "".join(each[0] for each in outside_brackets(_ORDER, text))
        sides = _split(_ORDER, text)
        if signs and set(signs) <= set(">≥"):
            signs, sides = signs[::-1].replace(">", "<").replace("≥", "≤"), sides[::-1]
        places = [at for at, side in enumerate(sides) if re.fullmatch(_SYMBOL, side)]
        if not re.fullmatch("≠|[<≤]{1,2}", signs) or places not in ([1], [len(sides) - 2]):
            return None
        [at], name = places, sides[places[0]]
        if signs == "≠":
            point = self._value(sides[1 - at])
            halves = (_MINUS_INFINITY, point), (point, _INFINITY)
            intervals = tuple(Compound("interval", each, "()") for each in halves)
            return Equation(name, Compound("union", intervals))
        low = self._value(sides[0]) if at else _MINUS_INFINITY
        high = self._value(sides[-1]) if at < len(signs) else _INFINITY
        brackets = "(["[signs[:at] == "≤"] + ")]"[signs[at:] == "≤"]
        return Equation(name, Compound("interval", (low, high), brackets))

    def _bracketed(self, text: str) -> Value | None:
        if matrix := _MATRIX.fullmatch(text):
            rows = [self._values(it.split("&")) for it in matrix[2].split("\\\\") if it.strip()]
            if len(rows) == 1 or all(len(row) == 1 for row in rows):
                return Compound("tuple", tuple(cell for row in rows for cell in row), "()")
            return Compound("tuple", tuple(Compound("tuple", row, "()") for row in rows), "()")
        found = _BRACKETED.fullmatch(text)
        if not found or len(list(outside_brackets(_ANYWHERE, text.lstrip("\\")))) > 1:
            return None
        texts = _split(_BETWEEN_ITEMS, found[2])
        texts = texts if len(texts) > 1 else _split(_COMMA, found[2])
        if found[1].endswith("{"):
            return Compound("set", self._list(texts).items)
        if len(texts) == 1:
            return None
        items, brackets = self._values(texts), found[1] + found[3]
        is_unbounded = _INFINITY in items or _MINUS_INFINITY in items
        is_interval = len(items) == 2 and (is_unbounded or brackets not in ("()", "[]"))
        return Compound("interval" if is_interval else "tuple", items, brackets)

    def _quantity(self, text: str) -> Quantity | Ambiguous | None:
        if re.fullmatch(r"[^\W\d_]{3,}", text):  # A word is no product, but it may be a number.
            return quantity_in(text, lambda _: None)
        return quantity_in(text, self.evaluate)


def _split(separator: re.Pattern[str], text: str) -> list[str]:
    inner = (at for each in outside_brackets(separator, text) for at in each.span())
    edges = [0, *inner, len(text)]
    return [text[start:end].strip() for start, end in zip(edges[::2], edges[1::2], strict=True)]


def _respellings(text: str) -> Iterator[str]:
    """What the text may mean to people of other conventions."""
    if re.search(r"\\log(?!_)", text):
        yield re.sub(r"\\log(?!_)", r"\\ln", text)
    if re.search(r"\d,\d", text) and re.search(r";| and | or |[\\%^]", text):
        yield re.sub(r"(?<=\d),(?=\d)", ".", text)
    if ungrouped(text) != text:
        yield re.sub(r",(?=\d)", ", ", text)
    if not (found := re.fullmatch(r"([-$€£]*)(\d[\d., ]*\d)( ?[^\d\\]*)", text)):
        return
    sign, digits, unit = found.groups()
    if re.fullmatch(r"(\d+, ?)+\d{3}(\.\d+)?", digits):
        yield sign + re.sub("[, ]", "", digits) + unit
    if re.fullmatch(r"[1-9]\d{0,2}([. ]\d{3})+(,\d+)?|\d+,\d+", digits):
        yield sign + re.sub("[. ]", "", digits).replace(",", ".") + unit


def _keyword(text: str) -> Value | None:
    text = re.sub(r"(?i)^(yes|no|true|false)[,.] (?!.*\b(?:yes|no)\b)[a-z ,']+$", r"\1", text)
    return next((it for names, it in _KEYWORDS.items() if re.fullmatch(names, text.lower())), None)


def _choice(text: str) -> Value | None:
    if not (found := _CHOICE.fullmatch(text)):
        return None
    gloss = (found[2] or found[4] or "").strip()
    if re.search(r"\([A-J]\)|\b(not|wrong|incorrect)\b", gloss):
        return Unreadable(text)
    return Keyword("choice", (found[1] or found[3] or found[5]).upper(), gloss.strip("()- "))


def _letters(text: str) -> Value | None:
    """`BD` is two options, whose order may or may not matter."""
    if not re.fullmatch("[A-H]{2,}", text) or len(set(text)) < len(text):
        return None
    letters = tuple(Keyword("choice", letter) for letter in text)
    return Ambiguous(Compound("tuple", letters, "()"), (Compound("list", letters),))


def _date(text: str) -> Value | None:
    if re.search(r"\d{4}", text):
        bare = re.sub(r"(?<=\d)(st|nd|rd|th)\b|,| of\b", "", text)
        for layout in _DATES:
            with suppress(ValueError):
                return Keyword("date", datetime.strptime(bare, layout).date().isoformat())
    return None


def _time(text: str) -> Value | None:
    """A time of day, or a ratio: `3:10` may be either."""
    ratio = None
    if (terms := re.fullmatch(r"(\d+) ?: ?(\d+)", text)) and int(terms[2]):
        ratio = Quantity(Expression((Point(Fraction(int(terms[1]), int(terms[2]))),)))
    text = {"noon": "12 pm", "midnight": "12 am"}.get(text.lower(), text)
    found = _CLOCK.fullmatch(text)
    if not (found and any(found.groups()[1:]) and int(found[1]) <= (12 if found[4] else 24)):
        return ratio
    hour, minute, second = (int(each or 0) for each in found.groups()[:3])
    is_of_either_half = not found[4] and 0 < hour <= 12
    hour = hour % 12 + 12 * (found[4].lower() == "p") if found[4] else hour % 24
    clock = Clock(3600 * hour + 60 * minute + second, is_of_either_half)
    return Ambiguous(clock, (ratio,)) if ratio else clock


def _words(text: str) -> Value | None:
    words = re.sub(r"^(?i:the|an?) ", "", text.strip("!'")).split()
    is_prose = words and all(re.fullmatch(r"[^\W\d_]+(['-][^\W\d_]+)*", each) for each in words)
    return Words(tuple(words)) if is_prose else None
