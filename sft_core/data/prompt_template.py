"""`data.prompt_template`: the Jinja that makes a graded solution's prompt."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateSyntaxError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sft_core.errors import BadInput, Unusable

_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined)


def variables_of(template: str) -> tuple[str, ...]:
    try:
        names = meta.find_undeclared_variables(_JINJA.parse(template))
    except TemplateSyntaxError as error:
        raise BadInput(f"data.prompt_template, line {error.lineno}: {error.message}") from None
    if not names:
        raise BadInput(
            "data.prompt_template would give every row the same prompt. "
            "Write {{ question }} and {{ solution }}, with two braces, where they belong."
        )
    return tuple(sorted(names))


def render_prompt(template: str, fields: Mapping[str, Any]) -> str:
    """The fields are values, never source, so braces in a row stay text."""
    try:
        return _compiled(template).render(fields)
    except Exception as error:
        raise Unusable(f"data.prompt_template fails on this row: {error}") from None


@cache
def _compiled(template: str) -> Template:
    return _JINJA.from_string(template)
