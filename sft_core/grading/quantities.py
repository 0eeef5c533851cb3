"""Reading an amount with its sign and its unit. Every word in it must be accounted for."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from string import ascii_lowercase

from text_to_num import text2num

from sft_core.grading.notation import outside_brackets
from sft_core.grading.units import PER_PERIOD
from sft_core.grading.values import Ambiguous, Expression, Point, Quantity

Evaluate = Callable[[str], Expression | None]
"""From a formula in LaTeX to its value, or None."""


def _any_of(words: str) -> str:
    return rf"(?i:\b(?:{'|'.join(words.split())})\b)"


_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6}
_SCALES |= {"crore": 10**7, "billion": 10**9, "bn": 10**9, "trillion": 10**12}
_SCALES |= {"quadrillion": 10**15}
_MONEY_SCALES = {"k": " thousand", "m": " million", "b": " billion"}
_ORDINALS = "half third fourth fifth sixth seventh eighth ninth tenth"
_DENOMINATORS = {name: number for number, name in enumerate(_ORDINALS.split(), start=2)}
_DENOMINATORS |= {"halve": 2, "quarter": 4, "hundredth": 100, "thousandth": 1000}
_CURRENCIES = {"$": "dollar", "€": "euro", "£": "sterling", "¥": "yen", "₹": "rupee"}
_CURRENCIES |= {"USD": "dollar", "Rs": "rupee"}

NUMBER_WORD = _any_of(
    "zero one two three four five six seven eight nine ten eleven twelve (?:thir|four|fif|six|seven"
    "|eigh|nine)teen (?:twen|thir|for|fif|six|seven|eigh|nine)ty"
)
SIGN = _any_of("negative minus positive")
ROUGHLY = _any_of("about approximately approx around roughly exactly precisely")
FALL = _any_of(
    "decreased? decreases declined? reduced reduction loss lost loses? drops? dropped falls? fell "
    "down deficit debt owes? below less fewer lower shorter ago BCE?"
)
FUNCTION_WORD = _any_of(
    "a an the and or but so as because since which that who where when if then is are was were be "
    "will would can has have had do does of in on at by for from to with after before during over "
    "than each every altogether total overall now left remaining i we it he she they this"
)
_CHANGES_A_NUMBER = "|".join([
    NUMBER_WORD,
    _any_of(" ".join(f"{word}s?" for word in (*_SCALES, *_DENOMINATORS) if word != "quarter")),
    _any_of(
        "not no or than least most plus minus negative divided multiplied out root power factorial "
        "tens ones twice double triple base binary mod modulo maybe perhaps over grand mil "
        r"repeating recurring \w+illion(?:th)?s? \w*(?:een|ie|ven|lf)ths?"
    ),
])  # fmt: skip
_SHORT_UNITS = "[mckn]m|[mk]gs?|m[lLs]|ft|yd|mi|lbs?|oz|hrs?|mins?|secs?|[mk]ph|k?Hz|k[JWN]|eV"

_GROUPED = r"[1-9]\d{0,2}(?P<separator>[, '])\d{3}(?:(?P=separator)\d{3})*"
_DECIMAL = re.compile(
    rf"(?P<whole>{_GROUPED}|\d*)(?:\.(?P<places>\d+))?"
    r"(?:(?: ?[eE]\{?| \\times 10 ?\^ ?\{? ?)(?P<exponent>[-+]?\d{1,3}) ?\}?)?"
)
_REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar) ?\{(\d+)\}")
_FRACTION = re.compile(r"(?:(\d+)(?: and)? )?(\d+) ?/ ?(0*[1-9]\d*)")
_IN_WORDS = re.compile(
    rf"{NUMBER_WORD}(?:[ -](?:{NUMBER_WORD}|hundred|(?:thousand|[mb]illion),?(?= )(?= (?:and )?"
    rf"{NUMBER_WORD})|(?:and|point)(?= {NUMBER_WORD}(?![ -](?:{'|'.join(_DENOMINATORS)})))))*"
)
_AS_A_SHARE = re.compile(rf"(?:(\d+|an?)[ -]|^(?=half))({'|'.join(_DENOMINATORS)})s?\b", re.I)
_OPENING = re.compile(
    rf"(?:(?:{ROUGHLY}\.?|[≈~]) ?)?(?:(?:an? )?(?P<fall>{FALL})(?: of| by)? )?"
    rf"(?P<sign>[-+]|{SIGN}|) ?"
    r"(?:(?:US(?=\$))?(?P<currency>[$€£¥₹]|USD|Rs\b)(?:(?<=s)\.)? ?(?P<inner>-?))?"
)
_UNIT_START = re.compile(
    rf"(?<=[\w}})!]) ?(?=[%°Ω$€£])|(?<=[\d}})])(?=(?:{_SHORT_UNITS})\b|/\w{{3}})| "
)
_UNIT = re.compile(r"(?:[^\W\d_]|[%° /'.-]|\^-?\d|(?<=[a-z])\*)+")
_UNIT_SYMBOL = re.compile(rf"[mgshlLNJWVACFKMTΩ]|{_SHORT_UNITS}|in|an?|sq|up|[A-Z]\w|\w[A-Z]|μ\w")
_DESCRIPTION = re.compile(rf"(?<![/*])(?!in\^|A\b|{PER_PERIOD}){FUNCTION_WORD}")
_DIGITS_OF_A_DOUBLE, _NOISE = 15, Fraction(1, 10**13)


def quantity_in(text: str, evaluate: Evaluate) -> Quantity | Ambiguous | None:
    """`text` is in the plain notation."""
    opening = _OPENING.match(text)
    assert opening
    text, is_below_zero = re.subn(r" below (?:zero|0)$", "", text[opening.end() :])
    if currency := _CURRENCIES.get(opening["currency"], ""):
        text = re.sub(r"(?i)(?<=\d)[kmb]$", lambda short: _MONEY_SCALES[short[0].lower()], text)
    written, scale, unit = _pieces(_with_digits(text))
    is_negative = opening["sign"].lower() in ("-", "minus", "negative") or opening["inner"]
    if not (amount := _amount("-" * bool(is_negative or is_below_zero) + written, evaluate)):
        return None

    unit = unit if currency in unit.lower() or unit == "USD" else f"{currency} {unit}".strip()
    unit = f"{unit} ; {opening['fall']}".strip() if opening["fall"] else unit
    usual = Quantity(amount.scaled(scale), unit)
    # A question may ask for the answer in millions, and may count a loss as a negative gain.
    others = [Quantity(amount, unit)] if scale != 1 else []
    if opening["fall"] or re.search(FALL, text):
        others.append(Quantity(amount.scaled(-scale), unit))
    return Ambiguous(usual, tuple(others)) if others else usual


def formula_in(text: str, evaluate: Evaluate) -> Expression | None:
    """None if it has words, which the parser would take for products of letters."""
    text = ungrouped(text)
    letters = re.sub(r"\\[a-zA-Z]+|_\{\w+\}", "?", text)
    if re.search(rf"[^\W\d_]{{4}}|[a-zA-Z]{{2}} [a-zA-Z]{{2}}|{_CHANGES_A_NUMBER}|[,;:]", letters):
        return None
    # A range or a score, a date, an ordinal, and a Roman numeral.
    if re.fullmatch(r"\d+(-\d+)+|\d+/\d+/\d+|\d+(st|nd|rd|th)\b.*|[IVX]{2,}", text):
        return None
    slack = max((_slack(each) for each in re.findall(r"\d*\.\d+", text)), default=Fraction(0))
    return replace(found, slack=slack) if (found := evaluate(text)) else None


def ungrouped(text: str) -> str:
    """Without the commas that can be separators of thousands."""
    number = r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)"
    return re.sub(number, lambda found: found[0].replace(",", ""), text)


def _with_digits(text: str) -> str:
    """`two and a half million` becomes `2 and 1/2 million`."""
    text = re.sub(rf"^an? (?={'|'.join(_SCALES)})", "one ", text, flags=re.I)

    def digits(found: re.Match[str]) -> str:
        whole, _, places = found[0].lower().replace(",", "").partition(" point ")
        with suppress(ValueError):
            numbers = [text2num(each, "en") for each in (whole, *places.split())]
            return f"{numbers[0]}.{''.join(map(str, numbers[1:]))}".removesuffix(".")
        return found[0]

    def share(found: re.Match[str]) -> str:
        if found[2].lower() == "quarter" and found[0].endswith("s") and "-" not in found[0]:
            return found[0]  # They may be coins.
        count = found[1] if found[1] and found[1].isdigit() else 1
        return f"{count}/{_DENOMINATORS[found[2].lower()]}"

    return _AS_A_SHARE.sub(share, _IN_WORDS.sub(digits, text))


def _pieces(text: str) -> tuple[str, Fraction, str]:
    """`2.5 million people` is an amount, a scale and a unit."""
    for start in outside_brackets(_UNIT_START, text):
        amount, words, scale = text[: start.start()], text[start.end() :], Fraction(1)
        while (name := words.partition(" ")[0].lower().removesuffix("s")) in _SCALES:
            scale, words = scale * _SCALES[name], words.partition(" ")[2]
        is_an_argument = re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", amount) and "°" in words
        is_whole = re.search(r"\d|\\pi", amount) and re.search(r"[\w})!]$", amount)
        if is_whole and not is_an_argument and (unit := _unit_in(words)) is not None:
            return amount, scale, unit
    return text, Fraction(1), ""


def _unit_in(words: str) -> str | None:
    """The unit in the words after an amount, or None if they may change that amount."""
    words = re.sub(r"\^\{ ?(-?\d) ?\}", r"^\1", re.sub(r"^\((.*)\)$", r"\1", words))
    words = re.sub(r"\\mu ", "μ", _CURRENCIES.get(words, words)).replace(r" \times ", "*")
    if words in ("", "in"):
        return words
    is_changed = re.search(rf"{_CHANGES_A_NUMBER}|^(?:squared|cubed|-|/ )", words)
    if is_changed or not _UNIT.fullmatch(words):
        return None
    # As in `5 cups of flour`.
    unit, *description = (each.strip(" .") for each in _DESCRIPTION.split(words))
    is_a_product = any(
        (len(word) < 3 or word in ascii_lowercase) and not _UNIT_SYMBOL.fullmatch(word)
        for word in re.findall(r"[^\W\d_]+", unit)
    )
    return None if is_a_product else " ; ".join([unit, *filter(None, description)]).strip()


def _amount(text: str, evaluate: Evaluate) -> Expression | None:
    """Numbers are read here, which is far quicker than as formulas."""
    sign, digits = (-1, text[1:]) if text.startswith("-") else (1, text)
    if (found := _DECIMAL.fullmatch(digits)) and (found["whole"] or found["places"]):
        written = re.sub(r"\D", "", found["whole"]) + "." + (places := found["places"] or "")
        number = Fraction(written) * Fraction(10) ** int(found["exponent"] or 0)
        may_be_rounded = places or found["exponent"]
        significant = written.replace(".", "").strip("0")
        is_a_double = len(significant) >= _DIGITS_OF_A_DOUBLE and len(places) > 5
        return Expression(
            (Point(sign * number),),
            slack=_slack(written) if may_be_rounded else Fraction(0),
            noise=_NOISE if is_a_double else Fraction(0),
        )
    with_a_slash = re.sub(r" ?\\frac\{(\d+)\}\{(\d+)\}$", r" \1/\2", digits).strip()
    if found := _FRACTION.fullmatch(with_a_slash):
        number = int(found[1] or 0) + Fraction(int(found[2]), int(found[3]))
    elif found := _REPEATING.fullmatch(digits):
        repeated = Fraction(int(found[3]), (10 ** len(found[3]) - 1) * 10 ** len(found[2]))
        number = Fraction(f"0{found[1]}.{found[2]}") + repeated
    else:
        return formula_in(text, evaluate) if digits else None
    return Expression((Point(sign * number),))


def _slack(decimal: str) -> Fraction:
    """The relative error of a decimal that was rounded or cut short. One digit was only rounded."""
    digits = int(decimal.replace(".", ""))
    return Fraction(1, digits * (2 if digits < 10 else 1)) if digits else Fraction(0)
