"""The held-out rows on which the candidate gained most, and lost most."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from sft_core.data.example import Example, with_think_tags
from sft_core.data.tables import Row, read_rows
from sft_core.evaluation.metrics import is_labelled
from sft_core.evaluation.metrics.accuracy import correct
from sft_core.evaluation.metrics.calibration import probabilities
from sft_core.text.report import without_middle

_SHOWN, _READ = 5, 200


class ChangedRow(NamedTuple):
    summary: str
    text: str


def changes_of(
    ours: pd.DataFrame, theirs: pd.DataFrame, table: Path
) -> dict[str, list[ChangedRow]]:
    """The better and the worse rows, by heading. A labelled row counts if its verdict changed."""
    now, before = _quality(ours), _quality(theirs)
    gain = (now - before).sort_values(kind="stable")
    sign = correct(ours) - correct(theirs) if is_labelled(ours) else gain
    sides = {
        "better": gain[sign.loc[gain.index] > 0][::-1],
        "worse": gain[sign.loc[gain.index] < 0],
    }
    shown = {f"Rows that got {n}: {len(s):,}": s.index[:_READ].tolist() for n, s in sides.items()}
    wanted = set().union(*shown.values())
    rows = {row.id: row for row in read_rows(table) if row.id in wanted}

    def change(row: Row) -> ChangedRow:
        what = f"probability of the true label ({row.label})" if row.label >= 0 else "loss per byte"
        span = f"{abs(before.loc[row.id]):.3f} → {abs(now.loc[row.id]):.3f}"
        return ChangedRow(f"Row {row.row:,}: {what} {span}", _text(row))

    def distinct(ids: list[int]) -> list[ChangedRow]:
        """Held-out samples may repeat."""
        by_text: dict[str, ChangedRow] = {}
        for each in (change(rows[row_id]) for row_id in ids):
            by_text.setdefault(each.text, each)
        return list(by_text.values())[:_SHOWN]

    return {title: distinct(ids) for title, ids in shown.items()}


def _quality(scores: pd.DataFrame) -> pd.Series:
    if not is_labelled(scores):
        return -scores.loss / scores.bytes
    pairs = zip(scores.choices, scores.label, strict=True)
    return pd.Series([probabilities(choices)[label] for choices, label in pairs], scores.index)


def _text(row: Row) -> str:
    example = Example.model_validate_json(row.body)
    parts = [
        *example.fields.items(),
        *((each["role"], each["content"]) for each in map(with_think_tags, example.messages)),
    ]
    return "\n\n".join(f"{name}: {without_middle(str(text), 600)}" for name, text in parts)
