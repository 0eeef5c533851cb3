"""What an answer can be, and whether two are the same.

A comparison gives True or False only with evidence for it, and otherwise None.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Context
from fractions import Fraction
from itertools import combinations
from operator import ne, or_
from typing import Literal, NamedTuple
from unicodedata import normalize

from sft_core.grading.units import Measure, unit_of

Verdict = bool | None

DIGITS = 50
"""Of a number that is not rational."""

_ZERO = Fraction(0)
_ROUNDING = Fraction(1, 10**24)  # Relative. Pint's factors have 28 digits.
# A month is 4 weeks, a ton 1,000 kg and a GB 1,024 MB. Pint says otherwise, but none is wrong.
_RULE_OF_THUMB = Fraction(1, 8)
_PERCENT, _ANGLE, _TEMPERATURE, _INFORMATION = "", "radian^1", "kelvin^1", "bit^1"


class Point(NamedTuple):
    real: Fraction
    imaginary: Fraction = _ZERO
    is_exact: bool = True

    @property
    def size(self) -> Fraction:
        return abs(self.real) + abs(self.imaginary)

    def times(self, other: "Point") -> "Point":
        real = self.real * other.real - self.imaginary * other.imaginary
        imaginary = self.real * other.imaginary + self.imaginary * other.real
        return Point(real, imaginary, self.is_exact and other.is_exact)


@dataclass(frozen=True)
class Expression:
    """A number, or a formula as its values at points that are the same for every formula."""

    points: tuple[Point | None, ...]
    """None where it is not defined."""
    variables: tuple[str, ...] = ()
    is_polynomial: bool = True
    slack: Fraction = _ZERO
    """Its relative error, if it is a decimal that has been rounded."""
    noise: Fraction = _ZERO
    """The relative error that says nothing, if it was printed from a floating-point number."""

    def scaled(self, factor: Fraction, offset: Fraction = _ZERO) -> "Expression":
        points = (
            it and it._replace(real=it.real * factor + offset, imaginary=it.imaginary * factor)
            for it in self.points
        )
        return replace(self, points=tuple(points))


@dataclass(frozen=True)
class Quantity:
    amount: Expression
    unit: str = ""


@dataclass(frozen=True)
class Keyword:
    """One of a closed list, whose other members all mean something else."""

    kind: Literal["truth", "trend", "choice", "date", "infinity", "nothing"]
    name: str
    gloss: str = ""
    """What follows an option's letter."""


@dataclass(frozen=True)
class Clock:
    seconds: int
    """Since midnight."""
    is_of_either_half: bool
    """As in 5:30, which does not say whether it is before or after noon."""


@dataclass(frozen=True)
class Words:
    words: tuple[str, ...]


@dataclass(frozen=True)
class Compound:
    shape: Literal["tuple", "interval", "union", "set", "list", "series"]
    """A list has only commas between its items. A series has `and` or `or`, so it may be a hedge,
    or one amount in two pieces."""
    items: tuple["Value", ...]
    brackets: str = ""


@dataclass(frozen=True)
class Equation:
    name: str | None
    """What it gives the value of, as in `x = 3` and `(a) 3`. None for `x + y = 3`."""
    right: "Value"
    difference: Expression | None = None
    """The left side minus the right."""


@dataclass(frozen=True)
class Ambiguous:
    """Only the usual reading can make an answer right. The others keep it from being wrong."""

    usual: "Value"
    others: tuple["Value", ...]


@dataclass(frozen=True)
class Unreadable:
    text: str


Value = Quantity | Keyword | Clock | Words | Compound | Equation | Ambiguous | Unreadable


