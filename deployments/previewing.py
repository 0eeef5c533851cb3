"""What `sft preview` prints."""

from collections import Counter
from itertools import islice
from typing import Any

from rich.console import Console

from deployments.terminal import err, out, print_json, print_table, say, show
from sft_core.base.errors import excerpt, listing
from sft_core.commands.preview import Preview, Previewed
from sft_core.data.row_stats import kind_of, place
from sft_core.reports.sections import Paragraph, Styled, Tone
from sft_core.text.encoding import Masked
from sft_core.text.report import CLOSE, OPEN, bars, stretches
from sft_core.text.steps import histogram

# The summary covers more rows than are shown, but stops here so that a large dataset is quick.
_SUMMARY_ROWS = 10_000
_STEP_LABELS: dict[int | None, tuple[str, Tone]] = {
    1: ("right", "good"),
    0: ("wrong", "bad"),
    None: ("not trained", "faint"),
}


def print_json_lines(preview: Preview, rows: int | None) -> None:
    def as_json(row: Previewed, sequence: Masked) -> dict[str, Any]:
        text = preview.tokenizer_of(row).decode(sequence.ids, skip_special_tokens=False)
        return {"text": text, "input_ids": sequence.ids, "labels": sequence.labels}

    def of_answer(row: Previewed, sequences: tuple[Masked, ...]) -> dict[str, Any]:
        *earlier, last = (as_json(row, sequence) for sequence in sequences)
        return last | ({"earlier": earlier} if earlier else {})

    every_row = ((source, row) for source in preview.sources for row in preview.rows_of(source))
    set_aside = []
    for number, (source, row) in enumerate(islice(every_row, rows), start=1):
        line: dict[str, Any] = {"row": number}
        line |= {"source": source.name} if source.section else {}
        line |= {"prompt_for": row.asked.generator.name} if row.asked else {}
        if row.rejected:
            print_json(line | {"rejected": row.rejected}, indent=None)
            set_aside.append(f"row {number}: {row.rejected}")
            continue
        line |= {"messages": row.messages} if row.messages else of_answer(row, row.sequences)
        if row.rejected_answer:
            line["rejected_answer"] = of_answer(row, row.rejected_answer)
        if row.steps:
            line["steps"] = [{"text": text, "label": label} for text, label in row.steps]
        if row.alternatives:
            line["alternatives"] = [as_json(row, sequence) for sequence in row.alternatives]
        print_json(line, indent=None)
    _print_unused_columns(preview, err)
    if set_aside:
        say(f"Rows left out: {len(set_aside):,}. The first is {set_aside[0]}", "yellow", err)


def print_rows(preview: Preview, rows: int | None) -> None:
    """Print that many rows of each source, and then a summary of each."""
    limit = None if rows is None else max(rows, _SUMMARY_ROWS)
    summaries = {source.name: _Summary(limit) for source in preview.sources}
    for source, summary in zip(preview.sources, summaries.values(), strict=True):
        for row in islice(preview.rows_of(source), limit):
            summary.add(row)
            if rows is None or summary.rows <= rows:
                _print_row(preview, row, f"{source.name}: " if source.section else "")
    if not all(summary.are_prompts for summary in summaries.values()):
        say(f"The loss falls on what is between {OPEN} and {CLOSE}.\n")
    for name, summary in summaries.items():
        if preview.recipe.data.sources:
            say(f"── {name}", "bold")
        summary.print()
    if preview.recipe.data.sources:
        _print_mix(preview, summaries)
    _print_unused_columns(preview, out)


def _print_mix(preview: Preview, summaries: dict[str, "_Summary"]) -> None:
    sources = preview.recipe.data.sources
    trained = {
        name: summary.trained_tokens(sources[name].weight, sources[name].max_rows)
        for name, summary in summaries.items()
    }
    total = None if None in trained.values() else sum(filter(None, trained.values()))
    rows = [
        (
            name,
            f"{sources[name].weight:g}",
            f"{summary.rows:,}" + "+" * (not summary.is_all),
            f"{summary.rows - summary.usable:,}",
            "; ".join(f"{label}: {n:,}" for label, n in sorted(summary.labels.items())) or "none",
            f"{summary.tokens:,}",
            f"{(trained[name] or 0) / total:.1%}" if total else "?",
        )
        for name, summary in summaries.items()
    ]
    say("")
    print_table(("source", "weight", "rows", "left out", "labels", "tokens", "of the loss"), rows)
    if total is None:
        say("For each source's share of the loss, add --rows all, or see a run's data report.")
    else:
        say("The shares of the loss are those before the split and any balancing.")


