"""The report in Markdown."""

from collections.abc import Iterable, Sequence

from sft_core.base import markdown
from sft_core.evaluation.report.changes import Change
from sft_core.evaluation.report.tables import (
    Table,
    UserText,
    gate_table,
    metric_tables,
    reference_name,
)
from sft_core.store.runs import Decision, Metrics


def decision_summary(decision: Decision, metrics: Metrics, reference: Metrics) -> str:
    tables = (gate_table(decision), *metric_tables(metrics, reference, reference_name(decision)))
    return f"**{markdown.escaped(decision.reason)}**\n\n{in_markdown(tables)}"


def in_markdown(tables: Iterable[Table]) -> str:
    def cells(row: Sequence[str]) -> list[str]:
        return [markdown.code(cell) if isinstance(cell, UserText) else cell for cell in row]

    return "\n\n".join(
        f"### {markdown.escaped(table.title)}\n\n"
        + markdown.table(cells(table.header), map(cells, table.rows))
        for table in tables
        if table.rows
    )


def changes_in_markdown(title: str, changes: Sequence[Change]) -> str:
    shown = (f"{each.summary}\n\n{markdown.fenced(each.text)}" for each in changes)
    return "\n\n".join((f"### {title}", *shown))
