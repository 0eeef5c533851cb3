"""The data report: where every row went, how long the rest are, and what a mask looks like."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from sft_core.base import markdown
from sft_core.data.ledger import FATES
from sft_core.data.summary_tables import label_title, summary_tables
from sft_core.store import Output
from sft_core.store.data_summary import DataSummary
from sft_core.text.display import CLOSE, OPEN, bars, marked, stretches, without_middle
from sft_core.text.profile import load_tokenizer
from sft_core.text.token_rows import TokenRows

_EXAMPLES = 3


def data_report(outputs: Sequence[Output], tokenizer: Path, summary: DataSummary) -> str:
    """`outputs` are those of the data steps, in order."""
    counts = [by_label for output in outputs for by_label in output.figures["by_label"].values()]
    labels = sorted({label for by_label in counts for label in by_label})
    header = ["Step", "Rows", "All"]
    header += map(label_title, labels)
    sections = []
    if summary.changes:
        sections += ["## Since the champion's data", markdown.bullets(summary.changes)]
    for title, columns, rows in summary_tables(summary):
        named = ([markdown.code(name), *cells] for name, *cells in rows)
        sections += [f"## {title}", markdown.table(columns, named)]
    sections += ["## Rows by step", markdown.table(header, _row_counts(outputs, labels))]
    reasons = [
        (output.manifest.key.step, markdown.code(reason), f"{count:,}")
        for output in outputs
        for reason, count in output.figures["reasons"].items()
    ]
    if reasons:
        table = markdown.table(("Step", "Reason", "Rows"), reasons)
        sections += ["## Why rows were set aside", table]
    if (figures := outputs[-1].figures).get("train"):
        sections += [
            "## Lengths",
            f"{figures['tokens']:,} tokens, of which {figures['trained_tokens']:,} carry the loss.",
            markdown.fenced(bars(figures["lengths"])),
            f"## Examples\n\nThe loss falls on what is between {OPEN} and {CLOSE}.",
            *map(markdown.fenced, _examples(outputs[-1].folder / "train", tokenizer)),
        ]
    return "\n\n".join(sections)


def _row_counts(outputs: Sequence[Output], labels: list[str]) -> Iterator[list[str]]:
    for output in outputs:
        for fate, name in FATES.items():
            if by_label := output.figures["by_label"].get(fate):
                counts = [sum(by_label.values()), *(by_label.get(label, 0) for label in labels)]
                yield [output.manifest.key.step, name, *(f"{count:,}" for count in counts)]


def _examples(folder: Path, tokenizer_folder: Path) -> Iterator[str]:
    rows, tokenizer = TokenRows(folder), load_tokenizer(tokenizer_folder)
    for example in rows.stable_sample(_EXAMPLES):
        ids, targets = rows.sequences(int(example))[-1]
        trained = np.isin(range(len(ids)), targets).tolist()
        text = marked(stretches(tokenizer, ids.tolist(), trained))
        yield without_middle(text, 800, gap="\n[…]\n")
