"""The rows that a report quotes: answers, failed probes, likely label errors, and changes."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath

import pandas as pd

from sft_core.data.example import with_think_tags
from sft_core.data.row_stats import place
from sft_core.data.source import RowTable
from sft_core.data.tables import Row, rows_with
from sft_core.evaluation.paired import ScoreTables
from sft_core.evaluation.probing import Probes
from sft_core.reports.sections import (
    Examples,
    Paragraph,
    Section,
    SideBySide,
    Titled,
    named_texts,
    without_middle,
)
from sft_core.trust.probes import RESTYLED

_SHOWN_ROWS, _SHOWN_DISPUTES, _READ_ROWS = 5, 10, 200
_SHOWN_ANSWERS, _OF_AN_ANSWER = 4, 800


def changed_rows(scores: ScoreTables, table: RowTable) -> SideBySide:
    """The held-out rows on which our model gained most over theirs, and those where it lost."""
    before, now, change, names = scores.objective.row_changes(scores.ours, scores.theirs)
    gain = (now - before).sort_values(kind="stable")
    change = change.loc[gain.index]
    better, worse = gain.index[change > 0][::-1], gain.index[change < 0]

    def caption(row: Row) -> str:
        span = f"{abs(before.loc[row.id]):.3f} → {abs(now.loc[row.id]):.3f}"
        return f"Row {row.row:,}: {names.loc[row.id]} {span}"

    def examples(direction: str, ids: pd.Index) -> Titled:
        shown = _examples(table, ids.tolist(), caption, _SHOWN_ROWS)
        return Titled(f"Rows that got {direction}: {len(ids):,}", [shown])

    return SideBySide([examples("better", better)], [examples("worse", worse)])


def disputed_rows(scores: ScoreTables, table: RowTable) -> Iterator[Titled]:
    """The held-out rows on which our model most surely disagrees with the label."""
    chances = scores.objective.disputed_rows(scores.ours)

    def caption(row: Row) -> str:
        where = _place(table, row)
        return f"{where}: the model gives its label, {row.label}, {chances.loc[row.id]:.2g}"

    if len(chances):
        shown = _examples(table, chances.index.tolist(), caption, _SHOWN_DISPUTES)
        advice = f"The model disagrees with {len(chances):,} labels, and most surely with these."
        yield Titled("Likely label errors", [Paragraph(advice), shown])


def quoted_rows(scores: ScoreTables, table: RowTable) -> Iterator[Titled]:
    """Those that the objective wants to be read."""
    if quoted := scores.objective.quotation(scores.ours):
        rows = {row.id: row for row in rows_with(table.rows.path, quoted.ids)}
        shown = [quoted.section(it, _place(table, rows[it]), rows[it].example) for it in quoted.ids]
        yield Titled(quoted.title, shown)


def written_answers(scores: ScoreTables, table: RowTable, against: str) -> Iterator[Titled]:
    """What both models wrote for the same prompts. `against` is what the other is called."""
    tables = {"This model": scores.ours, against: scores.theirs}
    if not all("written_text" in each for each in tables.values()):
        return
    ids = scores.ours.index[scores.ours.written_text.notna() & scores.theirs.written_text.notna()]

    def answer(who: str, row: int) -> list[Section]:
        own = tables[who].loc[row]
        caption = (
            f"{who}, {own.written_tokens:,.0f} tokens{', cut off' * bool(own.written_cut_off)}"
        )
        return [Examples([(caption, without_middle(own.written_text, _OF_AN_ANSWER))])]

    shown: list[Section] = []
    for row in rows_with(table.rows.path, ids[:_SHOWN_ANSWERS].tolist()):
        prompt = without_middle(scores.ours.written_prompt[row.id].strip(), _OF_AN_ANSWER)
        shown.append(Examples([(f"The prompt of {_place(table, row)}", prompt)]))
        shown.append(SideBySide(*(answer(who, row.id) for who in tables)))
    if shown:
        yield Titled("What they write", shown)


def failed_probes(probes: Probes | None) -> Iterator[Titled]:
    """Of each kind, the one on which the model is furthest from the right score."""
    if not probes or probes.rows.empty or not probes.rows.failed.any():
        return
    rows = probes.rows
    right_scores = rows.parents_score.where(rows.probe == RESTYLED, 0)
    rows = rows.assign(error=(rows.predicted_score - right_scores).abs())
    counts = rows.groupby(["probe", "kind"]).failed.agg(["sum", "size"])
    worst = rows[rows.failed].sort_values("error", ascending=False, kind="stable")
    shown = []
    for each in worst.drop_duplicates(["probe", "kind"]).itertuples():
        (failed, size), name = counts.loc[each.probe, each.kind], each.probe.capitalize()
        name += f" ({each.kind})" if each.kind != each.probe else ""
        was = f"{each.parents_score:.3f} → " if each.probe == RESTYLED else ""
        caption = (
            f"{name}: {failed} of {size} fail. The worst scores {was}{each.predicted_score:.3f}"
        )
        shown.append((caption, named_texts([("question", each.question), ("solution", each.text)])))
    yield Titled("Probes that it fails", [Examples(shown)])


def _examples(
    table: RowTable, ids: Sequence[int], caption: Callable[[Row], str], most: int
) -> Examples:
    rows = {row.id: row for row in rows_with(table.rows.path, ids[:_READ_ROWS])}
    captions: dict[str, str] = {}  # By the row's text, since held-out samples may repeat.
    for row in (rows[each] for each in ids[:_READ_ROWS]):
        captions.setdefault(_text_of(row), caption(row))
    return Examples([(caption, text) for text, caption in captions.items()][:most])


def _place(table: RowTable, row: Row) -> str:
    return place(PurePosixPath(table.files[row.source]).name, row.row, row.line)


def _text_of(row: Row) -> str:
    example = row.example
    turns = ((each["role"], each["content"]) for each in map(with_think_tags, example.messages))
    rejected = (("rejected", each["content"]) for each in map(with_think_tags, example.rejected))
    error = [("first wrong step", example.steps[row.first_error])] if row.first_error >= 0 else []
    return named_texts([*example.fields.items(), *error, *turns, *rejected])
