"""Renders prompt templates under the kernel's limits on time and memory.

This file runs as a script: a line of JSON in, a line of JSON out.
"""

import json
import resource
import signal
import sys
from functools import cache
from typing import Any

from jinja2 import StrictUndefined, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS = 2
MAX_BYTES = 512 << 20
MAX_CHARACTERS = 8_000_000

JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined)

_compiled = cache(JINJA.from_string)


def evaluate(template: str, fields: dict[str, Any] | None) -> tuple[str, Any]:
    """A status (`done`, `over` a limit, or `failed`) and the prompt or, without fields, the
    template's variables. Jinja evaluates constants to find those, so it needs the limits too."""
    try:
        if fields is None:
            return "done", sorted(meta.find_undeclared_variables(JINJA.parse(template)))
        pieces, length = [], 0
        for piece in _compiled(template).generate(fields):
            if (length := length + len(piece)) > MAX_CHARACTERS:
                return "over", None
            pieces.append(piece)
        return "done", "".join(pieces)
    except (MemoryError, RecursionError):
        return "over", None
    except Exception as error:
        return "failed", str(error)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    for line in sys.stdin:
        # The timer counts CPU time, and kills this process even inside one long multiplication.
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        print(json.dumps(evaluate(*json.loads(line))), flush=True)