def same(given: Value, reference: Value) -> Verdict:
    if given == reference:
        return True
    match given, reference:
        case (Ambiguous(), _) | (_, Ambiguous()):
            pairs = ((a, b) for a in _readings(given) for b in _readings(reference))
            usual = same(*next(pairs))
            return None if usual is False and any(same(*pair) for pair in pairs) else usual
        case (Unreadable(), _) | (_, Unreadable()):
            return None
        case (Compound(), Compound()):
            return _same_parts(given, reference)
        case (Compound(shape="series" | "list" | "set"), _):
            return _same_as_one(given, [same(each, reference) for each in given.items])
        case (_, Compound(shape="series" | "list" | "set")):
            if isinstance(given, Equation) and isinstance(given.right, Compound):
                return same(given.right, reference)
            return _same_as_one(reference, [same(given, each) for each in reference.items])
        case (Equation(), Equation()):
            return _same_equations(given, reference)
        case (Equation(name=str()), _):
            return same(given.right, reference)
        case (_, Equation(name=str())):
            return same(given, reference.right)
        case (Equation(difference=Expression(variables=[_, _, *_])), Quantity()):
            return same(given.right, reference) or None  # As in `a + b = 7`.
        case (Quantity(), Quantity()):
            return _same_quantities(given, reference)
        case (Keyword(), Keyword()) if given.kind == reference.kind:
            is_glossed_otherwise = given.name == reference.name and given.gloss and reference.gloss
            return None if is_glossed_otherwise else given.name == reference.name
        case (Keyword(kind=kind), Quantity(amount)) | (Quantity(amount), Keyword(kind=kind)):
            is_some = any(each and each.size for each in amount.points)
            return False if kind == "infinity" or (kind == "nothing" and is_some) else None
        case (Clock(), Clock()):
            if (given.seconds - reference.seconds) % (12 * 3600):
                return False
            return None if given.is_of_either_half or reference.is_of_either_half else False
        case (Words(), Words()):
            return _same_words(given.words, reference.words)
    return None


def signatures(value: Value) -> set[Hashable]:
    """Two values that are the same share one of these, so a vote need not compare all pairs."""
    match value:
        case Ambiguous(usual=inner) | Equation(name=str(), right=inner, difference=None):
            return signatures(inner)
        case Equation(right=right, difference=difference):
            sizes = [it.size for it in difference.points if it and it.size] if difference else []
            return signatures(right) | {tuple(_leading(each / sizes[0]) for each in sizes)}
        case Quantity(amount, unit):
            measure = unit_of(unit).measure if unit else None
            amounts = (amount, amount.scaled(measure.factor, measure.offset) if measure else amount)
            firsts = (next(filter(None, each.points)) for each in amounts)
            return {(_leading(each.real), _leading(each.imaginary)) for each in firsts}
        case Compound(items=items):
            # Only a comparison can tell their order. A list of one item is that item.
            keys = frozenset(min(signatures(each), key=repr) for each in items)
            return set(keys) if len(keys) == 1 else {keys}
        case Keyword(name=name):
            return {name}
        case Words(words):
            return {" ".join(words).casefold()}
    return {value}


def usual_reading(value: Value) -> Value:
    return _readings(value)[0]


def _readings(value: Value) -> tuple[Value, ...]:
    if not isinstance(value, Ambiguous):
        return (value,)
    return tuple(it for each in (value.usual, *value.others) for it in _readings(each))


def _leading(number: Fraction) -> Hashable:
    return Context(prec=10).divide(number.numerator, number.denominator)


def _all(verdicts: Iterable[Verdict]) -> Verdict:
    found = set(verdicts)
    return False if False in found else None if None in found else True


def _any(verdicts: Iterable[Verdict]) -> Verdict:
    found = set(verdicts)
    return True if True in found else None if None in found else False


def _unanimous(verdicts: Iterable[Verdict]) -> Verdict:
    return found.pop() if len(found := set(verdicts)) == 1 else None


def _same_points(a: Point, b: Point, noise: Fraction = _ZERO, slack: Fraction = _ZERO) -> Verdict:
    """`noise` is relative, and `slack` absolute."""
    distance = abs(a.real - b.real) + abs(a.imaginary - b.imaginary)
    noise = noise if a.is_exact and b.is_exact else max(noise, _ROUNDING)
    return True if distance <= noise * max(a.size, b.size) else None if distance < slack else False


