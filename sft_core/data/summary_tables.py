"""The tables of a `DataSummary`, as plain text, for the data report and the validation report."""

from collections.abc import Iterator, Sequence

from sft_core.store.data_summary import DataSummary

TextTable = tuple[str, Sequence[str], Sequence[Sequence[str]]]
"""A title, a header and rows. Each row begins with a name that a user chose."""


def summary_tables(data: DataSummary) -> Iterator[TextTable]:
    """Several narrow tables, which fit a phone's screen."""
    sources = data.sources
    rows = [(s.name, *_counts(s.rows, s.set_aside, s.holdout, s.train)) for s in sources]
    yield "Rows by source", ("Source", "Read", "Set aside", "Held out", "Trained on"), rows

    labels = sorted({label for source in sources for label in source.labels})
    if labels != ["none"]:
        rows = [(s.name, *_counts(*(s.labels.get(each, 0) for each in labels))) for s in sources]
        yield "Labels as read", ("Source", *map(label_title, labels)), rows

    trained = max(sum(source.trained_tokens for source in sources), 1)
    rows = [
        (s.name, f"{s.weight:g}", *_counts(s.seen, s.tokens), f"{s.trained_tokens / trained:.1%}")
        for s in sources
    ]
    yield "One epoch", ("Source", "Weight", "Rows", "Tokens", "Share of the loss"), rows

    if data.overlap:
        rows = [(o.name, *_counts(o.questions, o.in_data, o.in_training)) for o in data.overlap]
        yield "Overlap with the data", ("Set", "Questions", "Also in the data", "Trained on"), rows


def label_title(label: str) -> str:
    return "No label" if label == "none" else f"Label {label}"


def _counts(*counts: int) -> list[str]:
    return [f"{count:,}" for count in counts]
