"""What `sft preview` prints."""

from collections import Counter
from itertools import islice
from typing import Any

from rich.console import Console
from rich.text import Text

from deployments.terminal import err, out, plain, print_json
from sft_core.base.errors import listing
from sft_core.commands.preview import Preview, Previewed
from sft_core.data.ledger import kind_of, place
from sft_core.text.display import CLOSE, OPEN, bars, stretches
from sft_core.text.encoding import Masked
from sft_core.text.tokenize import histogram

# The summary reads on past the rows that are shown, but not through a whole large dataset.
_SUMMARY_ROWS = 10_000


def print_lines(preview: Preview, rows: int | None) -> None:
    def as_json(sequence: Masked) -> dict[str, Any]:
        text = preview.tokenizer.decode(sequence.ids, skip_special_tokens=False)
        return {"text": text, "input_ids": sequence.ids, "labels": sequence.labels}

    for number, row in enumerate(islice(preview, rows), start=1):
        if row.rejected:
            print_json({"row": number, "rejected": row.rejected}, indent=None)
            continue
        *earlier, last = map(as_json, row.sequences)
        print_json(
            {"row": number, **last, **({"earlier": earlier} if earlier else {})}, indent=None
        )
    _print_unused(preview, err)


def print_rows(preview: Preview, rows: int | None) -> None:
    summary, limit = _Summary(), None if rows is None else max(rows, _SUMMARY_ROWS)
    for row in islice(preview, limit):
        summary.add(row)
        if rows is None or summary.rows <= rows:
            _print_row(preview, row)
    summary.print(is_all=summary.rows != limit)
    _print_unused(preview, out)


def _print_unused(preview: Preview, console: Console) -> None:
    if unused := preview.unused_columns:
        console.print(plain(f"Columns not used: {listing(unused)}", "yellow"), soft_wrap=True)


def _print_row(preview: Preview, row: Previewed) -> None:
    out.print(plain(f"── {place(row.file, row.row, row.line)}", "bold"), soft_wrap=True)
    if row.rejected:
        out.print(plain(f"Set aside: {row.rejected}\n", "red"), soft_wrap=True)
    for sequence in row.sequences:
        text = Text()
        for run, trained in stretches(
            preview.tokenizer, sequence.ids, [each >= 0 for each in sequence.labels]
        ):
            text += plain(f"{OPEN}{run}{CLOSE}", "bold green") if trained else plain(run)
        out.print(text + "\n", soft_wrap=True)


class _Summary:
    def __init__(self) -> None:
        self.rows = self._trained = 0
        self._lengths: Counter[int] = Counter()
        self._labels: Counter[int] = Counter()
        self._reasons: Counter[str] = Counter()
        self._first: dict[str, Previewed] = {}

    def add(self, row: Previewed) -> None:
        self.rows += 1
        if row.rejected:
            self._reasons[kind_of(row.rejected)] += 1
            self._first.setdefault(kind_of(row.rejected), row)
        elif row.label >= 0:
            self._labels[row.label] += 1
        for ids, spans in row.sequences:
            self._lengths[len(ids)] += 1
            self._trained += sum(end - start for start, end in spans)

    def print(self, is_all: bool) -> None:
        rejected = self._reasons.total()
        lines = [
            f"The loss falls on what is between {OPEN} and {CLOSE}.\n",
            f"{'All' if is_all else 'The first'} {self.rows:,} rows: "
            f"{self.rows - rejected:,} usable, {rejected:,} set aside",
        ]
        for reason, count in self._reasons.most_common():
            first = self._first[reason]
            lines.append(
                f"  {count:,} like {place(first.file, first.row, first.line)}: {first.rejected}"
            )
        if self._labels:
            counts = (
                f"{count:,} of label {label}" for label, count in sorted(self._labels.items())
            )
            lines.append(f"Classes: {', '.join(counts)}")
        if tokens := sum(length * count for length, count in self._lengths.items()):
            lines += [
                f"Tokens: {tokens:,}, of which {self._trained / tokens:.1%} are trained",
                f"Lengths: {min(self._lengths):,} to {max(self._lengths):,}",
                bars(histogram(self._lengths)),
            ]
        out.print(plain("\n".join(lines)), soft_wrap=True)
