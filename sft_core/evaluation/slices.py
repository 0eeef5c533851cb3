"""The metrics for each source, and for each value of a column of `validation.slice_by`."""

from collections.abc import Iterator, Sequence

import pandas as pd

from sft_core.config.settings.validation import Slicing
from sft_core.data.formats.cells import truth_of
from sft_core.data.source import RowTable
from sft_core.metrics import is_labelled, metrics_of
from sft_core.store.runs import Metrics, Slice

BY_SOURCE = "data.sources"
"""What stands for the column in a slice that is one source."""
SOURCES = "sources"
"""A source's metrics are named `sources.NAME.METRIC`."""

_MOST_VALUES = 20


def slices_by_source(
    held_out: RowTable, ours: pd.DataFrame, theirs: pd.DataFrame | None = None
) -> Iterator[Slice]:
    for member, rows in ours.groupby("member"):
        yield Slice(
            column=BY_SOURCE,
            label=None,
            value=held_out.source.members[member].name,
            rows=len(rows),
            metrics=metrics_of(rows),
            reference={} if theirs is None else metrics_of(theirs.loc[rows.index]),
        )


def source_metrics(slices: Sequence[Slice]) -> tuple[Metrics, Metrics]:
    """The model's and the reference's, from the slices that are sources."""
    metrics, reference = Metrics(), Metrics()
    for each in (each for each in slices if each.column == BY_SOURCE):
        for found, own in (
            (metrics, each.metrics | {"rows": each.rows}),
            (reference, each.reference),
        ):
            found |= {f"{SOURCES}.{each.value}.{name}": value for name, value in own.items()}
    return metrics, reference


def slices_of(
    slicings: Sequence[Slicing],
    columns: pd.DataFrame,
    ours: pd.DataFrame,
    theirs: pd.DataFrame | None = None,
) -> Iterator[Slice]:
    columns = columns.loc[ours.index]
    for by in slicings:
        labels = ours.label
        if by.label and is_labelled(ours):
            labels = columns[by.label].combine(ours.choices.map(len), _label).dropna().astype(int)
        values = _binned(columns[by.column]) if by.column else pd.Series("all", ours.index)
        for value, rows in labels.groupby(values[labels.index], observed=True):
            metrics, reference = (
                {} if scores is None else metrics_of(scores.loc[rows.index].assign(label=rows))
                for scores in (ours, theirs)
            )
            yield Slice(
                column=by.column,
                label=by.label,
                value=str(value),
                rows=len(rows),
                metrics=metrics,
                reference=reference,
            )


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
