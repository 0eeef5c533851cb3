"""Units of measure, by Pint. Any other word after a number is a noun, such as `marbles`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any, NamedTuple

PER_PERIOD = r"\ban? (?=(?:hour|minute|second|day|week|month|year)\b)"

_MONEY = (
    "dollar = [dollars] = USD = buck", "cent = dollar / 100 = _ = penny = pennies",
    "euro = [euros] = EUR", "sterling = [sterling] = GBP", "yen = [yen]", "rupee = [rupees]",
)  # fmt: skip
# `$5 a day` answers the same question as `$5`.
_A_PRICE = r"^((?:dollar|cent|euro|sterling|rupee)s?|yen)\b(.+)"
_SPELLINGS = {
    r"(?:degrees?|°) ?(?:C|[Cc]elsius|[Cc]entigrade)\b|\b[Cc]elsius": "degC",
    r"(?:degrees?|°) ?(?:F|[Ff]ahrenheit)\b|\b[Ff]ahrenheit": "degF",
    "°": "degree",
    r"%|per cent\b|percentage$|pct": "percent",
    PER_PERIOD: "per ",
    r"\bsq\.": "sq",
}
# What a question may have asked for, when an answer or a reference is a bare number.
_EVERYDAY = (
    "mm", "cm", "m", "km", "inch", "foot", "yard", "mile", "cm^2", "m^2", "inch^2", "foot^2",
    "yard^2", "hectare", "acre", "ml", "l", "cup", "pint", "quart", "gallon", "inch^3", "foot^3",
    "g", "kg", "ounce", "pound", "ton", "s", "minute", "hour", "day", "week", "month", "year",
    "m/s", "km/hour", "mph", "foot/s", "degree", "radian", "degC", "degF", "kelvin", "J", "cal",
    "eV", "erg", "Pa", "atm", "dollar", "cent",
)  # fmt: skip


class Measure(NamedTuple):
    """A unit that Pint knows. An amount `x` of it is `x * factor + offset` of `base`."""

    base: str
    factor: Fraction
    offset: Fraction

    def into(self, other: "Measure") -> tuple[Fraction, Fraction]:
        """The factor and the offset that convert to another measure with the same base."""
        return self.factor / other.factor, (self.offset - other.offset) / other.factor

    def neighbours(self) -> Iterator["Measure"]:
        """The other units in which people give such an amount."""
        yield from (self._replace(factor=self.factor * Fraction(1000) ** n) for n in (-2, -1, 1, 2))
        yield from (it for it in map(_measure, _EVERYDAY) if it and it.base == self.base)


class Unit(NamedTuple):
    measure: Measure | None
    nouns: frozenset[str]
    """The words that follow the measure, as stems."""


@lru_cache(maxsize=4096)
def unit_of(text: str) -> Unit:
    """`km north` is a measure and a noun, and `red marbles` two nouns. Only nouns follow a `;`."""
    for spelling, name in _SPELLINGS.items():
        text = re.sub(spelling, name, text)
    text = re.sub(_A_PRICE, lambda price: f"{price[1]} ; {price[2].replace('/', ' per ')}", text)
    words = [word.lower() if word.istitle() and len(word) > 3 else word for word in text.split()]
    measures = (
        (count, _measure(" ".join(words[:count])))
        for count in range([*words, ";"].index(";"), 0, -1)
    )
    count, measure = next((each for each in measures if each[1]), (0, None))
    nouns = (re.sub(r"(ie|e)?s$|ed?$|y$", "", word.casefold()) for word in words[count:])
    return Unit(measure, frozenset(nouns) - {";"})


@lru_cache(maxsize=4096)
def _measure(text: str) -> Measure | None:
    registry = _registry()
    with suppress(Exception):  # Pint's parser raises errors of many kinds for what is no unit.
        unit = registry.parse_units(text)
        zero, one = (registry.Quantity(Decimal(each), unit).to_root_units() for each in (0, 1))
        base = " ".join(f"{name}^{power:.0f}" for name, power in sorted(one.unit_items()))
        offset = Fraction(zero.magnitude)
        factor = Fraction(one.magnitude) - offset
        if offset:  # Pint rounds Fahrenheit's ninths, and no relative tolerance covers that at 0°.
            factor, offset = factor.limit_denominator(), offset.limit_denominator()
        return Measure(base, factor, offset)
    return None


@cache
def _registry() -> Any:
    from pint import UnitRegistry  # It takes half a second, and most answers have no unit.

    registry: Any = UnitRegistry(non_int_type=Decimal)
    for definition in _MONEY:
        registry.define(definition)
    return registry
