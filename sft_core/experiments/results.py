"""What a comparison and a sweep find, as their `--json` gives it."""

from pathlib import Path
from typing import Any

from sft_core.base.frozen import Frozen
from sft_core.evaluation.paired import Difference
from sft_core.experiments.past_run import SettingChange
from sft_core.store.runs import Metrics


class Flip(Frozen):
    """A row on which one model is right and the other wrong."""

    file: str
    row: int
    label: int
    first: int
    second: int


class RunComparison(Frozen):
    first: str
    second: str
    conclusion: str
    better: str | None
    """The run that is clearly better in `metric`, if either is."""
    metric: str
    differences: tuple[Difference, ...]
    """`value` is the second run's, and `reference` the first's."""
    rows_of: str
    """The run whose held-out rows, sets and benchmarks were used."""
    rows: int
    groups: int
    left_out: int
    """Held-out rows that one of the models was trained on."""
    flipped: tuple[Flip, ...]
    settings: tuple[SettingChange, ...]
    data: tuple[SettingChange, ...]
    """The files and the base model, each with its two versions."""
    data_summary: tuple[str, ...]
    environment: tuple[SettingChange, ...]
    page: Path


class TrialResult(Frozen):
    id: str
    settings: dict[str, Any]
    metrics: Metrics
    """On the tuning groups. Empty if the trial failed."""
    tied_with_best: bool
    error: str | None


class SweepResult(Frozen):
    id: str
    recipe: str
    best: str
    runs: tuple[TrialResult, ...]
    metric: str
    groups: int
    reference: Metrics
    """Those of the best trial's base model."""
    beats_base: bool
    """Whether the best trial is clearly better than the base model."""
    command: str
    """What trains the best trial's settings for real."""
    page: Path
