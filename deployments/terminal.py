"""What the commands print. A user's text goes in as `Text`, so it is never read as markup."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from sft_core.plan import PlannedStep
    from sft_core.store.runs import RunRecord

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

_STYLES = {
    **dict.fromkeys(("ran", "completed", "run"), "green"),
    **dict.fromkeys(("not-promoted", "depends"), "yellow"),
    **dict.fromkeys(("cached", "running"), "cyan"),
    "skipped": "dim",
    "failed": "red",
}


def plain(text: str, style: str = "") -> Text:
    """With control characters spelled out: a row must not be able to drive the terminal."""
    spelled = re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda c: ascii(c[0])[1:-1], text
    )
    return Text(spelled, style=style)


def print_json(value: Any, indent: int | None = 2) -> None:
    print(json.dumps(value, indent=indent))


def print_error(message: str) -> None:
    err.print(Text("Error: ", "bold red") + plain(message), soft_wrap=True)


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR:  # An error is printed once, at the end.
            style = "yellow" if record.levelno == logging.WARNING else ""
            err.print(plain(record.getMessage(), style), soft_wrap=True)


def show_progress() -> None:
    core = logging.getLogger("sft_core")
    core.setLevel(logging.INFO)
    core.propagate = False
    if not any(isinstance(handler, _Progress) for handler in core.handlers):
        core.addHandler(_Progress())


def print_record(record: "RunRecord") -> None:
    out.print(
        Text.assemble("\n", (record.recipe, "bold"), " ", _state(record.state), f"  {record.id}")
    )
    _print_table(
        ("step", "status", "seconds"),
        ((step.name, _state(step.status), f"{step.seconds:.1f}") for step in record.steps),
    )
    if record.metrics and record.reference:
        _print_table(
            ("held out", "model", "reference"),
            (
                (name, f"{value:.4g}", f"{record.reference[name]:.4g}")
                for name, value in record.metrics.items()
            ),
        )
    lines = [record.gate.reason] if record.gate else []
    if record.model:
        lines.append(f"Model: {record.model}")
    if published := record.published:
        lines.append(f"Published: {published.repo_id} at {published.commit}")
    out.print(plain("\n".join(lines)), soft_wrap=True)


def print_records(records: Sequence["RunRecord"]) -> None:
    def headline(record: "RunRecord") -> str:
        return next((f"{name} {value:.3f}" for name, value in (record.metrics or {}).items()), "")

    _print_table(
        ("id", "started", "recipe", "state", "result"),
        (
            (
                r.id[:8],
                f"{r.started.astimezone():%Y-%m-%d %H:%M}",
                r.recipe,
                _state(r.state),
                headline(r),
            )
            for r in records
        ),
    )


def print_plan(steps: Sequence["PlannedStep"]) -> None:
    _print_table(
        ("step", "status", "why"),
        ((step.name, _state(step.status), plain("\n".join(step.reasons))) for step in steps),
    )


def _state(name: str) -> Text:
    return Text(name, _STYLES[name])


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    table = Table(*header, box=None, padding=(0, 2, 0, 0), header_style="dim")
    for row in rows:
        table.add_row(*row)
    out.print(table, "")
