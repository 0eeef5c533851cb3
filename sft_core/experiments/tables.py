"""The tables and sentences of an experiment, which its page and the terminal both show."""

from collections.abc import Iterable, Iterator

from sft_core.evaluation.gate import METRIC_NAMES
from sft_core.evaluation.paired import Difference
from sft_core.evaluation.report.tables import Table, UserText, number, with_interval
from sft_core.experiments.grid import as_yaml
from sft_core.experiments.replay import Change
from sft_core.experiments.results import RunComparison, SweepResult, TrialResult
from sft_core.text.display import without_middle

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


def change_table(title: str, found: Iterable[Change], first: str, second: str) -> Table:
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
    metrics = list(dict.fromkeys((result.metric, "auroc", "loss")))
    metrics = [name for name in metrics if name in result.reference]
    keys = list(result.runs[0].settings)
    rows = [
        (
            str(count),
            each.id[:8],
            *(_value(each.settings[key]) for key in keys),
            *(with_interval(name, each.metrics) for name in metrics),
            standing(result, each),
        )
        for count, each in enumerate(result.runs, start=1)
    ]
    base = [with_interval(name, result.reference) for name in metrics]
    rows.append(("", "base model", *[""] * len(keys), *base, ""))
    return Table("Trials", ("#", "run", *map(UserText, keys), *metrics, "standing"), rows)


def standing(result: SweepResult, trial: TrialResult) -> str:
    if not trial.metrics:
        return "failed"
    return "best" if trial.id == result.best else "tied" if trial.tied_with_best else "worse"


def sweep_in_words(result: SweepResult) -> list[str]:
    numbered = list(enumerate(result.runs, start=1))
    best = next(count for count, each in numbered if each.id == result.best)
    tied = [str(count) for count, each in numbered if each.tied_with_best]
    metric = METRIC_NAMES[result.metric]
    sentences = [f"Trial {best} has the best {metric}, on {result.groups:,} tuning groups."]
    if tied:
        sentences.append(f"Trial{'s' * (len(tied) > 1)} {', '.join(tied)} cannot be told from it.")
    elif sum(bool(each.metrics) for each in result.runs) > 1:
        sentences.append("It is clearly better than each of the others.")
    if not result.beats_base:
        sentences.append("It is not clearly better than the base model.")
    return sentences


def _value(value: object) -> UserText:
    return UserText("–" if value is None else without_middle(as_yaml(value), _LONGEST_VALUE))
