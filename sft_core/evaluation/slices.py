"""The metrics for each source, and for each value of a column of `validation.slice_by`."""

from collections.abc import Iterator, Sequence

import pandas as pd

from sft_core.config.settings.validation import Slicing
from sft_core.data.formats.cells import truth_of
from sft_core.data.source import RowTable
from sft_core.evaluation.paired import ScoreTables, prefixed
from sft_core.store.runs import Metrics, Slice

BY_SOURCE = "data.sources"
"""What stands for the column in a slice that is one source."""
SOURCES = "sources"
"""A source's metrics are named `sources.NAME.METRIC`."""

_MOST_VALUES = 20


def slices_by_source(held_out: RowTable, scores: ScoreTables) -> Iterator[Slice]:
    for member, rows in scores.ours.groupby("member"):
        yield _slice(scores.only(rows.index), BY_SOURCE, held_out.source.members[member].name)


def source_metrics(slices: Sequence[Slice]) -> tuple[Metrics, Metrics]:
    """The model's and the reference's, from the slices of `slices_by_source`."""
    metrics, reference = Metrics(), Metrics()
    for each in slices:
        metrics |= prefixed(f"{SOURCES}.{each.value}", each.metrics | {"rows": each.rows})
        reference |= prefixed(f"{SOURCES}.{each.value}", each.reference)
    return metrics, reference


def slices_of(
    slicings: Sequence[Slicing], columns: pd.DataFrame, scores: ScoreTables
) -> Iterator[Slice]:
    for by in slicings:
        cells = columns.loc[scores.ours.index]
        values = _binned(cells[by.column]) if by.column else pd.Series("all", cells.index)
        labelled = _relabelled(scores, cells[by.label]) if by.label else scores
        for value, rows in labelled.ours.groupby(values[labelled.ours.index], observed=True):
            yield _slice(labelled.only(rows.index), by.column, str(value), by.label)


def _slice(scores: ScoreTables, column: str | None, value: str, label: str | None = None) -> Slice:
    return Slice(
        column=column,
        label=label,
        value=value,
        rows=len(scores.ours),
        metrics=scores.metrics,
        reference=scores.reference_metrics,
    )


def _relabelled(scores: ScoreTables, cells: pd.Series) -> ScoreTables:
    """The rows whose cell names one of their choices, with that as their label."""
    if not (choices := scores.ours.choices.map(len)).all():
        return scores
    labels = cells.combine(choices, _label).dropna().astype(int)
    return scores.only(labels.index).each(lambda table: table.assign(label=labels))


def _label(text: str, choices: int) -> int | None:
    if text.isdecimal():
        return int(text) if int(text) < choices else None
    return truth_of(text) if choices == 2 else None


def _binned(values: pd.Series) -> pd.Series:
    """Too many numbers become quartiles; too many words, the commonest and the rest."""
    if values.nunique() <= _MOST_VALUES:
        return values.replace("", "(empty)")
    numbers = pd.to_numeric(values, errors="coerce")
    if (numbers.abs().lt(float("inf")) | (values == "")).all():
        quartiles = pd.qcut(numbers, 4, duplicates="drop")
        ranges = numbers.groupby(quartiles, observed=False).agg(["min", "max"])
        names = [f"{low:.12g} to {high:.12g}" for low, high in ranges.to_numpy()]
        if len(set(names)) == len(names) > 0:
            named = quartiles.cat.rename_categories(names)
            return named.cat.add_categories("(empty)").fillna("(empty)")
    common = values.isin(values.value_counts().index[: _MOST_VALUES - 1])
    return values.replace("", "(empty)").where(common, "(other)")
