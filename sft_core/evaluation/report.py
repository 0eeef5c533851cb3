"""The validation report: the evidence for the gate's decision, as a page and for the UI."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from sft_core.data.example import Example, with_think_tags
from sft_core.data.tables import Row, read_rows
from sft_core.evaluation.evaluate import Assessment
from sft_core.evaluation.gate import METRIC_NAMES
from sft_core.evaluation.metric_tables import (
    decision_summary,
    gate_table,
    metric_tables,
    number,
    reference_name,
    slice_tables,
)
from sft_core.evaluation.validation import Validation
from sft_core.metrics import classification, is_labelled, voting
from sft_core.operations.run_report import follow_ups
from sft_core.reports import html
from sft_core.reports.plots import (
    BAD,
    GOOD,
    NARROW,
    OURS,
    THEIRS,
    LossCurve,
    Plot,
    loss_plot,
    tick_whole_numbers,
)
from sft_core.reports.sections import (
    Commands,
    Examples,
    Footnote,
    Headline,
    KeyFigure,
    Plots,
    Section,
    SideBySide,
    Table,
    Titled,
    Verbatim,
    without_middle,
)
from sft_core.sampling.grading import GradeStats
from sft_core.sampling.report import sample_tables
from sft_core.store import Home, Output
from sft_core.store.models import Model
from sft_core.store.runs import PROMOTED_REPORT, REPORT, Decision, Moment, RunRecord, all_runs
from sft_core.text.rendering import verdicts_of
from sft_core.text.report import data_changes, summary_tables
from sft_core.training.report import losses_of
from sft_core.training.stats import TrainingStats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DATE = "%d %B %Y, %H:%M %Z"

_MOST_RUNS = 90
_SHOWN_ROWS, _READ_ROWS = 5, 200


class ValidationReport:
    """The sections that the page and the UI share, built once."""

    def __init__(
        self, home: Home, run: RunRecord, validation: Validation, found: Assessment, trained: Output
    ) -> None:
        self._run, self._validation = run, validation
        decision, against = validation.decision, reference_name(validation.decision)
        ours, theirs = found.scores, next(iter(found.reference_scores.values()))
        training, held_out = losses_of(trained)
        losses = [LossCurve(training, OURS, "training"), LossCurve(held_out, BAD, "held out")]
        plots = [
            *vote_plots(ours),
            loss_plot("Loss", losses, NARROW),
            *calibration_plots(ours, theirs, against),
            _past_runs_plot(home, run, decision, validation.metrics[decision.metric]),
        ]
        self.plots = Plots(plots)
        self._details = [
            *confusion_tables(ours, validation.candidate),
            *slice_tables(validation.slices, decision.metric, against),
            *_data_tables(run),
        ]
        self._data_changes = data_changes(run.data) if run.data else []
        self._changed_rows = changed_rows(ours, theirs, found.table)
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
            self._commands,
            gate_table(found.decision),
            *self._data_changes,
            self.plots,
            SideBySide(list(metrics), self._details),
            self._changed_rows,
            self._footnote,
        ]
        return html.render(f"{self._run.recipe}: {headline.title}", sections)

    def artifact(self, moment: Moment) -> list[Section]:
        """The report for the Prefect UI, where the plots are an artifact of their own."""
        found = self._validation
        return [
            *decision_summary(found.decision.worded_for(moment), found.metrics, found.reference),
            *self._data_changes,
            *self._details,
            self._changed_rows,
            self._commands,
        ]

    def _headline(self, moment: Moment) -> Headline:
        run, found, decision = self._run, self._validation, self._validation.decision
        sides = {"This model": found.metrics, reference_name(decision): found.reference}
        return Headline(
            context=f"{run.line} · {run.started.astimezone():{DATE}} · run\N{NBSP}{run.id[:8]}",
            title=moment if decision.promoted else "Not promoted",
            reason=decision.explanation,
            figures=[
                KeyFigure(name, number(metrics[decision.metric]), METRIC_NAMES[decision.metric])
                for name, metrics in sides.items()
            ],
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
    metric = METRIC_NAMES[decision.metric].capitalize()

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


def changed_rows(ours: pd.DataFrame, theirs: pd.DataFrame, table: Path) -> SideBySide:
    """The held-out rows on which our model gained most over theirs, and those where it lost."""
    now, before = _quality(ours), _quality(theirs)
    gain = (now - before).sort_values(kind="stable")
    change = _change(ours, theirs).loc[gain.index]
    better, worse = gain.index[change > 0][::-1], gain.index[change < 0]
    wanted = {*better[:_READ_ROWS].tolist(), *worse[:_READ_ROWS].tolist()}
    rows = {row.id: row for row in read_rows(table) if row.id in wanted}

    def examples(direction: str, ids: Sequence[int]) -> Titled:
        captions: dict[str, str] = {}  # By the row's text, since held-out samples may repeat.
        for row in (rows[row_id] for row_id in ids[:_READ_ROWS]):
            span = f"{abs(before.loc[row.id]):.3f} → {abs(now.loc[row.id]):.3f}"
            captions.setdefault(_text_of(row), f"Row {row.row:,}: {_quality_name(row)} {span}")
        shown = [(caption, text) for text, caption in captions.items()][:_SHOWN_ROWS]
        return Titled(f"Rows that got {direction}: {len(ids):,}", [Examples(shown)])

    return SideBySide([examples("better", better.tolist())], [examples("worse", worse.tolist())])


def _text_of(row: Row) -> str:
    example = Example.model_validate_json(row.body)
    parts = [
        *example.fields.items(),
        *((each["role"], each["content"]) for each in map(with_think_tags, example.messages)),
    ]
    return "\n\n".join(f"{name}: {without_middle(str(text), 600)}" for name, text in parts)


def _quality(scores: pd.DataFrame) -> pd.Series:
    """How well the model did on each row. More is better."""
    if not is_labelled(scores):
        return -scores.loss / scores.bytes
    pairs = zip(scores.choices, scores.label, strict=True)
    of_true_label = [classification.probabilities(choices)[label] for choices, label in pairs]
    return pd.Series(of_true_label, scores.index)


def _quality_name(row: Row) -> str:
    return f"probability of the true label ({row.label})" if row.label >= 0 else "loss per byte"


def _change(ours: pd.DataFrame, theirs: pd.DataFrame) -> pd.Series:
    """Above 0 for a row that got better. A labelled row counts only if its verdict changed."""
    if is_labelled(ours):
        return classification.correct(ours) - classification.correct(theirs)
    return _quality(ours) - _quality(theirs)


def confusion_tables(scores: pd.DataFrame, model: Model) -> list[Table]:
    if not is_labelled(scores):
        return []
    is_graded = model.form.kind == "graded"
    names = verdicts_of(model.recipe.data.responses) if is_graded else model.form.verdicts
    counts = classification.confusion(scores)
    called = [Verbatim(names[label]) if label < len(names) else str(label) for label in counts]
    rows = [(called[label], *(f"{count:,}" for count in row)) for label, row in counts.iterrows()]
    return [Table("Confusion", ("Label ↓ Verdict →", *called), rows)]


def calibration_plots(ours: pd.DataFrame, theirs: pd.DataFrame, against: str) -> list[Plot]:
    if not is_labelled(ours):
        return []

    def draw(axes: "Axes") -> None:
        axes.plot([0, 1], [0, 1], color="#cbd5e1", linestyle=":")
        for scores, name, colour in ((theirs, against.lower(), THEIRS), (ours, "this model", OURS)):
            bins = classification.curve(scores)
            axes.plot(bins.forecast, bins.outcome, color=colour, label=name, linewidth=1)
            sizes = 8 + 150 * bins.rows / bins.rows.sum()
            axes.scatter(bins.forecast, bins.outcome, s=sizes, color=colour, zorder=3)
        axes.set(title="Calibration", xlabel="probability given", ylabel="share that came true")
        axes.legend(loc="upper left")

    return [Plot("Calibration", draw)]


def vote_plots(scores: pd.DataFrame) -> list[Plot]:
    if not is_labelled(scores) or not len(votes := voting.curve(scores)):
        return []

    def draw(axes: "Axes") -> None:
        for column, name, colour, style in (
            ("oracle", "oracle", THEIRS, ":"),
            ("weighted_vote", "weighted vote", OURS, ".-"),
            ("best_of_n", "best of n", GOOD, ".--"),
            ("majority", "majority", BAD, ".-"),
        ):
            axes.plot(votes.index, votes[column], style, color=colour, label=name)
        axes.set(title="Questions answered rightly", xlabel="samples for each question")
        tick_whole_numbers(axes, 8)
        lowest, highest = axes.get_ylim()
        axes.set_ylim(lowest - (highest - lowest) / 3)  # Room for the legend.
        axes.legend(loc="lower center", ncols=2, columnspacing=1)

    return [Plot("Votes by the number of samples", draw)]
