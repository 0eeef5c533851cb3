"""What a comparison and a sweep find, as their `--json` gives it, and what follows from that."""

from pathlib import Path
from typing import Any, NamedTuple

from sft_core.base.frozen import Frozen
from sft_core.evaluation.paired import Difference
from sft_core.experiments.past_run import SettingChange
from sft_core.objectives import gate_metric
from sft_core.store.runs import Metrics
from sft_core.store.sweeps import SweepOutcome


class Flip(Frozen):
    """A row on which one model is right and the other wrong."""

    file: str
    row: int
    label: int
    first: int
    second: int


class Conclusion(NamedTuple):
    """Which of two runs is better, and why. `RunComparison` has it as one sentence."""

    headline: str
    finding: str

    def __str__(self) -> str:
        return f"{self.headline}: {self.finding}"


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


def standing(result: SweepResult, trial: TrialResult) -> str:
    if not trial.metrics:
        return "failed"
    if trial.id != result.best:
        return "tied" if trial.tied_with_best else "worse"
    return "tied" if any(each.tied_with_best for each in result.runs) else "best"


def sweep_outcome(result: SweepResult) -> SweepOutcome:
    """A trial is called the best only if it clearly beats each other one, and the base model."""
    numbers = {each.id: count for count, each in enumerate(result.runs, start=1)}
    best = numbers[result.best]
    tied = [str(numbers[each.id]) for each in result.runs if standing(result, each) == "tied"]
    judged = f"{gate_metric(result.metric).title}, on {result.groups:,} tuning groups"
    if tied:
        trials = f"Trials {', '.join(tied[:-1])} and {tied[-1]}"
        reason = f"{trials} cannot be told apart in {judged}. Trial {best} is picked from the tie."
        found = SweepOutcome(outcome="tie", headline=f"{trials} are tied", reason=reason)
    elif sum(bool(each.metrics) for each in result.runs) > 1:
        reason = f"Trial {best} is clearly better than each of the others in {judged}."
        found = SweepOutcome(outcome="best", headline=f"Trial {best} is the best", reason=reason)
    else:
        reason = f"Trial {best} has no other to be compared with. It was judged by {judged}."
        found = SweepOutcome(
            outcome="alone", headline=f"Only trial {best} has a model", reason=reason
        )
    if result.beats_base:
        return found
    return SweepOutcome(
        outcome="no-gain",
        headline="No trial clearly beats the base model",
        reason=f"{reason} It is not clearly better than the base model.",
    )
