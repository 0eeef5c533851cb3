"""One notation for the typography of LaTeX, Markdown and Unicode. Only layout is dropped."""

import re
from collections.abc import Iterator
from functools import lru_cache
from unicodedata import normalize

# As in pandoc, `$5 and $6` is money: no space comes before a closing dollar, and no digit after.
FORMULA = re.compile(
    r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$(?!\s)([^$\n]*[^$\s\\])\$(?!\d)"
    r"|(?<![\\\d])\$ ([^$\n]+) \$(?! ?\d)",
    re.DOTALL,
)
FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt|pi"

_STYLES = r"text(?:bf|it|rm|tt|normal)?|math(?:rm|bf|it|sf)|mbox|operatorname|boldsymbol|boxed|fbox"
_STYLED = re.compile(rf"\\({_STYLES})\s*\{{")
_BRACE = re.compile(r"\\.|[{}]")
_SYMBOLS = str.maketrans(
    dict.fromkeys("−–—‐‑‒", "-")
    | dict.fromkeys('\u200b\u200c\u200d\u2060\ufeff`“”"', "")
    | dict.fromkeys("×·⋅∙", r" \times ")
    | {"÷": "/", "⁄": "/", "π": r"\pi ", "∞": r"\infty ", "º": "°", "˚": "°", "’": "'", "。": "."}
    | {"⩽": "≤", "⩾": "≥", "∅": r"\{\}", "ℝ": r"\mathbb{R}", "⟨": "(", "⟩": ")", "¢": " cents"}
)
_COMMANDS = {
    name: meaning
    for meaning, names in {
        "": "left right big Big bigl bigr Bigl Bigr displaystyle textstyle rm bf",
        " ": "quad qquad",
        r"\frac": "dfrac tfrac cfrac",
        r"\binom": "dbinom tbinom",
        r" \times ": "cdot times",
        r"\{\}": "emptyset varnothing",
        "≤": "le leq leqslant", "≥": "ge geq geqslant", "≠": "ne neq", "<": "lt", ">": "gt",
        "≈": "approx", "∈": "in", "∪": "cup", "±": "pm", "°": "degree", "€": "euro", "Ω": "Omega",
        "(": "langle", ")": "rangle", r"\{": "lbrace", r"\}": "rbrace", " or ": "lor",
    }.items()
    for name in names.split()
}  # fmt: skip
_REWRITES = tuple(
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"\{,\}|,\\!\s*": ",",
        r"(?<!\\)\\[,;: ]|~(?<=\S~)|&(?==)": " ",
        r"\\!|\\(?=[$%])": "",
        r"(?:\{\})?\^ ?(?:\\circ\b|\{ ?\\circ ?\}|°|\{°\})": "°",
        r"(?<=[\w)])\*\*(?=-?[\d(])": "^",
        r"\*\*|(?<![^\s(])\*(?=\S+\*(?!\w))|(?<=\S)\*(?![^\s.,])": "",
        r"(?<=\d) ?[x*] ?(?=10 ?\^)|(?<=[\w)]) ?\* ?(?=[\w(\\-])": r" \\times ",
        r"\^ ?(?:\(([-+]?\d+)\)|([-+]\d+|\d\d+))": r"^{\1\2}",
        r"(?:√|(?<![a-z\\])sqrt) ?(?:\(([^()]*)\)|([\d.]*\d|[a-z]\b))": r"\\sqrt{\1\2}",
        rf"(?<![a-zA-Z\\])(?!sec\b)({FUNCTIONS})(?![a-zA-Z])": r"\\\1",
        "<=": "≤",
        ">=": "≥",
    }.items()
)


@lru_cache(maxsize=4096)
def plain(text: str) -> str:
    r"""`$1{,}200\,\text{cm}^2$` and `**1,200 cm²**` both become `1,200 cm^2`."""
    if "\\begin" not in text:  # It was escaped once too often.
        text = re.sub(r"\\\\(?=[a-z]{2}|[%$])", r"\\", text)
    text = FORMULA.sub(lambda formula: next(filter(None, formula.groups())), text)
    text = re.sub("[⁰¹²³⁴-⁻]+", lambda raised: f"^{raised[0]}", text)
    text = re.sub("[₀-₉]+", lambda lowered: f"_{{{lowered[0]}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda fraction: f" {fraction[0]}", text)
    text = normalize("NFKC", text.translate(_SYMBOLS)).translate(_SYMBOLS)
    text = re.sub(r"\\([a-zA-Z]+)", lambda it: _COMMANDS.get(it[1], it[0]), _unstyled(text))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return " ".join(text.split())


def group_end(text: str, start: int) -> int | None:
    """Where the brace closes that was opened just before `start`."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return brace.start()
    return None


def outside_brackets(separator: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """Any closing bracket closes any opening one, as in `(0, 1]`."""
    for found in separator.finditer(text):
        before = text[: found.start()]
        if sum(map(before.count, "([{")) == sum(map(before.count, ")]}")):
            yield found


def _unstyled(text: str) -> str:
    while (style := _STYLED.search(text)) and (end := group_end(text, style.end())) is not None:
        before, inside = text[: style.start()], text[style.end() : end]
        # `5\text{m}` is five metres, where `5m` is a product.
        is_set_apart = re.match(r"[^\W\d]", inside) and re.search(r"[\d}]$|\\[a-z]+$", before)
        is_a_constant = style[1] == "mathrm" and inside in ("e", "i")
        text = before + " " * bool(is_set_apart and not is_a_constant) + inside + text[end + 1 :]
    return text
