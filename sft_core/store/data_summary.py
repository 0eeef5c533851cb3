"""The figures on a run's data that its record keeps, so that a later run can say what changed."""

from sft_core.base.frozen import Frozen


class SourceSummary(Frozen):
    name: str
    """`data`, where the recipe has `data.path`."""
    version: str | None = None
    """A digest of its files' contents or commits."""
    weight: float = 1
    rows: int
    """Those that pass `where`, whether or not they can be used."""
    labels: dict[str, int]
    """The rows that could be read, by label, or under `none`."""
    set_aside: int = 0
    """Rows that could not be used, or were too long."""
    train: int = 0
    holdout: int = 0
    seen: int = 0
    """Its rows in one epoch, with each repeat. The tokens are those of one epoch too."""
    tokens: int = 0
    trained_tokens: int = 0


class Overlap(Frozen):
    """How many questions of a named set, or of the reasoning problems, the data has too."""

    name: str
    questions: int
    in_data: int
    in_training: int
    training_rows: int


class DataSummary(Frozen):
    sources: tuple[SourceSummary, ...]
    mean_tokens: float
    """The mean length of a row."""
    overlap: tuple[Overlap, ...] = ()
    changes: tuple[str, ...] = ()
    """How this differs from the data of the champion, in sentences. Empty if there is none."""
