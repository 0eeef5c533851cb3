"""One value in two spellings is never wrong, and another value is never right."""

from collections import Counter
from decimal import Decimal
from random import Random
from typing import NamedTuple

from sft_core.grading.answers import final_answer

TRIALS = 2000

# For each dimension: its units, each with its size and its spellings.
_UNITS = (
    {1: ("m", "meters", "metres"), 1000: ("km", "kilometers"), Decimal("0.01"): ("cm",)},
    {1: ("s", "seconds"), 60: ("min", "minutes"), 3600: ("h", "hours", "hrs")},
    {1: ("g", "grams"), 1000: ("kg", "kilograms")},
    {1: ("cents",), 100: ("dollars", "$")},
    {1: ("m/s", "meters per second"), 1000: ("km/s",)},
    {1: ("m^2", "square meters", "m²"), 10**6: ("km^2", "square kilometers")},
)
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve"
_FRAMES = (
    "So the result is $\\boxed{%s}$.",
    "\\[\n\\boxed{%s}\n\\]",
    "First 2 + 2 = 4. The answer is %s.",
    "**Final answer:** %s",
    "<think>Is it 7?</think>\n<answer>%s</answer>",
    "In the end it comes to %s.",
)


class Amount(NamedTuple):
    number: Decimal
    """In the unit."""
    dimension: int | None
    size: object = 1


def an_amount(random):
    digits = Decimal(random.randint(1, 10 ** random.randint(1, 6)))
    number = random.choice([1, 1, -1]) * digits.scaleb(random.choice([0, 0, 0, -1, -2, -9, 3, 6]))
    dimension = random.choice([None, random.randrange(len(_UNITS))])
    return Amount(number, dimension, dimension is None or random.choice(list(_UNITS[dimension])))


def digits_of(number, random, is_latex):
    plain, grouped = f"{number.normalize():f}", f"{number.normalize():,f}"
    mantissa, exponent = f"{number.normalize():e}".split("e")
    raised = str(int(exponent)).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
    top, bottom = number.as_integer_ratio()
    forms = [plain, grouped, grouped.replace(",", " "), f"{number:E}", repr(float(number))]
    forms += [plain + ("0" if "." in plain else ".00"), f"{top}/{bottom}" if bottom > 1 else plain]
    if is_latex:
        forms += [grouped.replace(",", each) for each in ("{,}", "\\,", ",\\!")]
        forms += [f"{mantissa} \\{sign} 10^{{{int(exponent)}}}" for sign in ("times", "cdot")]
        forms += [f"\\dfrac{{{top}}}{{{bottom}}}"]
    else:
        forms += [f"{mantissa} × 10{raised}", f"{mantissa} x 10^{int(exponent)}"]
        forms += [f"{(number / 10**6).normalize():f} million"] * (number >= 10**6)
        forms += [_SMALL.split()[top]] if bottom == 1 and top <= 12 else []
    return random.choice(forms)


def spelled(amount, random, is_latex):
    signs = ["-", "−"] if is_latex else ["-", "−", "–", "negative ", "minus "]
    sign = random.choice(signs) * (amount.number < 0)
    digits = digits_of(abs(amount.number), random, is_latex)
    if amount.dimension is None:
        return sign + digits
    unit = random.choice(_UNITS[amount.dimension][amount.size])
    if unit == "$":
        return sign + ("\\$" if is_latex else "$") + digits
    styles = ["\\text{ %s}", "\\,\\mathrm{%s}", " \\text{%s}"] if is_latex else [" %s"]
    return sign + digits + random.choice(styles) % unit


def outcomes(grader, change):
    """Of solutions with an amount that `change` has made of the reference's."""
    random, pairs = Random(0), []
    while len(pairs) < TRIALS:
        reference, frame = an_amount(random), random.choice(_FRAMES)
        if given := change(reference, random):
            solution = frame % spelled(given, random, is_latex="boxed" in frame)
            pairs.append((solution, spelled(reference, random, is_latex=random.random() < 0.5)))
    found = grader.outcomes([(final_answer(solution), answer) for solution, answer in pairs])
    return Counter(found), dict(zip(found, pairs, strict=True))


def converted(amount, random):
    if amount.dimension is None or random.random() < 0.3:
        return amount._replace(dimension=None)
    size = random.choice([amount.size, min(_UNITS[amount.dimension])])
    return amount._replace(number=amount.number * amount.size / size, size=size)


def changed(amount, random):
    number, step = amount.number, Decimal(1).scaleb(amount.number.as_tuple().exponent)
    if random.random() < 0.7:
        return amount._replace(number=random.choice([-number, number + step, number * 10]))
    if amount.dimension is None:
        return None
    dimension = random.randrange(len(_UNITS))
    other = Amount(number, dimension, random.choice(list(_UNITS[dimension])))
    return other if other != amount else None


def test_one_value_in_two_spellings_is_never_wrong_and_nearly_always_right(grader):
    counts, examples = outcomes(grader, converted)

    assert not counts["wrong"], examples["wrong"]
    assert counts["right"] >= 0.95 * TRIALS, examples


def test_another_value_sign_or_unit_is_never_right_and_mostly_wrong(grader):
    counts, examples = outcomes(grader, changed)

    assert not counts["right"], examples["right"]
    assert counts["wrong"] >= 0.8 * TRIALS, examples
