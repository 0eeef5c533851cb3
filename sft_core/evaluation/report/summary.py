"""The report's headline, and the report in Markdown."""

from collections.abc import Iterable, Sequence

from sft_core.base import markdown
from sft_core.evaluation.report import tables
from sft_core.evaluation.report.changes import ChangedRow
from sft_core.evaluation.report.tables import Table, UserText
from sft_core.store.runs import Decision, Metrics

_PENDING, _PROMOTED = "Would be promoted", "Promoted"


def headline(decision: Decision) -> str:
    """The page is written before publishing, which may still fail or be left out."""
    return _PENDING if decision.promoted else "Not promoted"


def as_promoted(page: str) -> str:
    """The page after the promotion. A user's text is escaped, so it cannot hold these tags."""
    for closing in ("</title>", "</h1>"):
        page = page.replace(_PENDING + closing, _PROMOTED + closing)
    return page


def decision_summary(decision: Decision, metrics: Metrics, reference: Metrics) -> str:
    gate = tables.gate_table(decision)
    shown = tables.metric_tables(metrics, reference, tables.reference_name(decision))
    return f"**{markdown.escaped(decision.reason)}**\n\n{in_markdown([gate, *shown])}"


def in_markdown(shown: Iterable[Table]) -> str:
    def cells(row: Sequence[str]) -> list[str]:
        return [markdown.code(cell) if isinstance(cell, UserText) else cell for cell in row]

    return "\n\n".join(
        f"### {markdown.escaped(table.title)}\n\n"
        + markdown.table(cells(table.header), map(cells, table.rows))
        for table in shown
        if table.rows
    )


def data_changes_in_markdown(changes: Sequence[str]) -> list[str]:
    return ["### Since the champion's data", markdown.bullets(changes)] if changes else []


def changes_in_markdown(title: str, changes: Sequence[ChangedRow]) -> str:
    shown = (f"{each.summary}\n\n{markdown.fenced(each.text)}" for each in changes)
    return "\n\n".join((f"### {title}", *shown))
