"""What the validate step found. It is stored with the run, for publishing and `sft promote`."""

from pathlib import Path
from typing import Self

import pandas as pd
from pydantic import Field

from sft_core.base.frozen import Document, Frozen
from sft_core.model.spec import Numerics
from sft_core.store.models import Model
from sft_core.store.runs import VALIDATION as VALIDATION
from sft_core.store.runs import Decision, Metrics, Slice
from sft_core.store.trust import Trust
from sft_core.text.token_rows import TokenRows

_REFERENCE_ROWS = 4


class ReferenceLoss(Frozen):
    ids: list[list[int]]
    targets: list[list[int]]
    """For each of the row's sequences."""
    loss: float


class ReferenceLosses(Document):
    """The candidate's losses on a few held-out rows, which its export must reproduce."""

    numerics: Numerics
    rows: tuple[ReferenceLoss, ...]

    @classmethod
    def of(cls, numerics: Numerics, scores: pd.DataFrame, tokens: Path) -> Self:
        rows, chosen = TokenRows(tokens), []
        place = {identity: index for index, identity in enumerate(rows.examples["id"].tolist())}
        for identity, loss in scores.loss[:_REFERENCE_ROWS].items():
            sequences = rows.sequences(place[identity])
            ids = [each.ids.tolist() for each in sequences]
            targets = [each.targets.tolist() for each in sequences]
            chosen.append(ReferenceLoss(ids=ids, targets=targets, loss=loss))
        return cls(numerics=numerics, rows=tuple(chosen))


class Validation(Document):
    candidate: Model
    against: str | None
    """The champion's id, or None for the base model."""
    decision: Decision
    metrics: Metrics
    reference: Metrics
    slices: tuple[Slice, ...] = ()
    witnesses: ReferenceLosses | None = None
    """The reference losses, under the name with which they were released."""
    report: Path | None = None
    champions_trust: Trust | None = Field(default=None, exclude_if=lambda trust: trust is None)
    """For the champion, if it had none, or one for other settings."""
    falls_back: bool = Field(default=False, exclude_if=lambda falls_back: not falls_back)
    """Whether the candidate is a refused increment, and the run should now train in full."""
