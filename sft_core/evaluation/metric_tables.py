"""A decision and its metrics as tables, for the validation report and the model card.

They need only stored figures. What needs the scores of single rows is in `report.py`.
"""

from collections.abc import Iterator, Sequence

from sft_core.evaluation.benchmarks import BENCHMARKS
from sft_core.evaluation.gate import gain_style
from sft_core.evaluation.slices import BY_SOURCE, SOURCES
from sft_core.evaluation.solving import PASS_RATE
from sft_core.metrics import PLAIN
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

_TITLES = {
    "accuracy": "Balanced accuracy",
    "auroc": "AUROC",
    "best_of_n": "Right, if the model picks one solution per question",
    "random_pick": "Right, if one is picked at random",
    "oracle": "Right, if the best is always picked",
    "majority": "Right, by a majority vote",
    "weighted_vote": "Right, by a vote that the model weighs",
    "vote_gain": "Gain of the weighted vote over the majority",
    "pass_rate": "Pass rate on held-out problems",
    "brier": "Brier score",
    "overlap": "Rows left out, as a model was trained on them",
}


def decision_summary(decision: Decision, metrics: Metrics, reference: Metrics) -> list[Section]:
    return [
        Paragraph(Styled(decision.reason, bold=True)),
        gate_table(decision),
        *metric_tables(metrics, reference, reference_name(decision)),
    ]


def reference_name(decision: Decision) -> str:
    return decision.comparisons[0].against.capitalize() if decision.comparisons else "Reference"


def gate_table(decision: Decision) -> Table:
    show, rows = gain_style(decision.metric), []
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
    """One for the held-out rows, one for each set and benchmark, and one for reasoning."""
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
        yield Table(title, ("Metric", "This model", against), rows)


def slice_tables(slices: Sequence[Slice], metric: str, against: str) -> Iterator[Table]:
    yield from _source_tables([each for each in slices if each.column == BY_SOURCE], against)
    slices = [each for each in slices if each.column != BY_SOURCE]
    metric = "loss_per_byte" if metric == PASS_RATE else metric  # Slices are of rows.
    for column, label in dict.fromkeys((each.column, each.label) for each in slices):
        rows = [_slice_row(s, metric) for s in slices if (s.column, s.label) == (column, label)]
        what = (column or "all") + (f", against {label}" if label else "")
        header = (Verbatim(what), "Rows", "This model", against)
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


def _source_tables(slices: Sequence[Slice], against: str) -> Iterator[Table]:
    header = ("Source", "Rows", "This model", against)
    for title, metric, labels in (
        ("Balanced accuracy by source", "accuracy", 2),
        ("Recall in the sources with one label", "accuracy", 1),
        ("Loss per byte by source", "loss_per_byte", 0),
    ):
        own = (s for s in slices if min(sum("recall" in name for name in s.metrics), 2) == labels)
        if rows := [_slice_row(each, metric) for each in own]:
            yield Table(title, header, rows)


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
