"""The data report: where every row went, how long the rest are, and which tokens are trained."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd
from tokenizers import Tokenizer

from sft_core.data.row_stats import STATUSES, UNLABELLED, RowStats, TokenizeStats
from sft_core.data.tables import JUNK, TRAINING
from sft_core.reports.sections import (
    Bullets,
    CodeBlock,
    Paragraph,
    Section,
    Table,
    Titled,
    Verbatim,
    without_middle,
)
from sft_core.store import Output
from sft_core.store.runs import DataSummary
from sft_core.text.profile import load_tokenizer
from sft_core.text.token_rows import TokenRows, Tokens

# Marks as well as colour, so that a mask can be read in a log, or by someone colour-blind.
OPEN, CLOSE = "⟦", "⟧"

_EXAMPLES = 3


def data_report(outputs: Sequence[Output], tokenizer: Path, summary: DataSummary) -> list[Section]:
    """`outputs` are those of the data steps, in order."""
    reasons = [
        (output.manifest.key.step, Verbatim(reason), f"{count:,}")
        for output in outputs
        for reason, count in RowStats.of(output).reasons.items()
    ]
    sections: list[Section] = [
        *data_changes(summary),
        *summary_tables(summary),
        _rows_by_step(outputs),
        Table("Why rows were set aside", ("Step", "Reason", "Rows"), reasons),
    ]
    if (stats := TokenizeStats.of(outputs[-1])).train:
        tokens = f"{stats.tokens:,} tokens, of which {stats.trained_tokens:,} carry the loss."
        legend = Paragraph(f"The loss falls on what is between {OPEN} and {CLOSE}.")
        rows = TokenRows(outputs[-1].folder / "train")
        examples = _examples(rows, rows.stable_sample(_EXAMPLES), tokenizer)
        sections += [
            Titled("Lengths", [Paragraph(tokens), CodeBlock(bars(stats.lengths))]),
            Titled("Examples", [legend, *map(CodeBlock, examples)]),
        ]
        for output in (each for each in outputs if RowStats.of(each).junk):
            keys = pd.read_parquet(output.folder / TRAINING, columns=["id", "generator"])
            added = np.isin(rows.examples["id"][rows.distinct], keys.id[keys.generator == JUNK])
            examples = _examples(rows, rows.distinct[added][: 2 * _EXAMPLES], tokenizer)
            sections.append(Titled("Examples of data.junk", list(map(CodeBlock, examples))))
    return sections


def data_changes(data: DataSummary) -> list[Titled]:
    return [Titled("Since the champion's data", [Bullets(data.changes)])] if data.changes else []


def summary_tables(data: DataSummary) -> Iterator[Table]:
    """Several narrow tables, which fit a phone's screen."""
    sources = {Verbatim(source.name): source for source in data.sources}.items()
    rows = [(name, *_counts(s.rows, s.set_aside, s.holdout, s.train)) for name, s in sources]
    yield Table("Rows by source", ("Source", "Read", "Set aside", "Held out", "Trained on"), rows)

    labels = sorted({label for source in data.sources for label in source.labels})
    if labels != [UNLABELLED]:
        rows = [(name, *_counts(*(s.labels.get(it, 0) for it in labels))) for name, s in sources]
        yield Table("Labels as read", ("Source", *map(_label_title, labels)), rows)

    trained = max(sum(source.trained_tokens for source in data.sources), 1)
    rows = [
        (name, f"{s.weight:g}", *_counts(s.seen, s.tokens), f"{s.trained_tokens / trained:.1%}")
        for name, s in sources
    ]
    yield Table("One epoch", ("Source", "Weight", "Rows", "Tokens", "Share of the loss"), rows)

    header = ("Set", "Questions", "Also in the data", "Trained on")
    rows = [
        (Verbatim(o.name), *_counts(o.questions, o.in_data, o.in_training)) for o in data.overlap
    ]
    yield Table("Overlap with the data", header, rows)


def _rows_by_step(outputs: Sequence[Output]) -> Table:
    steps = [(output.manifest.key.step, RowStats.of(output).by_label) for output in outputs]
    labels = sorted({label for _, found in steps for counts in found.values() for label in counts})
    rows = [
        (step, name, *_counts(sum(counts.values()), *(counts.get(label, 0) for label in labels)))
        for step, found in steps
        for status, name in STATUSES.items()
        if (counts := found.get(status))
    ]
    return Table("Rows by step", ("Step", "Rows", "All", *map(_label_title, labels)), rows)


def _label_title(label: str) -> str:
    return "No label" if label == UNLABELLED else f"Label {label}"


def _counts(*counts: int) -> list[str]:
    return [f"{count:,}" for count in counts]


def _examples(rows: TokenRows, shown: np.ndarray, tokenizer_folder: Path) -> Iterator[str]:
    tokenizer = load_tokenizer(tokenizer_folder)

    def as_text(sequence: Tokens) -> str:
        trained = np.isin(range(len(sequence.ids)), sequence.targets).tolist()
        text = marked(stretches(tokenizer, sequence.ids.tolist(), trained))
        return without_middle(text, 800, gap="\n[…]\n")

    for example in shown.tolist():
        text = as_text(rows.sequences(example)[-1])
        if rejected := rows.choices(example):
            text = f"Chosen:\n{text}\n\nRejected:\n{as_text(rejected[-1])}"
        yield text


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


def bars(counts: dict[str, int], width: int = 30) -> str:
    most, margin = max(counts.values(), default=0), max(map(len, counts), default=0)
    return "\n".join(
        f"{name:>{margin}} {'█' * -(-width * count // most):<{width}} {count:,}"
        for name, count in counts.items()
    )
