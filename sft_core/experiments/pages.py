"""The HTML pages of a comparison and of a sweep. Each is one file that needs nothing else."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from sft_core.evaluation.assessment import Assessment
from sft_core.evaluation.gate import METRIC_NAMES
from sft_core.evaluation.metrics import is_labelled
from sft_core.evaluation.report.changes import changes_of
from sft_core.evaluation.report.plots import BAD, GOOD, OURS, THEIRS, Plot, history_table, plot
from sft_core.evaluation.report.rendering import rendered
from sft_core.experiments import tables
from sft_core.experiments.past_run import PastRun
from sft_core.experiments.results import RunComparison, SweepResult
from sft_core.training.stats import history_of

_COLOURS = {"best": GOOD, "tied": OURS, "worse": THEIRS}
_WIDE = (5.4, 3.3)
_MOST_CURVES = 10


def comparison_page(found: RunComparison, runs: Sequence[PastRun], scored: Assessment) -> str:
    first, second = runs
    curves = {
        f"{it.name}, {n}": (it, c) for it, n, c in ((first, "first", BAD), (second, "second", OURS))
    }
    return rendered(
        "experiments/comparison.html",
        found=found,
        runs=runs,
        gated=next(each for each in found.differences if each.metric == found.metric),
        metric=METRIC_NAMES[found.metric],
        metrics=tables.difference_table(found.differences, first.name, second.name),
        differing=list(tables.change_tables(found)),
        plots=_loss_plots(curves),
        flips=tables.flips_in_words(found) if is_labelled(scored.scores) else "",
        changes=changes_of(scored.scores, scored.reference_scores["other model"], scored.table),
    )


def sweep_page(result: SweepResult, runs: Sequence[PastRun]) -> str:
    numbers = {each.id: count for count, each in enumerate(result.runs, start=1)}
    shown = sorted(runs, key=lambda run: run.record.id != result.best)[:_MOST_CURVES]
    shown.sort(key=lambda run: numbers[run.record.id])
    curves = {f"trial {numbers[it.record.id]}": (it, f"C{n}") for n, it in enumerate(shown)}
    return rendered(
        "experiments/sweep.html",
        result=result,
        best=numbers[result.best],
        found=tables.sweep_outcome(result),
        metric=METRIC_NAMES[result.metric],
        trials=tables.trial_table(result),
        plots=[
            plot("Each trial's result", lambda axes: _results(axes, result), _WIDE),
            *_loss_plots(curves),
        ],
    )


def _loss_plots(curves: Mapping[str, tuple[PastRun, str]]) -> list[Plot]:
    """A model that only a champion's folder still holds has no curve."""
    histories = {
        name: (history_table(history_of(trained.folder)), colour)
        for name, (run, colour) in curves.items()
        if (trained := run.trained)
    }

    def draw(axes: Axes) -> None:
        for name, (history, colour) in histories.items():
            for column, style in (("loss", "-"), ("eval_loss", "--")):
                if column in history:
                    points = history.dropna(subset=column)
                    label = name if column == "loss" else None
                    axes.plot(points.step, points[column], style, color=colour, label=label)
        has_both = any("eval_loss" in history for history, _ in histories.values())
        title = "Training loss" + ", and held out (dashed)" * has_both
        axes.set(title=title, xlabel="step", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.legend(ncols=1 + (len(histories) > 5))

    return [plot("The loss by step", draw, _WIDE)] if histories else []


def _results(axes: Axes, result: SweepResult) -> None:
    """Against the value that was tried, if that is one number, and else the trial's number."""
    (key, *others), name = result.runs[0].settings, result.metric
    values = [each.settings[key] for each in result.runs]
    if others or not all(type(value) in (int, float) for value in values):
        key, values = "trial", list(range(1, len(values) + 1))
    elif min(values) > 0 and max(values) / min(values) > 8:
        axes.set_xscale("log")
    for place, trial in zip(values, result.runs, strict=True):
        if found := trial.metrics:
            standing = tables.standing(result, trial)
            bounds = [found.get(name + end, found[name]) for end in ("_low", "_high")]
            axes.plot([place, place], bounds, color=_COLOURS[standing], linewidth=1)
            axes.plot(place, found[name], "o", color=_COLOURS[standing], label=standing)
    axes.axhline(result.reference[name], color=BAD, linestyle=":", label="base model")
    if len(values) <= _MOST_CURVES:
        axes.set_xticks(values, [f"{value:g}" for value in values])
        axes.minorticks_off()
    axes.set(title=f"{METRIC_NAMES[name].capitalize()} on the tuning groups", xlabel=key)
    handles = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    axes.legend(handles.values(), handles.keys())
