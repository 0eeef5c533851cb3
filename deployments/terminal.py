"""What the commands print. A user's text goes in as `Text`, so it is never read as markup."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sft_core.evaluation.report.follow_ups import follow_ups
from sft_core.store.runs import is_bound

if TYPE_CHECKING:
    from sft_core.commands.doctor import Check
    from sft_core.commands.status import Status
    from sft_core.experiments.eval import Evaluation
    from sft_core.pipeline.plan import PlannedStep
    from sft_core.release.publish import Release
    from sft_core.store.gc import Garbage
    from sft_core.store.runs import Metrics, Published, RunRecord

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

_STYLES = {
    **dict.fromkeys(("ran", "completed", "promoted", "run", "ok"), "green"),
    **dict.fromkeys(("not-promoted", "depends", "warning", "cancelled"), "yellow"),
    **dict.fromkeys(("cached", "running", "waiting", "unchanged", "would-be-promoted"), "cyan"),
    **dict.fromkeys(("failed", "crashed"), "red"),
    "skipped": "dim",
}
# The metrics that are printed. The others are in the report, and in --json.
_HEADLINES = (
    *("accuracy", "auroc", "best_of_n", "majority", "weighted_vote", "vote_gain", "vote_gain_low"),
    *("pass_rate", "loss", "perplexity", "mean_tokens", "cut_off"),
)
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: str, style: str = "") -> Text:
    """The text with control characters escaped, so that data cannot control the terminal."""
    return Text(_UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text), style=style)


def print_json(value: Any, indent: int | None = 2) -> None:
    print(json.dumps(value, indent=indent, default=lambda each: each.model_dump(mode="json")))


def say(text: str, style: str = "", console: Console = out) -> None:
    console.print(plain(text, style), soft_wrap=True)


def print_error(message: str) -> None:
    err.print(Text("Error: ", "bold red") + plain(message), soft_wrap=True)


class _ProgressHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR:  # An error is printed once, at the end.
            say(record.getMessage(), "yellow" if record.levelno == logging.WARNING else "", err)


def show_progress() -> None:
    core = logging.getLogger("sft_core")
    core.setLevel(logging.INFO)
    core.propagate = False
    if not any(isinstance(handler, _ProgressHandler) for handler in core.handlers):
        core.addHandler(_ProgressHandler())


def print_record(record: "RunRecord") -> None:
    heading = Text.assemble("\n", (record.recipe, "bold"), " ", _state(record.outcome))
    out.print(heading + f"  {record.id}")
    steps = [(step.name, _state(step.status), f"{step.seconds:.1f}") for step in record.steps]
    if record.step:
        steps.append((record.step, _state(record.outcome), record.waiting or ""))
    print_table(("step", "status", "seconds"), steps)
    if (decision := record.decision) and record.metrics and record.reference:
        is_compared = decision.comparisons and decision.verdict != "unchanged"
        against = decision.comparisons[0].against if is_compared else "reference"
        print_metrics(record, decision.metric, against)
        say(decision.reason)
    elif record.is_tuning and record.metrics:
        print_metrics(record, "accuracy", "base model")
        say("This is a sweep's trial. It was scored on tuning groups, and faced no gate.")
    if record.data and record.data.changes:
        say(f"Since the champion's data: {' '.join(record.data.changes)}")
    for name, value in (("Model", record.model), ("Report", record.report)):
        if value:
            say(f"{name}: {value}" + ("" if value.exists() else " (missing: see keep.runs)"))
    _print_published(record.published)
    for purpose, command in follow_ups(record).items():
        say(f"{purpose}: {command}")


def print_release(release: "Release") -> None:
    verb = "is now" if release.changed else "already is"
    say(f"The champion of {release.line} {verb} {release.tag}, from run {release.run[:8]}.")
    say(f"Model: {release.folder}")
    _print_published(release.published)


def print_records(records: Sequence["RunRecord"]) -> None:
    rows = [
        (
            run.id[:8],
            _when(run.started),
            run.recipe + " (sweep)" * run.is_tuning,
            _state(run.outcome),
            _headline(run.metrics),
        )
        for run in records
    ]
    print_table(("id", "started", "recipe", "outcome", "result"), rows)


def print_statuses(statuses: Sequence["Status"]) -> None:
    if not statuses:
        say("Nothing has run, and nothing is served.")
    for each in statuses:
        champion, last = each.champion, each.last_run
        say(each.line, "bold")
        if each.sources:
            say(f"  trains    {each.sources[0]} on {', '.join(each.sources[1:])}")
        if champion:
            where = f", in {champion.published.repo_id}" if champion.published else ""
            since = _when(champion.promoted)
            say(f"  champion  {champion.tag}, {_headline(champion.metrics)}, since {since}{where}")
        else:
            say("  champion  none")
        if last:
            when = f", {_when(last.started)}, run {last.id[:8]}"
            out.print(Text("  last run  ") + _state(last.outcome) + when)
        if last and last.error:
            say(f"            {last.error.splitlines()[0]}", "red")
        if last and last.waiting:
            say(f"            for {last.waiting}.")
        if stall := each.stalled:
            where = f"run {stall.run[:8]}" + (f", at {stall.step}," if stall.step else "")
            say(f"  stalled   {where} has made no progress since {_when(stall.since)}.", "red")
            remedy = "Cancel it, and `sft resume` goes on from its last checkpoint"
            say(
                f"            {f'It waits for {stall.waiting}' if stall.waiting else remedy}.",
                "red",
            )
        if each.paused:
            say("  next run  Paused. It stays paused until it is switched on in the UI.", "yellow")
        elif each.next_run and each.overdue:
            say(f"  next run  overdue since {_when(each.next_run)}. Is `sft serve` running?", "red")
        else:
            say(f"  next run  {_when(each.next_run) if each.next_run else 'not scheduled'}")


def print_garbage(found: Sequence["Garbage"], dry_run: bool) -> None:
    for each in found:
        say(f"{each.bytes / 1e6:>10,.1f} MB  {each.path}")
    total = sum(each.bytes for each in found)
    say(f"{'Would delete' if dry_run else 'Deleted'} {total / 1e6:,.1f} MB.")


def print_checks(checks: Sequence["Check"]) -> None:
    rows = [
        (each.name, _state(each.status), plain("\n".join(filter(None, (each.found, each.remedy)))))
        for each in checks
    ]
    print_table(("check", "status", "found"), rows)


def print_plan(steps: Sequence["PlannedStep"]) -> None:
    rows = [(step.name, _state(step.status), plain("\n".join(step.reasons))) for step in steps]
    print_table(("step", "status", "why"), rows)


def print_metrics(found: "RunRecord | Evaluation", gated: str, against: str) -> None:
    metrics, reference = found.metrics or {}, found.reference or {}
    rows = [
        (name, value, reference.get(name, metrics.get(name.replace(".", ".base_"))))
        for name, value in metrics.items()
        if name.rpartition(".")[2] in _HEADLINES or _is_a_benchmarks(name, reference)
        if not (name.startswith("sources.") and name.count(".") > 1)  # The slices show those.
    ]
    for each in found.slices:
        what = f"{each.column}={each.value}" if each.column else "all"
        metric = gated if gated in each.metrics else "loss_per_byte"  # It has no labels.
        name = f"{metric}, {what}" + (f", against {each.label}" if each.label else "")
        rows.append((name, each.metrics[metric], each.reference[metric]))
    cells = [(plain(name), f"{ours:.4g}", f"{theirs:.4g}") for name, ours, theirs in rows]
    print_table(("held out", "this model", against), cells)


def _is_a_benchmarks(metric: str, reference: "Metrics") -> bool:
    return metric.startswith("benchmarks.") and metric in reference and not is_bound(metric)


def _print_published(published: "Published | None") -> None:
    if published:
        say(f"Published: {published.repo_id} at {published.commit}, tagged {published.tag}")


def _headline(metrics: "Metrics | None") -> str:
    return next((f"{name} {value:.3f}" for name, value in (metrics or {}).items()), "")


def _when(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def _state(name: str) -> Text:
    return Text(name.replace("would-be-", "would be "), _STYLES[name])


def print_table(header: Sequence[str | Text], rows: Iterable[Sequence[str | Text]]) -> None:
    columns = (Column(each, overflow="fold") for each in header)
    table = Table(*columns, box=None, padding=(0, 2, 0, 0), header_style="dim")
    for row in rows:
        table.add_row(*row)
    out.print(table, "")
