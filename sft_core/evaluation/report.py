"""The validation report: the evidence for the gate's decision, as a page and for the UI."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sft_core.evaluation.evaluate import Assessment
from sft_core.evaluation.metric_tables import (
    decision_summary,
    gate_table,
    metric_tables,
    number,
    reference_name,
    slice_tables,
)
from sft_core.evaluation.row_lists import (
    changed_rows,
    disputed_rows,
    failed_probes,
    quoted_rows,
    written_answers,
)
from sft_core.evaluation.validation import Validation
from sft_core.objectives import gate_metric
from sft_core.operations.run_report import follow_ups, training_in_words
from sft_core.reports import html
from sft_core.reports.plots import (
    BAD,
    GOOD,
    NARROW,
    OURS,
    LossCurve,
    Plot,
    loss_plot,
    tick_whole_numbers,
)
from sft_core.reports.sections import (
    Bullets,
    Commands,
    Footnote,
    Headline,
    KeyFigure,
    Paragraph,
    Plots,
    Section,
    SideBySide,
    Table,
    Titled,
)
from sft_core.sampling.report import sample_tables
from sft_core.sampling.stats import GradeStats
from sft_core.store import Home, Output
from sft_core.store.runs import PROMOTED_REPORT, REPORT, Decision, Moment, RunRecord, all_runs
from sft_core.text.report import data_changes, summary_tables
from sft_core.training.stats import TrainingStats, losses_of
from sft_core.trust.findings import findings

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DATE = "%d %B %Y, %H:%M %Z"

_MOST_RUNS = 90


class ValidationReport:
    """The sections that the page and the UI share, built once."""

    def __init__(
        self, home: Home, run: RunRecord, validation: Validation, found: Assessment, trained: Output
    ) -> None:
        self._run, self._validation = run, validation
        decision, against = validation.decision, reference_name(validation.decision)
        scores, model = found.held_out.judged, validation.candidate
        objective, (training, held_out) = scores.objective, losses_of(trained)
        losses = [LossCurve(training, OURS, "training"), LossCurve(held_out, BAD, "held out")]
        plots = [
            *objective.plots(
                scores.ours, scores.theirs, against, loss_plot("Loss", losses, NARROW)
            ),
            _past_runs_plot(home, run, decision, validation.metrics[decision.metric]),
        ]
        self.plots = Plots(plots)
        self._details = [
            *objective.tables(scores.ours, model.form, model.recipe.data),
            *slice_tables(validation.slices, decision.metric, against),
            *_data_tables(run),
        ]
        self._data_changes = data_changes(run.data) if run.data else []
        mode = " ".join(training_in_words(run))
        self._mode = [Titled("Training", [Paragraph(mode)])] if mode else []
        self._rows_to_read: list[Section] = [
            *written_answers(scores, found.table, against),
            *quoted_rows(scores, found.table),
            *failed_probes(found.probes),
            *disputed_rows(scores, found.table),
            changed_rows(scores, found.table),
        ]
        self._commands = Commands(follow_ups(run.but(gate=decision)))
        self._footnote = _footnote(validation, TrainingStats.of(trained), found.left_out)

    def save(self, folder: Path) -> Path:
        """Write the page into a run's folder. Publishing may still fail or be left out, so a model
        that passed gets a second page, for when it has become the champion."""
        (folder / REPORT).write_text(self.page(Moment.PENDING), encoding="utf-8")
        if self._validation.decision.promoted:
            (folder / PROMOTED_REPORT).write_text(self.page(Moment.PROMOTED), encoding="utf-8")
        else:  # An earlier attempt may have passed.
            (folder / PROMOTED_REPORT).unlink(missing_ok=True)
        return folder / REPORT

    def page(self, moment: Moment) -> str:
        found, headline = self._validation, self._headline(moment)
        metrics = metric_tables(found.metrics, found.reference, reference_name(found.decision))
        sections: list[Section] = [
            headline,
            *([Bullets(said)] if (said := findings(found.candidate.trust)) else []),
            self._commands,
            gate_table(found.decision),
            *self._mode,
            *self._data_changes,
            self.plots,
            SideBySide(list(metrics), self._details),
            *self._rows_to_read,
            self._footnote,
        ]
        return html.render(f"{self._run.recipe}: {headline.title}", sections)

    def artifact(self, moment: Moment) -> list[Section]:
        """The report for the Prefect UI, where the plots are an artifact of their own."""
        found = self._validation
        return [
            *decision_summary(
                found.decision.worded_for(moment),
                found.metrics,
                found.reference,
                found.candidate.trust,
            ),
            *self._mode,
            *self._data_changes,
            *self._details,
            *self._rows_to_read,
            self._commands,
        ]

    def _headline(self, moment: Moment) -> Headline:
        run, found, decision = self._run, self._validation, self._validation.decision
        sides = {"This model": found.metrics, reference_name(decision): found.reference}
        figures = {name: metrics[decision.metric] for name, metrics in sides.items()}
        if (blind := f"blind_{decision.metric}") in found.metrics:
            figures["Blind baseline"] = found.metrics[blind]
        title = gate_metric(decision.metric).title
        return Headline(
            context=f"{run.line} · {run.started.astimezone():{DATE}} · run\N{NBSP}{run.id[:8]}",
            title=moment if decision.promoted else "Not promoted",
            reason=decision.explanation,
            figures=[KeyFigure(name, number(value), title) for name, value in figures.items()],
            tone="good" if decision.promoted else "warning",
        )


def _footnote(validation: Validation, stats: TrainingStats, left_out: int) -> Footnote:
    text = (
        f"{validation.candidate.base.name}, {stats.steps:,} steps at "
        f"{stats.tokens_per_second:,.0f} tokens a second. "
        f"Judged on {validation.decision.groups:,} groups. Intervals are 95%."
    )
    if left_out:
        text += f" {left_out:,} rows were left out, because one of the models was trained on them."
    return Footnote(text)


def _data_tables(run: RunRecord) -> Iterator[Table]:
    if run.data:
        yield from summary_tables(run.data)
    graded = next((step.figures for step in run.steps if step.name == "grade"), {})
    sources = graded.get("sources", {})
    for name, figures in sources.items():
        stats = GradeStats.model_validate(figures)
        yield from sample_tables(stats, source=name if len(sources) > 1 else None)


class _Result(NamedTuple):
    started: datetime
    value: float
    passed: bool


def _past_runs_plot(home: Home, record: RunRecord, decision: Decision, value: float) -> Plot:
    """The gate's metric in the track's earlier runs, and then its `value` in this one."""
    earlier = (
        _Result(run.started, run.metrics[decision.metric], run.gate.promoted)
        for run in reversed(all_runs(home))
        if run.line == record.line and run.id != record.id and run.gate and run.metrics
        if decision.metric in run.metrics and run.gate.verdict != "unchanged"
    )
    results = [*earlier, _Result(record.started, value, decision.promoted)][-_MOST_RUNS:]
    metric = gate_metric(decision.metric).heading

    def date(at: float, _: float) -> str:
        return f"{results[int(at)].started.astimezone():%d %b}" if 0 <= at < len(results) else ""

    def draw(axes: "Axes") -> None:
        for passed, name, colour, marker in (
            (True, "passed", GOOD, "o-"),
            (False, "refused", BAD, "x"),
        ):
            if points := [(at, it.value) for at, it in enumerate(results) if it.passed == passed]:
                axes.plot(
                    *zip(*points, strict=True), marker, color=colour, label=name, markersize=5
                )
        tick_whole_numbers(axes, 4, min_n_ticks=1)
        axes.xaxis.set_major_formatter(date)
        axes.set(title=f"{metric}, run by run", xlim=(-0.5, len(results) - 0.5))
        axes.legend()

    return Plot(f"{metric} over past runs", draw)
