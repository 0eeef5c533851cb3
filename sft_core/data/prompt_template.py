"""`data.prompt_template`: the Jinja that makes a graded solution's prompt, within stated limits.

Jinja's sandbox bounds neither time nor memory. A template that only fills in variables cannot need
much of either, and is rendered here. Any other runs in a subprocess with resource limits.
"""

import atexit
import json
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from jinja2 import TemplateSyntaxError, nodes

from sft_core.base.errors import BadInput, Unusable
from sft_core.data import prompt_worker
from sft_core.data.prompt_worker import JINJA, MAX_BYTES, MAX_CHARACTERS, MAX_SECONDS, evaluate

_PLAIN = (nodes.Output, nodes.TemplateData, nodes.Name)
_OVER_LIMIT_MESSAGE = (
    f"data.prompt_template may take {MAX_SECONDS} seconds and {MAX_BYTES >> 20} MB for a row, and "
    f"write {MAX_CHARACTERS:,} characters. This one needs more."
)


@cache
def variables_of(template: str) -> tuple[str, ...]:
    """The template's variables. It also renders a dummy row, to refuse an endless loop early."""
    try:
        names = _evaluate(template, None)
    except Unusable as error:
        raise BadInput(f"data.prompt_template cannot be used: {error}") from None
    if not names:
        raise BadInput(
            "data.prompt_template would give every row the same prompt. "
            "Write {{ question }} and {{ solution }}, with two braces, where they belong."
        )
    with suppress(Unusable):
        _evaluate(template, dict.fromkeys(names, "1"))
    return tuple(names)


def render_prompt(template: str, fields: Mapping[str, Any]) -> str:
    """Fill in the template. Fields are never parsed as Jinja, so braces in a row stay text."""
    try:
        return _evaluate(template, dict(fields))
    except Unusable as error:
        raise Unusable(f"data.prompt_template fails on this row: {error}") from None


def _evaluate(template: str, fields: dict[str, Any] | None) -> Any:
    outcome, value = (evaluate if _is_plain(template) else _WORKER.evaluate)(template, fields)
    if outcome == "over":
        raise BadInput(_OVER_LIMIT_MESSAGE)
    if outcome == "failed":
        raise Unusable(value)
    return value


@cache
def _is_plain(template: str) -> bool:
    try:
        return all(isinstance(node, _PLAIN) for node in JINJA.parse(template).find_all(nodes.Node))
    except TemplateSyntaxError as error:
        raise BadInput(f"data.prompt_template, line {error.lineno}: {error.message}") from None
    except (RecursionError, ValueError):
        raise BadInput("data.prompt_template is nested too deeply, or too large.") from None


class _Worker:
    """The `prompt_worker` subprocess. It exits when its stdin closes, and so with this process."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def evaluate(self, template: str, fields: dict[str, Any] | None) -> tuple[str, Any]:
        with self._lock:
            self._process = process = self._process or subprocess.Popen(
                [sys.executable, "-P", prompt_worker.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
            assert process.stdin and process.stdout
            reply = ""
            try:
                print(json.dumps([template, fields]), file=process.stdin, flush=True)
                reply = process.stdout.readline()
            finally:
                if not reply:
                    self._stop()
            return json.loads(reply) if reply else ("over", None)

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


_WORKER = _Worker()
