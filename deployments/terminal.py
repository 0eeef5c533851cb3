"""What the commands print. A user's text is never read as markup or as a control code."""

import json
import logging
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from rich.console import Console

from sft_core.operations.run_report import run_report, styled_state, where_published
from sft_core.reports.sections import Paragraph, Section, Table, Text
from sft_core.reports.terminal import plain, render

if TYPE_CHECKING:
    from sft_core.commands.doctor import Check
    from sft_core.commands.export import Export
    from sft_core.commands.status import Status
    from sft_core.pipeline.plan import Plan
    from sft_core.release.publish import Release
    from sft_core.store.gc import Garbage
    from sft_core.store.runs import Metrics, RunRecord

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def show(sections: Iterable[Section]) -> None:
    render(sections, out)


def print_table(header: Sequence[str], rows: Sequence[Sequence[Text]]) -> None:
    show([Table("", header, rows)])


def print_json(value: Any, indent: int | None = 2) -> None:
    print(json.dumps(value, indent=indent, default=lambda each: each.model_dump(mode="json")))


def say(text: str, style: str = "", console: Console = out) -> None:
    console.print(plain(text, style), soft_wrap=True)


def print_error(message: str) -> None:
    err.print(plain("Error: ", "bold red") + plain(message), soft_wrap=True)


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
    show(run_report(record))


def print_release(release: "Release") -> None:
    verb = "is now" if release.changed else "already is"
    say(f"The champion of {release.line} {verb} {release.tag}, from run {release.run[:8]}.")
    say(f"Model: {release.folder}")
    if release.published:
        say(where_published(release.published))


def print_export(export: "Export") -> None:
    metric = next(iter(export.forms.values())).fidelity.metric
    rows = [(export.tag, "", f"{export.reference[metric]:.3f}", "")]
    for name, each in export.forms.items():
        figures = f"{each.fidelity.metrics[metric]:.3f}", f"{each.fidelity.drift:.2g}"
        rows.append((name, f"{each.bytes / 1e6:,.1f} MB", *figures))
    print_table(("held out", "size", metric, "largest change in a score"), rows)
    say(f"Wrote {len(export.files)} files to {export.out}")


def print_records(records: Sequence["RunRecord"]) -> None:
    rows = [
        (
            run.id[:8],
            _when(run.started),
            run.recipe + " (sweep)" * run.is_trial,
            styled_state(run.outcome),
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
            where = f", in {champion.published.where}" if champion.published else ""
            since = _when(champion.promoted)
            say(f"  champion  {champion.tag}, {_headline(champion.metrics)}, since {since}{where}")
        else:
            say("  champion  none")
        if last:
            when = f", {_when(last.started)}, run {last.id[:8]}"
            show([Paragraph(("  last run  ", styled_state(last.outcome), when))])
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
        (each.name, styled_state(each.status), "\n".join(filter(None, (each.found, each.remedy))))
        for each in checks
    ]
    print_table(("check", "status", "found"), rows)


def print_plan(plan: "Plan") -> None:
    rows = [(it.name, styled_state(it.status), "\n".join(it.reasons)) for it in plan.steps]
    print_table(("step", "status", "why"), rows)
    doubt = ", as far as the settings tell" if plan.objective_from == "settings" else ""
    say(f"Objective: {plan.objective}{doubt}.")
    if plan.requests:
        counts = (f"{it.requests:,} to {it.name}" for it in plan.steps if it.requests)
        say(f"Requests: up to {plan.requests:,} ({', '.join(counts)}).")
    elif plan.requests == 0:
        say("Requests: none.")
    if plan.cost:
        say(plan.cost.describe())
    elif not all(it.cached for it in plan.steps if it.name == "train"):
        say("Cost: known once the rows are tokenized, which `sft run --until tokenize` does.")


def _headline(metrics: "Metrics | None") -> str:
    return next((f"{name} {value:.3f}" for name, value in (metrics or {}).items()), "")


def _when(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"
