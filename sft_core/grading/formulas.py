"""Evaluating a formula, by math-verify's parser and SymPy. Call this only in a sandbox, as
`9^{9^{9^9}}` is a formula too.

math-verify's own `parse` and `verify` are not used. They drop what they cannot read, and take any
two numbers below 1e-6 to be equal.

The sandbox's child imports this module and values.py, so they must import nothing else heavy.
"""

import re
from fractions import Fraction
from random import Random
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy
from math_verify.parser import NormalizationConfig, normalize_latex

from sft_core.grading.values import DIGITS, Expression, Point

_AS_WRITTEN = ConversionConfig(lowercase_symbols=False)
_BRACES_ADDED = NormalizationConfig(basic_latex=False, malformed_operators=True, boxed="none")
# The parser reads these as something else: `101_2` as 101, `x'` and `x^T` as x, `5!!` as (5!)!.
# And people do not agree on `1/2x`.
_MISREAD = re.compile(r"[\d)}]_|'|\^\{?T|!!|\d \d|/ ?\d+ ?(?!\\times)[a-zA-Z\\(]|[%=<>]")
_MIXED_NUMBER = re.compile(r"(?<![\d.^_])(\d+) ?(\\frac\{\d+\}\{\d+\})")
_DECIMAL = re.compile(r"(\d*)\.(\d+)")
_MOST_BITS = 100_000
# Positive, negative and whole, as two formulas may agree on just one of those domains.
_DOMAINS = ((1, 900, 997), (1000, 9000, 997), (1000, 9000, 997), (-9000, -1, 997), (11, 40, 1))


class _LatexParser(_Latex2Sympy):
    def convert_postfix_list(self, arr: Any, i: int = 0) -> Any:
        """Keeps a number apart from the one before it. The parser would take any such pair for a
        mixed number, whatever its settings say, and so read `2(3)` as 5."""
        factor = super().convert_postfix_list(arr, i)
        return sympy.UnevaluatedExpr(factor) if i and isinstance(factor, sympy.Rational) else factor


def evaluate(latex: str) -> Expression | None:
    """The formula's value, or its values at fixed points if it has variables."""
    if _MISREAD.search(latex):
        return None
    formula = _LatexParser(None, None, False, _AS_WRITTEN).parse(_exact(latex))
    if not isinstance(formula, sympy.Expr) or formula.is_Matrix:
        return None
    formula = formula.replace(sympy.UnevaluatedExpr, lambda number: number)
    formula = formula.xreplace({sympy.I: sympy.Symbol("I"), sympy.Symbol("i"): sympy.I})
    variables = sorted(formula.free_symbols, key=str)
    points = tuple(
        _value(formula, {each: _probe(each.name, number) for each in variables})
        for number in range(len(_DOMAINS) if variables else 1)
    )
    if not any(points):
        return None
    return Expression(points, tuple(map(str, variables)), bool(formula.is_polynomial(*variables)))


def _exact(latex: str) -> str:
    """With decimals as fractions, which the parser would round to doubles."""
    latex = re.sub(r"([\d.]+) ?°", r"(\1 \\pi / 180)", latex)
    latex = _MIXED_NUMBER.sub(r"(\1+\2)", normalize_latex(latex, _BRACES_ADDED))
    return _DECIMAL.sub(lambda it: rf"{{\frac{{{it[1]}{it[2]}}}{{{10 ** len(it[2])}}}}}", latex)


def _probe(variable: str, number: int) -> sympy.Rational:
    least, most, denominator = _DOMAINS[number]
    return sympy.Rational(Random(f"{variable} {number}").randint(least, most), denominator)


def _value(formula: Any, at: dict[Any, Any]) -> Point | None:
    value = formula.replace(_is_odd_root, lambda it: sympy.real_root(it.base, it.exp.q) ** it.exp.p)
    value = value.subs(at).doit()
    parts = (value, sympy.S.Zero) if value.is_Rational else value.evalf(DIGITS).as_real_imag()
    if not all(each.is_Rational or each.is_Float for each in parts):
        return None
    if any(each and abs(sympy.log(abs(each).evalf(), 2)) > _MOST_BITS for each in parts):
        return None
    # Where all digits have cancelled, as in sin²1 + cos²1 - 1, what is left is not comparable.
    exact = (sympy.Rational(each) if each.is_comparable else sympy.S.Zero for each in parts)
    real, imaginary = (Fraction(each.p, each.q) for each in exact)
    return Point(real, imaginary, is_exact=value.is_Rational)


def _is_odd_root(part: Any) -> bool:
    """The cube root of -8 is -2 at school, and complex in SymPy."""
    return bool(part.is_Pow and part.exp.is_Rational and part.exp.q > 1 and part.exp.q % 2)