def _same_amounts(a: Expression, b: Expression) -> Verdict:
    count = max(len(a.points), len(b.points))
    pairs = zip((a.points * count)[:count], (b.points * count)[:count], strict=True)
    noise = max(a.noise, b.noise)
    verdict = _unanimous(
        _same_points(p, q, noise, max(a.slack * p.size, b.slack * q.size))
        for p, q in pairs
        if p and q
    )
    # Another letter may stand for the same thing, or for a constant that the question gives.
    # And a constant of integration takes up any difference in the other constants.
    return verdict if verdict or (a.variables == b.variables and "C" not in a.variables) else None


def _same_quantities(a: Quantity, b: Quantity) -> Verdict:
    as_written = _same_amounts(a.amount, b.amount)
    if a.unit == b.unit:
        return as_written
    if not (a.unit and b.unit):  # The question has named the unit, so either may leave it out.
        with_unit, bare = (a, b) if a.unit else (b, a)
        if as_written or not (measure := unit_of(with_unit.unit).measure):
            return as_written
        if measure.base == _PERCENT:
            share = with_unit.amount.scaled(measure.factor)
            return _any([as_written, _same_amounts(share, bare.amount)])
        converted = (_converted(with_unit.amount, measure, it) for it in measure.neighbours())
        return None if any(_same_amounts(it, bare.amount) for it in converted) else as_written

    (ours, our_nouns), (theirs, their_nouns) = unit_of(a.unit), unit_of(b.unit)
    if not (our_nouns <= their_nouns or their_nouns <= our_nouns):
        return None
    if ours == theirs:
        return as_written
    if not (ours and theirs):
        return None
    if {ours.base, theirs.base} == {_ANGLE, _TEMPERATURE}:  # `degrees`, of whichever scale.
        return as_written or None
    if ours.base != theirs.base:  # Ounces may be fluid, and pounds may be money.
        return None
    verdict = _same_amounts(_converted(a.amount, ours, theirs), b.amount)
    is_excused = verdict is False and _converts_loosely(a.amount, ours, b.amount, theirs)
    return None if is_excused else verdict


def _converted(amount: Expression, unit: Measure, into: Measure) -> Expression:
    return replace(amount.scaled(*unit.into(into)), noise=max(amount.noise, _ROUNDING))


def _converts_loosely(a: Expression, ours: Measure, b: Expression, theirs: Measure) -> bool:
    """Whether people would take one for the other, though the exact conversion does not."""
    converted, (factor, offset) = _converted(a, ours, theirs), ours.into(theirs)
    if offset:  # 27 °C is 300 K to the degree, and a rise of 10 °C is one of 10 K.
        pairs = zip(converted.points, b.points, strict=False)
        is_near = all(abs(p.real - q.real) < 1 for p, q in pairs if p and q)
        return is_near or _same_amounts(a.scaled(factor), b) is not False
    ratio = max(factor, 1 / factor)
    if abs(ratio - round(ratio)) < ratio * _ROUNDING and ours.base != _INFORMATION:
        return False  # A whole number of one makes the other, and nobody rounds that.
    return _same_amounts(replace(converted, slack=_RULE_OF_THUMB), b) is None


def _same_equations(a: Equation, b: Equation) -> Verdict:
    if a.name and a.name == b.name:
        return same(a.right, b.right)
    ours, theirs = a.difference, b.difference
    if not (ours and theirs and ours.variables == theirs.variables):
        return None
    pairs = [(p, q) for p, q in zip(ours.points, theirs.points, strict=True) if p and q]
    crossed = ((p.times(s), r.times(q)) for (p, q), (r, s) in combinations(pairs, 2))
    is_a_multiple = _unanimous(_same_points(*each) for each in crossed)
    # `y = 1/x` is no multiple of `xy = 1`, nor is an equation with rounded coefficients.
    is_telling = all(it.is_polynomial and not it.slack for it in (ours, theirs))
    return is_a_multiple if is_a_multiple or is_telling else None


