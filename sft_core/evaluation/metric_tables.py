"""A decision and its metrics as tables, for the validation report and the model card.

They need only stored figures. What needs the scores of single rows is in `report.py`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from sft_core.evaluation.benchmarks import BENCHMARKS
from sft_core.evaluation.paired import PLAIN
from sft_core.evaluation.slices import BY_SOURCE, SOURCES
from sft_core.objectives import OBJECTIVES, gate_metric, objective_for_metrics
from sft_core.reports.sections import (
    Paragraph,
    Section,
    Span,
    Styled,
    Table,
    Verbatim,
    WithInterval,
)
from sft_core.store.runs import Decision, Metrics, Slice, is_bound
from sft_core.store.trust import Trust
from sft_core.trust.findings import PREFIX, TITLES, findings

_TITLES = {"overlap": "Rows left out, as a model was trained on them", **TITLES} | {
    name: title
    for objective in OBJECTIVES
    for metrics in objective.metric_sets
    for name, title in metrics.titles.items()
}


def decision_summary(
    decision: Decision, metrics: Metrics, reference: Metrics, trust: Trust | None = None
) -> list[Section]:
    return [
        Paragraph(Styled(decision.reason, bold=True)),
        *map(Paragraph, findings(trust)),
        gate_table(decision),
        *metric_tables(metrics, reference, reference_name(decision)),
    ]


def reference_name(decision: Decision) -> str:
    return decision.comparisons[0].against.capitalize() if decision.comparisons else "Reference"


def gate_table(decision: Decision) -> Table:
    show, rows = gate_metric(decision.metric).show, []
    for each in decision.comparisons:
        found = f"{show(each.gain)}, lower bound {show(each.bound)}"
        needed = f"bound above {show(each.needed)}"
        rows.append((f"Gain over the {each.against}", found, needed, each.bound > each.needed))
    for limit in decision.limits:
        needed = f"at {'least' if limit.kind == 'min' else 'most'} {limit.limit:g}"
        rows.append((Verbatim(limit.metric), number(limit.value), needed, limit.holds))
    marked = [(*row, "yes" if holds else "no") for *row, holds in rows]
    return Table("The gate", ("Check", "Found", "Needed", "Holds"), marked)


def metric_tables(metrics: Metrics, reference: Metrics, against: str) -> Iterator[Table]:
    """One each for the held-out rows, the probes, each set and benchmark, and reasoning."""
    for prefix in dict.fromkeys(name.rpartition(".")[0] for name in metrics):
        ours, theirs = _within(prefix, metrics), _within(prefix, reference)
        if prefix.startswith(f"{SOURCES}."):  # `slice_tables` has them side by side.
            continue
        if prefix == "reasoning":
            yield _reasoning_table(ours)
            continue
        names = [name for name in ours if not is_bound(name)]
        rows = [
            (metric_title(name), with_interval(name, ours), with_interval(name, theirs))
            for name in names
        ]
        title = f"The set {prefix}" if prefix else "Held-out rows"
        if prefix.startswith(f"{BENCHMARKS}."):  # Its metrics keep the harness's names.
            title = f"The benchmark {prefix.partition('.')[2]}"
            rows = [(Verbatim(name), *row[1:]) for name, row in zip(names, rows, strict=True)]
        if prefix == PLAIN and "rows" not in ours:  # A set of that name would count its rows.
            title = "Held-out rows without a label"
        if prefix == PREFIX and "rows" not in ours:
            title = "Probes"
        yield Table(title, ("Metric", "This model", against), rows)


def slice_tables(slices: Sequence[Slice], gated: str, against: str) -> Iterator[Table]:
    """`gated` is the metric of the decision."""
    yield from _source_tables([each for each in slices if each.column == BY_SOURCE], gated, against)
    slices = [each for each in slices if each.column != BY_SOURCE]
    for column, label in dict.fromkeys((each.column, each.label) for each in slices):
        own = [each for each in slices if (each.column, each.label) == (column, label)]
        metric = objective_for_metrics(gated, own[0].metrics).gate.name
        what = (column or "all") + (f", against {label}" if label else "")
        header = (Verbatim(what), "Rows", "This model", against)
        rows = [_slice_row(each, metric) for each in own]
        yield Table(f"{metric_title(metric)} by slice", header, rows)


def metric_title(name: str) -> str:
    kind, _, label = name.rpartition("_")
    if label.isdecimal():
        return f"{kind.capitalize()} for label {label}"
    return _TITLES.get(name, name.replace("_", " ").capitalize())


def with_interval(name: str, metrics: Metrics) -> Span:
    if name in ("rows", "overlap") and name in metrics:
        return f"{metrics[name]:,.0f}"
    if f"{name}_low" in metrics:
        low, high = metrics[f"{name}_low"], metrics[f"{name}_high"]
        interval = f"{low:.3f}{'–' if low >= 0 else ' to '}{high:.3f}"
        return WithInterval(f"{metrics[name]:.3f}", interval)
    return number(metrics.get(name))


def number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3f}"


def _source_tables(slices: Sequence[Slice], gated: str, against: str) -> Iterator[Table]:
    tables = defaultdict(list)
    for each in slices:
        title, metric = objective_for_metrics(gated, each.metrics).source_table(each.metrics)
        tables[metric != gated, title].append(_slice_row(each, metric))
    for (_, title), rows in sorted(tables.items()):
        yield Table(title, ("Source", "Rows", "This model", against), rows)


def _slice_row(each: Slice, metric: str) -> Sequence[Span]:
    figures = (with_interval(metric, each.metrics), with_interval(metric, each.reference))
    return Verbatim(each.value), f"{each.rows:,}", *figures


def _reasoning_table(found: Metrics) -> Table:
    titles = {"accuracy": "Solved", "mean_tokens": "Mean tokens", "cut_off": "Cut off"}
    titles |= {"ungradable": "Could not be graded"} if "ungradable" in found else {}
    styles = dict.fromkeys(titles, "{:.1%}") | {"mean_tokens": "{:,.0f}"}
    rows = [
        (title, *(styles[name].format(found[each + name]) for each in ("", "base_")))
        for name, title in titles.items()
    ]
    return Table("Reasoning", ("Metric", "This model", "Base model"), rows)


def _within(prefix: str, metrics: Metrics) -> Metrics:
    parts = ((name.rpartition("."), value) for name, value in metrics.items())
    return {name: value for (start, _, name), value in parts if start == prefix}
