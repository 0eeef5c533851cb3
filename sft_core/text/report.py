"""The data report: where every row went, how long the rest are, and what a mask looks like."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from sft_core.base import markdown
from sft_core.data.row_stats import STATUSES, RowStats, TokenizeStats
from sft_core.data.summary import label_title, summary_tables
from sft_core.store import Output
from sft_core.store.runs import DataSummary
from sft_core.text.profile import load_tokenizer
from sft_core.text.token_rows import TokenRows

# JOINED: Showing which tokens are trained.

# Marks as well as colour, so that a mask can be read in a log, or by someone colour-blind.
OPEN, CLOSE = "⟦", "⟧"


def stretches(
    tokenizer: Tokenizer, ids: Sequence[int], trained: Sequence[bool]
) -> list[tuple[str, bool]]:
    """The text of the ids, in runs that are trained or not."""
    runs, end, shown = [], 0, ""
    for is_trained, members in groupby(trained):
        end += len(list(members))
        # From the start each time: decoded alone, a run could lose its leading space.
        text = tokenizer.decode(list(ids[:end]), skip_special_tokens=False)
        runs.append((text[len(shown) :], is_trained))
        shown = text
    return runs


def marked(runs: Sequence[tuple[str, bool]]) -> str:
    return "".join(f"{OPEN}{text}{CLOSE}" if trained else text for text, trained in runs)


def without_middle(text: str, at_each_end: int, gap: str = " […] ") -> str:
    return text if len(text) <= 2 * at_each_end else text[:at_each_end] + gap + text[-at_each_end:]


def bars(counts: dict[str, int], width: int = 30) -> str:
    most, margin = max(counts.values(), default=0), max(map(len, counts), default=0)
    return "\n".join(
        f"{name:>{margin}} {'█' * -(-width * count // most):<{width}} {count:,}"
        for name, count in counts.items()
    )


_EXAMPLES = 3


def data_report(outputs: Sequence[Output], tokenizer: Path, summary: DataSummary) -> str:
    """`outputs` are those of the data steps, in order."""
    counts = [by_label for each in outputs for by_label in RowStats.of(each).by_label.values()]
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
        for reason, count in RowStats.of(output).reasons.items()
    ]
    if reasons:
        table = markdown.table(("Step", "Reason", "Rows"), reasons)
        sections += ["## Why rows were set aside", table]
    if (stats := TokenizeStats.of(outputs[-1])).train:
        sections += [
            "## Lengths",
            f"{stats.tokens:,} tokens, of which {stats.trained_tokens:,} carry the loss.",
            markdown.fenced(bars(stats.lengths)),
            f"## Examples\n\nThe loss falls on what is between {OPEN} and {CLOSE}.",
            *map(markdown.fenced, _examples(outputs[-1].folder / "train", tokenizer)),
        ]
    return "\n\n".join(sections)


def _row_counts(outputs: Sequence[Output], labels: list[str]) -> Iterator[list[str]]:
    for output in outputs:
        stats = RowStats.of(output)
        for status, name in STATUSES.items():
            if by_label := stats.by_label.get(status):
                counts = [sum(by_label.values()), *(by_label.get(label, 0) for label in labels)]
                yield [output.manifest.key.step, name, *(f"{count:,}" for count in counts)]


def _examples(folder: Path, tokenizer_folder: Path) -> Iterator[str]:
    rows, tokenizer = TokenRows(folder), load_tokenizer(tokenizer_folder)
    for example in rows.stable_sample(_EXAMPLES):
        ids, targets = rows.sequences(int(example))[-1]
        trained = np.isin(range(len(ids)), targets).tolist()
        text = marked(stretches(tokenizer, ids.tolist(), trained))
        yield without_middle(text, 800, gap="\n[…]\n")
