"""The Jinja that makes a solution's prompt for a verifier or a judge, within stated limits.

A template that only fills in variables cannot need much time or memory, and is rendered in this
process. Any other runs in the sandbox. `key` is the setting that has it, for messages.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from jinja2 import TemplateSyntaxError, nodes

from sft_core.base.errors import BadInput, Unusable
from sft_core.data.jinja import MAX_CHARACTERS, PROMPTS, render, template_variables
from sft_core.data.values import ExactFloat
from sft_core.host.sandbox import FOR_A_ROW, OverLimit, sandboxed

_SPELLING = "\0number"
_PLAIN = (nodes.Output, nodes.TemplateData, nodes.Name)
_KEY = "data.prompt_template"
_LIMITS = f"may take {FOR_A_ROW} for a row, and write {MAX_CHARACTERS:,} characters"


@cache
def variables_of(template: str, key: str = _KEY) -> tuple[str, ...]:
    """The template's variables. It also renders a dummy row, to refuse an endless loop early."""
    try:
        names = _evaluate(key, template_variables, template)
    except Unusable as error:
        raise BadInput(f"{key} cannot be used: {error}") from None
    if not names:
        raise BadInput(
            f"{key} would give every row the same prompt. "
            "Write {{ question }} and {{ solution }}, with two braces, where they belong."
        )
    with suppress(Unusable):
        _evaluate(key, render, template, dict.fromkeys(names, "1"))
    return tuple(names)


def render_prompt(template: str, fields: Mapping[str, Any], key: str = _KEY) -> str:
    """Fill in the template. Fields are never parsed as Jinja, so braces in a row stay text."""
    try:
        return _evaluate(key, render, template, _as_spelled(dict(fields)))
    except Unusable as error:
        raise Unusable(f"{key} fails on this row: {error}") from None


def with_spellings(value: Any) -> Any:
    """Fields, to be stored as JSON. A number inside one would lose its spelling there, so that
    0.00004 came back as 4e-05. It is stored as its text, which `render_prompt` undoes."""
    if isinstance(value, ExactFloat) and value.text != repr(float(value)):
        return {_SPELLING: value.text}
    if isinstance(value, dict):
        return {key: with_spellings(each) for key, each in value.items()}
    return list(map(with_spellings, value)) if isinstance(value, list) else value


def _as_spelled(value: Any) -> Any:
    if isinstance(value, dict):
        spelled = {key: _as_spelled(each) for key, each in value.items()}
        return ExactFloat(value[_SPELLING]) if _SPELLING in value else spelled
    return list(map(_as_spelled, value)) if isinstance(value, list) else value


def _evaluate(key: str, function: Callable[..., Any], template: str, *arguments: Any) -> Any:
    is_plain = _is_plain(key, template)
    try:
        if is_plain:
            return function(template, *arguments)
        return sandboxed(FOR_A_ROW, function, template, *arguments)
    except (OverLimit, MemoryError, RecursionError):
        raise BadInput(f"{key} {_LIMITS}. This one needs more.") from None
    except Exception as error:
        raise Unusable(str(error)) from None


@cache
def _is_plain(key: str, template: str) -> bool:
    try:
        return all(
            isinstance(node, _PLAIN) for node in PROMPTS.parse(template).find_all(nodes.Node)
        )
    except TemplateSyntaxError as error:
        raise BadInput(f"{key}, line {error.lineno}: {error.message}") from None
    except (RecursionError, ValueError):
        raise BadInput(f"{key} is nested too deeply, or too large.") from None
