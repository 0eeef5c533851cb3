"""`data.records`: the JMESPath expression that finds the rows in nested JSON."""

from typing import Any

from sft_core.base.errors import BadInput, Unusable, excerpt
from sft_core.data.expressions import jmes
from sft_core.data.expressions.sandbox import FOR_A_ROW, Failed, Limits, OverLimit, sandboxed

MAX_DOCUMENT_CHARACTERS = 200_000_000


class EmptyList(Unusable):
    """The expression gives `[]`. For one line of many, that is no fault."""


def find_records(expression: str, text: str) -> list[Any]:
    """The rows in one JSON document. Raises `Unusable` if the expression finds none."""
    millions = len(text) // 1_000_000
    limits = Limits(FOR_A_ROW.seconds + millions, FOR_A_ROW.megabytes + 30 * millions)
    try:
        found, outline = sandboxed(limits, jmes.search, expression, text)
    except OverLimit:
        raise BadInput(f"data.records may take {limits} for this JSON, and needs more.") from None
    except Failed as error:
        reason = f"{excerpt(expression)}: {' '.join(str(error).split())[:200]}"
        raise Unusable(f"data.records fails: {reason}. The JSON begins {excerpt(text)}") from None
    rows = found if isinstance(found, list) else [found]
    if not any(isinstance(row, dict) for row in rows):
        gives = jmes.outline(found, depth=2) if found else "nothing"
        hint = " (add [] to flatten it)" if rows and isinstance(rows[0], list) else ""
        raise (EmptyList if found == [] else Unusable)(
            f"data.records finds no rows: {excerpt(expression)} gives {gives}{hint} in {outline}"
        )
    return rows