def _print_unused_columns(preview: Preview, console: Console) -> None:
    for source in preview.sources:
        if unused := preview.unused_columns(source):
            of = f" of {source.name}" if source.section else ""
            say(f"Columns{of} not used: {listing(unused)}", "yellow", console)


def _print_row(preview: Preview, row: Previewed, source: str) -> None:
    asked = f", as the prompt for {row.asked.generator.name}" if row.asked else ""
    say(f"── {source}{place(row.file, row.row, row.line)}{asked}", "bold")
    if row.rejected:
        say(f"Set aside: {row.rejected}\n", "red")
    for turn in row.messages:
        say(f"{turn['role']}: {turn['content']}\n")
    for sequence in (*row.sequences, *row.rejected_answer):
        if row.rejected_answer and sequence is row.rejected_answer[0]:
            say("is preferred to", "bold")
        loss_mask = [label >= 0 for label in sequence.labels]
        spans = (
            Styled(f"{OPEN}{piece}{CLOSE}", "good", bold=True) if trained else piece
            for piece, trained in stretches(preview.tokenizer_of(row), sequence.ids, loss_mask)
        )
        show([Paragraph((*spans, "\n"))])
    for number, (text, label) in enumerate(row.steps, start=1):
        word, tone = _STEP_LABELS[label]
        show([Paragraph((Styled(f"{number:>3} {word:<11}", tone), f" {excerpt(text, 80)}"))])
    if count := len(row.alternatives):
        say(f"Other rated steps that are trained too: {count} (--json has them)")
    if row.steps:
        say("")


class _Summary:
    def __init__(self, limit: int | None) -> None:
        self._limit, self._prompts = limit, 0
        self._steps: Counter[int | None] = Counter()
        self.rows = self.usable = self.tokens = self._trained = 0
        self.labels: Counter[str] = Counter()
        self._lengths: Counter[int] = Counter()
        self._reasons: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    @property
    def is_all(self) -> bool:
        return self.rows != self._limit

    @property
    def are_prompts(self) -> bool:
        return 0 < self._prompts == self.usable

    def add(self, row: Previewed) -> None:
        self.rows += 1
        self._prompts += row.asked is not None
        self._steps.update(label for _, label in row.steps)
        self.usable += not row.rejected
        if row.rejected:
            self._reasons[reason := kind_of(row.rejected)] += 1
            example = f"{place(row.file, row.row, row.line)}: {row.rejected}"
            self._examples.setdefault(reason, example)
        elif row.label >= 0:
            self.labels[str(row.label)] += 1
        for ids, spans in (*row.sequences, *row.rejected_answer, *row.alternatives):
            self._lengths[len(ids)] += 1
            self.tokens += len(ids)
            self._trained += sum(end - start for start, end in set(spans))

    def trained_tokens(self, weight: float, max_rows: int | None) -> float | None:
        """About how many an epoch has, or None if that depends on rows that were not read."""
        if self.are_prompts:
            return None
        if max_rows and max_rows <= self.usable:
            return weight * self._trained * max_rows / self.usable
        return weight * self._trained if self.is_all else None

    def print(self) -> None:
        which = f"{'All' if self.is_all else 'The first'} {self.rows:,}"
        what = "prompts" if self.are_prompts else "rows"
        say(f"{which} {what}: {self.usable:,} usable, {self.rows - self.usable:,} set aside")
        for reason, count in self._reasons.most_common():
            say(f"  {count:,} {'row' if count == 1 else 'rows'}, as at {self._examples[reason]}")
        if labels := sorted(self.labels.items(), key=lambda each: int(each[0])):
            say("Classes: " + ", ".join(f"{count:,} of label {label}" for label, count in labels))
        if self._steps:
            counts = (f"{self._steps[it]:,} {word}" for it, (word, _) in _STEP_LABELS.items())
            say(f"Steps: {', '.join(counts)}")
        if 0 < self._prompts < self.usable:
            say(f"{self._prompts:,} have no critique that is kept, and are shown as prompts.")
        if self.are_prompts:
            if self._lengths:  # A chat API's tokenizer is not known.
                say(f"Lengths: {min(self._lengths):,} to {max(self._lengths):,}")
            say("No sample has made a row yet. `sft run --until grade` samples and grades.")
        elif self.tokens:
            say(f"Tokens: {self.tokens:,}, of which {self._trained / self.tokens:.1%} are trained")
            say(f"Lengths: {min(self._lengths):,} to {max(self._lengths):,}")
            say(bars(histogram(self._lengths)))
