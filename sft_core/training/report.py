"""What a training did, for the UI and the report."""

import json

from sft_core.base import markdown
from sft_core.store import Output

_LOSS_ROWS = 20
_LOSSES = {"loss": "Loss", "router_loss": "Router's loss"}


def training_report(trained: Output) -> str:
    figures = trained.figures
    share = figures["trainable_parameters"] / figures["total_parameters"]
    because = f", as {markdown.code(figures['plain_because'])}" if figures["plain_because"] else ""
    summary = (
        ("Trainable parameters", f"{figures['trainable_parameters']:,} ({share:.2%})"),
        ("Total parameters", f"{figures['total_parameters']:,}"),
        ("Steps", f"{figures['steps']:,}"),
        ("Tokens a second", f"{figures['tokens_per_second']:,.0f}"),
        ("Path", figures["path"] + because),
        ("Tokens for each one computed", f"{figures['sharing_ratio']:.2f}"),
        ("Peak memory", f"{figures['peak_memory_bytes'] / 1e9:.1f} GB"),
    )
    losses = [entry for entry in history_of(trained) if "loss" in entry]
    shown = losses[:: -(len(losses) // _LOSS_ROWS + 1)][::-1]
    columns = {key: title for key, title in _LOSSES.items() if any(key in each for each in shown)}
    curve = ((str(entry["step"]), *(f"{entry[key]:.4f}" for key in columns)) for entry in shown)
    adapts = [markdown.code(figures["adapts"])] if figures.get("adapts") else []
    titles = ("Step", *columns.values())
    tables = markdown.table(("Training", ""), summary), markdown.table(titles, curve)
    return "\n\n".join([tables[0], *adapts, tables[1]])


def history_of(trained: Output) -> list[dict[str, float]]:
    return json.loads((trained.folder / "history.json").read_bytes())
