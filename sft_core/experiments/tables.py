"""The tables and sentences of an experiment, which its page and the terminal both show."""

from collections.abc import Iterable, Iterator

from sft_core.evaluation.gate import METRIC_NAMES
from sft_core.evaluation.paired import Difference
from sft_core.evaluation.report.tables import Table, UserText, number, with_interval
from sft_core.experiments.grid import as_yaml
from sft_core.experiments.past_run import SettingChange
from sft_core.experiments.results import RunComparison, SweepResult, TrialResult
from sft_core.store.sweeps import SweepOutcome
from sft_core.text.report import without_middle

_LONGEST_VALUE = 300


def difference_table(found: Iterable[Difference], reference: str, model: str) -> Table:
    rows = [
        (
            UserText(it.metric) if "." in it.metric else it.metric,
            number(it.reference),
            number(it.value),
            it.in_words,
        )
        for it in found
    ]
    return Table("Metrics", ("Metric", reference, model, "Difference (95% interval)"), rows)


def change_table(title: str, found: Iterable[SettingChange], first: str, second: str) -> Table:
    rows = [(UserText(it.key), _value(it.first), _value(it.second)) for it in found]
    return Table(title, (title, first, second), rows)


def change_tables(found: RunComparison) -> Iterator[Table]:
    versions = (
        it.but(first=it.first and it.first[:8], second=it.second and it.second[:8])
        for it in found.data
    )
    sections = {"Settings": found.settings, "Data": versions, "Environment": found.environment}
    for title, each in sections.items():
        yield change_table(title, each, found.first[:8], found.second[:8])


def flips_in_words(found: RunComparison) -> str:
    gained = sum(each.second == each.label for each in found.flipped)
    return (
        f"Of {found.rows:,} rows, {gained:,} are right only for the second run, and "
        f"{len(found.flipped) - gained:,} only for the first."
    )


def trial_table(result: SweepResult) -> Table:
    """What decides comes first, so that a narrow screen shows it."""
    others = [name for name in ("auroc", "loss") if name in result.reference]
    others = [name for name in others if name != result.metric]
    keys = list(result.runs[0].settings)
    rows = [
        (
            str(count),
            standing(result, each),
            with_interval(result.metric, each.metrics),
            *(_value(each.settings[key]) for key in keys),
            *(with_interval(name, each.metrics) for name in others),
            each.id[:8],
        )
        for count, each in enumerate(result.runs, start=1)
    ]
    gated, *rest = (with_interval(name, result.reference) for name in (result.metric, *others))
    rows.append(("", "base model", gated, *[""] * len(keys), *rest, ""))
    header = ("#", "standing", result.metric, *map(UserText, keys), *others, "run")
    return Table("Trials", header, rows)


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
    judged = f"{METRIC_NAMES[result.metric]}, on {result.groups:,} tuning groups"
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


def _value(value: object) -> UserText:
    return UserText("–" if value is None else without_middle(as_yaml(value), _LONGEST_VALUE))