def _same_as_one(several: Compound, verdicts: Sequence[Verdict]) -> Verdict:
    """`verdicts` compare each of the items with a single value."""
    if all(verdicts):
        return True if several.shape == "series" or len(verdicts) == 1 else None
    # `x = 3, y = 4` and `Paris, France` may just say more than was asked, unlike `3, 4`.
    says_more = any(verdicts) and (_by_name(several) or isinstance(several.items[0], Words))
    return None if several.shape == "series" or None in verdicts or says_more else False


def _same_parts(a: Compound, b: Compound) -> Verdict:
    in_order = len(a.items) == len(b.items) and _all(map(same, a.items, b.items))
    shapes, ordered = {a.shape, b.shape}, {"tuple", "interval"}
    if shapes <= ordered:
        if not in_order or a.brackets == b.brackets:
            return in_order
        return False if "interval" in shapes else len(a.items) > 2 or None  # (1, 2) and [1, 2]
    if "union" in shapes or any(map(_is_an_interval, (*a.items, *b.items))):
        verdict = _same_sets(*((it,) if it.shape in ordered else it.items for it in (a, b)))
        # Conditions in a list may all have to hold, as in `x > 1 and x < 3`.
        return verdict if shapes <= {"union", *ordered} else verdict or None
    ours, theirs = _by_name(a), _by_name(b)
    if ours and ours.keys() == theirs.keys():
        return _all(same(value, theirs[name]) for name, value in ours.items())
    in_any_order = _same_sets(*([_unnamed(each) for each in it.items] for it in (a, b)))
    if ours and theirs:
        return None if in_any_order else in_any_order
    if ours or theirs or shapes & ordered:  # The order matters on one side, and may on the other.
        is_comparable = not shapes & {"set", "interval"}
        return (is_comparable and in_order) or (None if in_any_order else in_any_order)
    return in_any_order


def _same_sets(ours: Sequence[Value], theirs: Sequence[Value]) -> Verdict:
    table = [[same(a, b) for b in theirs] for a in ours]
    verdict = _all(map(_any, [*table, *zip(*table, strict=True)]))
    if not verdict:
        return verdict
    # A double root may be listed once or twice.
    counts = [sum(bool(same(a, b)) for b in ours) for a in ours]
    return counts == [sum(map(bool, row)) for row in table] or None


def _is_an_interval(value: Value) -> bool:
    value = _unnamed(value)
    return isinstance(value, Compound) and value.shape == "interval"


def _unnamed(value: Value) -> Value:
    return value.right if isinstance(value, Equation) and value.name else value


def _by_name(parts: Compound) -> dict[str, Value]:
    """The items, if each has a name of its own. Roots are numbered at will, so `x_1` is `x`."""
    named = (it for it in parts.items if isinstance(it, Equation) and it.name)
    found = {str(it.name).partition("_")[0]: it.right for it in named}
    return found if len(found) == len(parts.items) else {}


def _same_words(ours: Sequence[str], theirs: Sequence[str]) -> Verdict:
    """Two phrases may always mean the same. Single words and names differ, unless one looks like
    a form or an abbreviation of the other."""
    a, b = ([word.casefold() for word in each] for each in (ours, theirs))
    if a == b:
        return True
    is_a_word = (len(it) == 1 and it[0][1:].islower() for it in (ours, theirs))
    is_a_name = (all(map(str.istitle, it)) for it in (ours, theirs))
    if not all(map(or_, is_a_word, is_a_name)):
        return None
    a, b = (
        [normalize("NFKD", it).encode("ascii", "ignore").decode() for it in each] for each in (a, b)
    )
    initials = tuple("".join(word[:1] for word in each) for each in (a, b) if len(each) > 1)
    is_abbreviated = any(word.startswith(initials) for word in (*a, *b))
    return None if is_abbreviated or any(_are_alike(x, y) for x in a for y in b) else False


def _are_alike(a: str, b: str) -> bool:
    """As `Mon` and `Monday` are, and `grey` and `gray`. So is any word in another script."""
    differ_in_a_letter = len(a) == len(b) > 3 and sum(map(ne, a, b)) == 1
    return a.startswith(b[:4]) or b.startswith(a[:4]) or differ_in_a_letter
