"""The call into JMESPath, for `data.records`.

The sandbox's child imports this module, so it must import nothing heavy.
"""

from typing import Any

import jmespath
from jmespath import functions

from sft_core.data.values import JSON


def search(expression: str, text: str) -> tuple[Any, str]:
    """What the expression finds in a JSON text, and an outline of that text for messages."""
    # JMESPath's functions check their arguments' types by name.
    functions.TYPES_MAP["ExactFloat"] = "number"
    functions.REVERSE_TYPES_MAP["number"] = ("float", "int", "ExactFloat")
    document = JSON.decode(text)
    found = jmespath.search(expression, document)
    if isinstance(found, list) and len(found) > len(text):
        raise ValueError("it gives more rows than the text has characters")
    return found, outline(document)


def outline(value: Any, depth: int = 4) -> str:
    """A JSON value with only the first item of each list, and the start of each text."""
    if not isinstance(value, dict | list):
        return repr(value[:20] + "…" if isinstance(value, str) and len(value) > 20 else value)
    if not depth:
        return "…"
    if isinstance(value, list):
        return f"[{outline(value[0], depth - 1)}{', …' * (len(value) > 1)}]" if value else "[]"
    shown = list(value)[: 1 if len(value) > 8 else 8]
    items = ", ".join(f"{key[:40]!r}: {outline(value[key], depth - 1)}" for key in shown)
    return "{" + items + ", …" * (len(value) > len(shown)) + "}"
