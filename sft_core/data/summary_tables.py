"""The tables of a `DataSummary`, as plain text, for the data report and the validation report."""

from collections.abc import Iterator, Mapping, Sequence

from sft_core.store.data_summary import DataSummary

TextTable = tuple[str, Sequence[str], Sequence[Sequence[str]]]
"""A title, a header and rows. Each row begins with a name that a user chose."""


def summary_tables(data: DataSummary) -> Iterator[TextTable]:
    trained = max(sum(each.trained_tokens for each in data.sources), 1)
    header = (
        "Source", "Weight", "Rows", "Labels", "Set aside", "Held out", "Trained on",
        "Rows in an epoch", "Tokens in an epoch", "Share of the loss",
    )  # fmt: skip
    sources = [
        (
            *(each.name, f"{each.weight:g}", f"{each.rows:,}", labels_in_words(each.labels)),
            *_counts(each.set_aside, each.holdout, each.train, each.seen, each.tokens),
            f"{each.trained_tokens / trained:.1%}",
        )
        for each in data.sources
    ]
    yield "Sources", header, sources
    overlaps = [
        (each.name, *_counts(each.questions, each.in_data, each.in_training, each.training_rows))
        for each in data.overlap
    ]
    if overlaps:
        columns = ("Set", "Questions", "Also in the data", "Trained on", "Training rows with them")
        yield "Overlap with what the model is measured on", columns, overlaps


def labels_in_words(labels: Mapping[str, int]) -> str:
    shown = (f"{label}: {count:,}" for label, count in sorted(labels.items()) if label != "none")
    return "; ".join(shown) or "none"


def _counts(*counts: int) -> list[str]:
    return [f"{count:,}" for count in counts]
