"""The reports of a training and of its validation, in Markdown."""

import json

from sft_core import markdown
from sft_core.store.outputs import Output
from sft_core.validation.validate import Validation

_LOSS_ROWS = 20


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
    history = json.loads((trained.folder / "history.json").read_bytes())
    losses = [entry for entry in history if "loss" in entry]
    shown = losses[:: -(len(losses) // _LOSS_ROWS + 1)][::-1]
    curve = ((str(entry["step"]), f"{entry['loss']:.4f}") for entry in shown)
    return (
        markdown.table(("Training", ""), summary) + "\n\n" + markdown.table(("Step", "Loss"), curve)
    )


def validation_report(validation: Validation) -> str:
    return f"**{validation.decision.reason}**\n\n" + markdown.table(
        ("On held-out rows", "This model", "Champion" if validation.against else "Base model"),
        (
            (name, f"{value:.4g}", f"{validation.reference[name]:.4g}")
            for name, value in validation.metrics.items()
        ),
    )
