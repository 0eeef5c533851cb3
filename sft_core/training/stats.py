"""What a finished training reports: its figures, its history and their tables, with no torch."""

import json
from pathlib import Path
from typing import Literal

from sft_core.base.frozen import Frozen
from sft_core.config.settings.model import Precision
from sft_core.model.spec import PathName
from sft_core.reports.sections import Paragraph, Section, Table, Verbatim
from sft_core.store import Output, Stats
from sft_core.store.models import HISTORY

_LOSS_ROWS = 20


class TrainingStats(Stats):
    """The train step's figures. Those with a default are missing from older trainings."""

    steps: int
    tokens: int
    """Of all the examples trained on. A shared prefix counts once for each example."""
    train_seconds: float
    resumed_from: int | None
    loss: float
    """The last that was logged."""
    best_step: int | None
    """The step whose weights `train.keep_best` kept."""
    trainable_parameters: int
    total_parameters: int
    dtype: Precision
    optimizer: str
    processes: int
    path: PathName
    plain_because: str | None
    attention: str | None
    fused_by: Literal["liger", "sft"] | None = None
    no_liger_because: str | None = None
    sharing_ratio: float
    """Tokens trained, divided by positions computed."""
    tokens_per_second: float
    micro_batch_tokens: int
    checkpointed_passes: int
    peak_memory_bytes: int
    measured_memory_bytes: int = 0
    """The part of the peak that the estimate is of: on a CPU, less what Python itself holds."""
    estimated_memory_bytes: int = 0
    adapts: str | None = None
    """What the LoRA adapts, in words."""
    environment: dict[str, str] | None = None
    """The versions and the hardware. Others may give other weights."""


class HistoryPoint(Frozen, extra="ignore"):
    """One entry of the trainer's log. That of a training step has `loss`, and that of an evaluation
    has `eval_loss`. The last one, which sums the training up, has neither."""

    step: int
    loss: float | None = None
    router_loss: float | None = None
    grad_norm: float | None = None
    eval_loss: float | None = None
    tokens: int = 0
    seconds: float = 0
    """With `loss`, `tokens` and `seconds` are the totals since the start of the training."""


def history_of(output: Path) -> list[HistoryPoint]:
    """The history in a training's output folder."""
    return [HistoryPoint(**entry) for entry in json.loads((output / HISTORY).read_bytes())]


def training_report(trained: Output) -> list[Section]:
    stats = TrainingStats.of(trained)
    share = stats.trainable_parameters / stats.total_parameters
    because = (", as ", Verbatim(stats.plain_because)) if stats.plain_because else ()
    summary = (
        ("Trainable parameters", f"{stats.trainable_parameters:,} ({share:.2%})"),
        ("Total parameters", f"{stats.total_parameters:,}"),
        ("Steps", f"{stats.steps:,}"),
        ("Tokens a second", f"{stats.tokens_per_second:,.0f}"),
        ("Path", (stats.path, *because)),
        ("Tokens for each one computed", f"{stats.sharing_ratio:.2f}"),
        ("Peak memory", f"{stats.peak_memory_bytes / 1e9:.1f} GB"),
    )
    points = [point for point in history_of(trained.folder) if point.loss is not None]
    shown = points[:: -(len(points) // _LOSS_ROWS + 1)][::-1]
    columns = {
        "Step": [str(point.step) for point in shown],
        "Loss": [f"{point.loss:.4f}" for point in shown],
    }
    if any(point.router_loss is not None for point in shown):
        columns["Router's loss"] = [f"{point.router_loss:.4f}" for point in shown]
    curve = Table("", tuple(columns), list(zip(*columns.values(), strict=True)))
    adapts = [Paragraph(Verbatim(stats.adapts))] if stats.adapts else []
    return [Table("", ("Training", ""), summary), *adapts, curve]


def losses_of(trained: Output) -> tuple[dict[int, float], dict[int, float]]:
    """The training loss by step, and the loss on held-out rows."""
    history = history_of(trained.folder)
    return (
        {point.step: point.loss for point in history if point.loss is not None},
        {point.step: point.eval_loss for point in history if point.eval_loss is not None},
    )
