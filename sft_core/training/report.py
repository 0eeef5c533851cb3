"""What a training did, for the UI and the report."""

from sft_core.reports.sections import Paragraph, Section, Table, Verbatim
from sft_core.store import Output
from sft_core.training.stats import TrainingStats, history_of

_LOSS_ROWS = 20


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
