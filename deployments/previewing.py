"""What `sft preview` prints."""

from collections import Counter
from itertools import islice
from typing import Any

from rich.console import Console
from rich.text import Text

from deployments.terminal import err, out, plain, print_json, say
from sft_core.base.errors import listing
from sft_core.commands.preview import Preview, Previewed
from sft_core.data.ledger import kind_of, place
from sft_core.text.display import CLOSE, OPEN, bars, stretches
from sft_core.text.encoding import Masked
from sft_core.text.tokenize import histogram

# The summary covers more rows than are shown, but stops here so that a large dataset is quick.
_SUMMARY_ROWS = 10_000


def print_json_lines(preview: Preview, rows: int | None) -> None:
    def as_json(sequence: Masked) -> dict[str, Any]:
        text = preview.tokenizer.decode(sequence.ids, skip_special_tokens=False)
        return {"text": text, "input_ids": sequence.ids, "labels": sequence.labels}

    for number, row in enumerate(islice(preview, rows), start=1):
        if row.rejected:
            print_json({"row": number, "rejected": row.rejected}, indent=None)
            continue
        *earlier, last = map(as_json, row.sequences)
        print_json({"row": number} | last | ({"earlier": earlier} if earlier else {}), indent=None)
    _print_unused_columns(preview, err)


def print_rows(preview: Preview, rows: int | None) -> None:
    summary, limit = _Summary(), None if rows is None else max(rows, _SUMMARY_ROWS)
    for row in islice(preview, limit):
        summary.add(row)
        if rows is None or summary.rows <= rows:
            _print_row(preview, row)
    summary.print(is_all=summary.rows != limit)
    _print_unused_columns(preview, out)


def _print_unused_columns(preview: Preview, console: Console) -> None:
    if unused := preview.unused_columns:
        say(f"Columns not used: {listing(unused)}", "yellow", console)


def _print_row(preview: Preview, row: Previewed) -> None:
    say(f"── {place(row.file, row.row, row.line)}", "bold")
    if row.rejected:
        say(f"Set aside: {row.rejected}\n", "red")
    for sequence in row.sequences:
        text, loss_mask = Text(), [label >= 0 for label in sequence.labels]
        for piece, trained in stretches(preview.tokenizer, sequence.ids, loss_mask):
            text += plain(f"{OPEN}{piece}{CLOSE}", "bold green") if trained else plain(piece)
        out.print(text + "\n", soft_wrap=True)


class _Summary:
    def __init__(self) -> None:
        self.rows = self._trained = 0
        self._lengths: Counter[int] = Counter()
        self._labels: Counter[int] = Counter()
        self._reasons: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, row: Previewed) -> None:
        self.rows += 1
        if row.rejected:
            self._reasons[reason := kind_of(row.rejected)] += 1
            example = f"{place(row.file, row.row, row.line)}: {row.rejected}"
            self._examples.setdefault(reason, example)
        elif row.label >= 0:
            self._labels[row.label] += 1
        for ids, spans in row.sequences:
            self._lengths[len(ids)] += 1
            self._trained += sum(end - start for start, end in spans)

    def print(self, is_all: bool) -> None:
        rejected = self._reasons.total()
        which = f"{'All' if is_all else 'The first'} {self.rows:,} rows"
        say(f"The loss falls on what is between {OPEN} and {CLOSE}.\n")
        say(f"{which}: {self.rows - rejected:,} usable, {rejected:,} set aside")
        for reason, count in self._reasons.most_common():
            say(f"  {count:,} {'row' if count == 1 else 'rows'}, as at {self._examples[reason]}")
        if labels := sorted(self._labels.items()):
            say("Classes: " + ", ".join(f"{count:,} of label {label}" for label, count in labels))
        if tokens := sum(length * count for length, count in self._lengths.items()):
            say(f"Tokens: {tokens:,}, of which {self._trained / tokens:.1%} are trained")
            say(f"Lengths: {min(self._lengths):,} to {max(self._lengths):,}")
            say(bars(histogram(self._lengths)))
