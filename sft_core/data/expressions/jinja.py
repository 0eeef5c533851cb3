"""The calls into Jinja. It evaluates constants as it parses, so even that needs the limits."""

from collections.abc import Callable
from functools import cache
from typing import Any

from jinja2 import StrictUndefined, Template, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sft_core.data.expressions.operands import Cell, Expects, operand
from sft_core.data.expressions.sandbox import OverLimit

MAX_CHARACTERS = 8_000_000

PROMPTS = ImmutableSandboxedEnvironment(undefined=StrictUndefined)


def with_flat_globals(template: Template) -> Template:
    """Jinja copies a template's chain of globals twice for each rendering, which for a short
    template takes longer than the rendering does."""
    template.globals = dict(template.globals)
    return template


@cache
def _template(source: str) -> Template:
    return with_flat_globals(PROMPTS.from_string(source))


def template_variables(template: str) -> list[str]:
    return sorted(meta.find_undeclared_variables(PROMPTS.parse(template)))


def render(template: str, fields: dict[str, Any]) -> str:
    pieces, length = [], 0
    for piece in _template(template).generate(fields):
        if (length := length + len(piece)) > MAX_CHARACTERS:
            raise OverLimit
        pieces.append(piece)
    return "".join(pieces)


class _Labels(ImmutableSandboxedEnvironment):
    def getattr(self, owner: Any, name: str) -> Any:
        """A row's own key comes first, even if it is called `items` or `values`."""
        is_key = isinstance(owner, dict) and name in owner
        return owner[name] if is_key else super().getattr(owner, name)


def _on_the_value(test: Any) -> Callable[..., bool]:
    def on_the_value(cell: Any, *arguments: Any) -> bool:
        if isinstance(cell, StrictUndefined):
            str(cell)  # Raises, since a misspelt key would otherwise pass as "not none".
        return test(cell.value if isinstance(cell, Cell) else cell, *arguments)

    return on_the_value


_LABELS = _Labels(undefined=StrictUndefined)
for _name in ("none", "true", "false", "boolean", "integer", "float", "number", "sameas"):
    _LABELS.tests[_name] = _on_the_value(_LABELS.tests[_name])


@cache
def _expression(text: str) -> Callable[[dict[str, Any]], Any]:
    return _LABELS.compile_expression(text, undefined_to_none=False)


def expression_variables(expression: str) -> dict[str, Expects]:
    _expression(expression)
    tree = _LABELS.parse("{{ " + expression + " }}")
    beside: dict[str, list[Any]] = {node.name: [] for node in tree.find_all(nodes.Name)}
    for node in tree.find_all((nodes.Compare, nodes.Test)):
        keys = {id(each.arg) for each in node.find_all(nodes.Getitem)}
        constants = [each.value for each in node.find_all(nodes.Const) if id(each) not in keys]
        for variable in node.find_all(nodes.Name):
            beside[variable.name] += [None] if getattr(node, "name", "") == "none" else constants
    asked = {
        each.name
        for node in tree.find_all((nodes.Not, nodes.And, nodes.Or, nodes.CondExpr))
        for each in node.iter_child_nodes()
        if isinstance(each, nodes.Name)
    }
    return {
        name: Expects(
            none=None in constants or "" in constants,
            words=tuple(each for each in constants if each and isinstance(each, str)),
            truth=name in asked,
        )
        for name, constants in beside.items()
    }


def label(expression: str, cells: dict[str, Any], expects: dict[str, Expects]) -> str:
    """The expression's value, as the text that a label column would have."""
    value = _expression(expression)({name: operand(cells[name], expects[name]) for name in cells})
    return "" if value is None else str(value)[:1000]
