"""Gathers the report, and writes it as one HTML file that needs nothing else."""

from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment

from sft_core.base import markdown
from sft_core.evaluation.assessment import Assessment
from sft_core.evaluation.metrics import is_labelled
from sft_core.evaluation.report import summary, tables
from sft_core.evaluation.report.changes import Change, changes_of
from sft_core.evaluation.report.follow_ups import follow_ups
from sft_core.evaluation.report.plots import Night, Plot, plots
from sft_core.evaluation.report.summary import headline
from sft_core.evaluation.validation import Validation
from sft_core.store import Home, Output
from sft_core.store.runs import RunRecord, all_runs
from sft_core.text.rendering import verdicts_of
from sft_core.training.report import history_of

_NIGHTS = 90


@dataclass(frozen=True)
class Report:
    record: RunRecord
    validation: Validation
    training: dict[str, object]
    left_out: int
    plots: list[Plot]
    details: list[tables.Table]
    changes: dict[str, list[Change]]
    commands: dict[str, str]

    def html(self) -> str:
        validation, decision = self.validation, self.validation.decision
        against = tables.reference_name(decision)
        source = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
        return (
            Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
            .from_string(source)
            .render(
                vars(self),
                decision=decision,
                headline=headline(decision),
                against=against,
                number=tables.number,
                is_user_text=lambda cell: isinstance(cell, tables.UserText),
                gate=tables.gate_table(decision),
                metrics=tables.metric_tables(validation.metrics, validation.reference, against),
            )
        )

    def markdown(self, will_publish: bool) -> str:
        """For the Prefect UI. `will_publish` says whether the run will go on to publish."""
        found = self.validation
        decision = found.decision.as_pending()
        if will_publish and decision.promoted:
            reason = found.decision.reason.replace("Promoted:", "Promoted once it is published:", 1)
            decision = decision.but(reason=reason)
        return "\n\n".join((
            summary.decision_summary(decision, found.metrics, found.reference),
            summary.in_markdown(self.details),
            *(summary.changes_in_markdown(*each) for each in self.changes.items()),
            *(f"{purpose}: {markdown.code(line)}" for purpose, line in self.commands.items()),
        ))  # fmt: skip

    def plots_in_markdown(self) -> str:
        """As HTML tags, since Markdown's own images cannot be told to fill the column."""
        tag = '<img src="{0.url}" alt="{0.description}" width="560">'
        return "\n\n".join(map(tag.format, self.plots))


def gather(
    home: Home, record: RunRecord, validation: Validation, found: Assessment, trained: Output
) -> Report:
    decision, model = validation.decision, validation.candidate
    against, theirs = tables.reference_name(decision), next(iter(found.reference_scores.values()))
    details = list(tables.slice_tables(validation.slices, decision.metric, against))
    if is_labelled(found.scores):
        is_graded = model.form.kind == "graded"
        names = verdicts_of(model.recipe.data.responses) if is_graded else model.form.verdicts
        details.insert(0, tables.confusion_table(found.scores, names))
    nights = [
        *_earlier_nights(home, record, decision.metric),
        Night(record.started, validation.metrics[decision.metric], decision.promoted),
    ]
    return Report(
        record=record,
        validation=validation,
        training=trained.figures,
        left_out=found.left_out,
        plots=plots(history_of(trained), found.scores, theirs, against, nights[-_NIGHTS:]),
        details=details,
        changes=changes_of(found.scores, theirs, found.table),
        commands=follow_ups(record.but(gate=decision)),
    )


def _earlier_nights(home: Home, record: RunRecord, metric: str) -> list[Night]:
    return [
        Night(run.started, run.metrics[metric], run.gate.promoted)
        for run in reversed(all_runs(home))
        if run.line == record.line and run.id != record.id and run.gate and run.metrics
        if metric in run.metrics and run.gate.verdict != "unchanged"
    ]
