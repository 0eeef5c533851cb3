"""The calls into Jinja. It evaluates constants as it parses, so even that needs the limits."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

from jinja2 import StrictUndefined, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sft_core.data.expressions.sandbox import OverLimit
from sft_core.data.values import Spelled

MAX_CHARACTERS = 8_000_000

PROMPTS = ImmutableSandboxedEnvironment(undefined=StrictUndefined)
_template = cache(PROMPTS.from_string)


def template_variables(template: str) -> list[str]:
    return sorted(meta.find_undeclared_variables(PROMPTS.parse(template)))


def render(template: str, fields: dict[str, Any]) -> str:
    pieces, length = [], 0
    for piece in _template(template).generate(fields):
        if (length := length + len(piece)) > MAX_CHARACTERS:
            raise OverLimit
        pieces.append(piece)
    return "".join(pieces)


def _on_the_value(test: Any) -> Callable[[Any], bool]:
    def on_the_value(cell: Any) -> bool:
        if isinstance(cell, StrictUndefined):
            str(cell)  # Raises, since a misspelt key would otherwise pass as "not none".
        return test(cell.value if isinstance(cell, Spelled) else cell)

    return on_the_value


_LABELS = ImmutableSandboxedEnvironment(undefined=StrictUndefined)
for _name in ("none", "true", "false", "boolean", "integer", "float", "number"):
    _LABELS.tests[_name] = _on_the_value(_LABELS.tests[_name])


@cache
def _expression(text: str) -> Callable[[dict[str, Any]], Any]:
    return _LABELS.compile_expression(text, undefined_to_none=False)


def expression_variables(expression: str) -> dict[str, bool]:
    """Each variable, and whether the expression has no use for it when it is empty: it only
    compares it, and never with `none` or an empty text."""
    _expression(expression)
    tree = _LABELS.parse("{{ " + expression + " }}")
    uses = Counter(node.name for node in tree.find_all(nodes.Name))
    operands = (node.expr for node in tree.find_all((nodes.Compare, nodes.Operand)))  # type: ignore[attr-defined]
    compared = Counter(each.name for each in operands if isinstance(each, nodes.Name))
    has_empty = any(node.value in (None, "") for node in tree.find_all(nodes.Const))
    return {name: compared[name] == uses[name] and not has_empty for name in uses}


def label(expression: str, variables: dict[str, Any]) -> str:
    """The expression's value, as the text that a label column would have."""
    value = _expression(expression)(variables)
    return "" if value is None else str(value)[:1000]
