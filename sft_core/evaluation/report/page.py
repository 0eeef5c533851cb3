"""Gathers the report, and writes it as one HTML file that needs nothing else."""

from sft_core.base import markdown
from sft_core.evaluation.assessment import Assessment
from sft_core.evaluation.gate import METRIC_NAMES
from sft_core.evaluation.metrics import is_labelled
from sft_core.evaluation.report import summary, tables
from sft_core.evaluation.report.changes import changes_of
from sft_core.evaluation.report.follow_ups import follow_ups
from sft_core.evaluation.report.plots import Night, plots
from sft_core.evaluation.report.rendering import rendered
from sft_core.evaluation.report.summary import headline
from sft_core.evaluation.validation import Validation
from sft_core.store import Home, Output
from sft_core.store.runs import Moment, RunRecord, all_runs
from sft_core.text.rendering import verdicts_of
from sft_core.training.stats import TrainingStats, history_of

_NIGHTS = 90


class Report:
    """The HTML template reads its attributes by name."""

    def __init__(
        self, home: Home, run: RunRecord, validation: Validation, found: Assessment, trained: Output
    ) -> None:
        self.record, self.validation = run, validation
        self.training, self.left_out = TrainingStats.of(trained), found.left_out
        decision, model = validation.decision, validation.candidate
        self.against = tables.reference_name(decision)
        ours, theirs = found.scores, next(iter(found.reference_scores.values()))
        self.details = list(tables.slice_tables(validation.slices, decision.metric, self.against))
        if is_labelled(ours):
            is_graded = model.form.kind == "graded"
            names = verdicts_of(model.recipe.data.responses) if is_graded else model.form.verdicts
            self.details.insert(0, tables.confusion_table(ours, names))
        tonight = Night(run.started, validation.metrics[decision.metric], decision.promoted)
        nights = [*_earlier_nights(home, run, decision.metric), tonight][-_NIGHTS:]
        history = history_of(trained.folder)
        self.plots = plots(history, ours, theirs, self.against, nights, decision.metric)
        self.changes = changes_of(ours, theirs, found.table)
        self.details += tables.data_tables(run)
        self.data_changes = run.data.changes if run.data else ()
        self.commands = follow_ups(run.but(gate=decision))

    def html(self) -> str:
        validation, decision = self.validation, self.validation.decision
        return rendered(
            "evaluation/report/page.html",
            **vars(self),
            decision=decision,
            headline=headline(decision),
            metric=METRIC_NAMES[decision.metric],
            gate=tables.gate_table(decision),
            metrics=tables.metric_tables(validation.metrics, validation.reference, self.against),
        )

    def markdown(self, will_publish: bool) -> str:
        """For the Prefect UI. `will_publish` says whether the run will go on to publish."""
        found = self.validation
        decision = found.decision.worded_for(Moment.PUBLISHING if will_publish else Moment.PENDING)
        return "\n\n".join((
            summary.decision_summary(decision, found.metrics, found.reference),
            *summary.data_changes_in_markdown(self.data_changes),
            summary.in_markdown(self.details),
            *(summary.changes_in_markdown(*each) for each in self.changes.items()),
            *(f"{purpose}: {markdown.code(line)}" for purpose, line in self.commands.items()),
        ))  # fmt: skip

    def plots_in_markdown(self) -> str:
        """As HTML tags, since Markdown's own images cannot be told to fill the column."""
        tag = '<img src="{0.url}" alt="{0.description}" width="560">'
        return "\n\n".join(map(tag.format, self.plots))


def _earlier_nights(home: Home, record: RunRecord, metric: str) -> list[Night]:
    return [
        Night(run.started, run.metrics[metric], run.gate.promoted)
        for run in reversed(all_runs(home))
        if run.line == record.line and run.id != record.id and run.gate and run.metrics
        if metric in run.metrics and run.gate.verdict != "unchanged"
    ]
