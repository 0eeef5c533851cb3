"""The reports of `sft eval`, `compare`, `sweep` and `reproduce`.

Each has one for the terminal. A comparison and a sweep also have a page, with the same tables.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from sft_core.base.errors import file_listing
from sft_core.config.recipe import as_yaml
from sft_core.evaluation.evaluate import Assessment
from sft_core.evaluation.metric_tables import number, with_interval
from sft_core.evaluation.paired import Difference
from sft_core.evaluation.report import DATE
from sft_core.evaluation.row_lists import changed_rows
from sft_core.experiments.past_run import PastRun, SettingChange
from sft_core.experiments.results import (
    Conclusion,
    RunComparison,
    SweepResult,
    standing,
    sweep_outcome,
)
from sft_core.objectives import gate_metric
from sft_core.operations.run_report import chief_metrics
from sft_core.reports import html
from sft_core.reports.plots import BAD, GOOD, OURS, THEIRS, WIDE, LossCurve, Plot, loss_plot
from sft_core.reports.sections import (
    Bullets,
    CodeBlock,
    Commands,
    Footnote,
    Headline,
    KeyFigure,
    Paragraph,
    Plots,
    Section,
    SideBySide,
    Styled,
    Table,
    Titled,
    Verbatim,
    WithInterval,
    without_middle,
)
from sft_core.store.runs import is_bound
from sft_core.training.stats import losses_of
from sft_core.trust.findings import PROBE_NAMES

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from sft_core.experiments.eval import Evaluation
    from sft_core.experiments.reproduce import Reproduction

_SHOWN_FLIPS = 10
_MOST_CURVES = 10
_LONGEST_VALUE = 300
_COLOURS = {"best": GOOD, "tied": OURS, "worse": THEIRS}


def eval_report(found: "Evaluation") -> Iterator[Section]:
    if gate := found.gate:
        against = found.against or ""
        yield Paragraph(f"{found.model}, beside the {against}\n")
        yield chief_metrics(found.metrics, found.reference, found.slices, gate.metric, against)
        yield from map(Paragraph, (gate.reason, *found.findings))
        return
    yield Paragraph(f"{found.model}\non {file_listing(found.files) or 'the held-out rows'}\n")
    if found.against:
        yield _difference_table(found.differences, found.against, "this model")
        if probed := [name for name in found.metrics if name in PROBE_NAMES and not is_bound(name)]:
            rows = [
                (n, with_interval(n, found.reference), with_interval(n, found.metrics))
                for n in probed
            ]
            yield Table("Probes", ("Probe", found.against, "this model"), rows)
    else:
        names = [name for name in found.metrics if not is_bound(name)]
        own = [(name, with_interval(name, found.metrics)) for name in names]
        yield Table("Metrics", ("metric", "this model"), own)
    yield from _slice_tables(found)
    yield from map(Paragraph, found.findings)
    yield Paragraph(
        f"Scored {found.rows:,} rows, of which the model was trained on {found.trained_on:,}."
    )
    if found.reference_trained_on:
        yield Paragraph(f"The {found.against} was trained on {found.reference_trained_on:,}.")
    if found.trained_on or found.reference_trained_on:
        yield Paragraph(Styled("Those rows flatter a model. --unseen leaves them out.", "warning"))
    if found.left_out:
        reasons = "; ".join(f"{count:,} {why}" for why, count in found.left_out.items())
        yield Paragraph(f"Left out: {reasons}.")


def _slice_tables(found: "Evaluation") -> Iterator[Table]:
    wanted = dict.fromkeys((next(iter(found.metrics)), "auroc", "loss"))  # The chief one is first.
    names = [name for name in wanted if name in found.metrics]
    other = names[:1] if found.against else []
    for column in dict.fromkeys(each.column for each in found.slices):
        rows = [
            (
                Verbatim(each.value),
                f"{each.rows:,}",
                *(with_interval(name, each.metrics) for name in names),
                *(with_interval(name, each.reference) for name in other),
            )
            for each in found.slices
            if each.column == column
        ]
        header = (column or "all", "rows", *names, *(f"{found.against}: {n}" for n in other))
        yield Table("Slices", header, rows)


def comparison_report(found: RunComparison) -> Iterator[Section]:
    first, second = found.first[:8], found.second[:8]
    for table in _change_tables(found):
        yield table if table.rows else Paragraph(f"{table.title}: no difference.\n")
    if found.data_summary:
        yield Paragraph(" ".join(found.data_summary) + "\n")
    yield _difference_table(found.differences, first, second)
    if found.flipped:
        yield Paragraph(_flips_in_words(found))
        rows = [
            (f"{it.file}, row {it.row}", *map(str, (it.label, it.first, it.second)))
            for it in found.flipped[:_SHOWN_FLIPS]
        ]
        yield Table("Flipped rows", ("flipped", "label", first, second), rows)
    if found.left_out:
        yield Paragraph(
            f"{found.left_out:,} rows were left out, as one of the models was trained on them."
        )
    yield Paragraph(Styled(found.conclusion, bold=True))
    yield Paragraph(f"Page: {found.page}")


def comparison_page(
    found: RunComparison, conclusion: Conclusion, runs: Sequence[PastRun], scored: Assessment
) -> str:
    first, second = runs
    gated = next(each for each in found.differences if each.metric == found.metric)
    metric = gate_metric(found.metric).title
    headline = Headline(
        context=f"Run {first.name} and run {second.name}",
        title=conclusion.headline,
        reason=conclusion.finding[0].upper() + conclusion.finding[1:],
        figures=[
            KeyFigure(f"First: {first.name}", number(gated.reference), metric),
            KeyFigure(f"Second: {second.name}", number(gated.value), metric),
        ],
        tone="good" if found.better else "info",
    )
    curves = {f"{first.name}, first": (first, BAD), f"{second.name}, second": (second, OURS)}
    settings, data, environment = (
        table if table.rows else Titled(table.title, [Paragraph("No difference.")])
        for table in _change_tables(found)
    )
    data_summary = [Bullets(found.data_summary)] if found.data_summary else []
    rows = scored.held_out.judged
    can_flip = rows.objective.flips(rows.ours, rows.theirs) is not None
    sections: list[Section] = [
        headline,
        SideBySide(
            [_difference_table(found.differences, first.name, second.name)],
            [Plots(_loss_plots(curves)), settings, data, *data_summary, environment],
        ),
        Titled(
            "From the first run to the second",
            [Paragraph(_flips_in_words(found) if can_flip else "")],
        ),
        changed_rows(rows, scored.table),
        _comparison_footnote(found, runs),
    ]
    return html.render(f"{first.name} and {second.name}", sections)


def _comparison_footnote(found: RunComparison, runs: Sequence[PastRun]) -> Footnote:
    sentences = [
        f"Run {run.name} is of {run.record.line}, from {run.record.started.astimezone():{DATE}}."
        for run in runs
    ]
    sentences.append(f"The rows are those that run {found.rows_of[:8]} held out.")
    if found.left_out:
        sentences.append(
            f"{found.left_out:,} were left out, because one of the models was trained on them."
        )
    return Footnote(" ".join(sentences))


def _change_tables(found: RunComparison) -> Iterator[Table]:
    versions = (
        it.but(first=it.first and it.first[:8], second=it.second and it.second[:8])
        for it in found.data
    )
    changes = {"Settings": found.settings, "Data": versions, "Environment": found.environment}
    for title, each in changes.items():
        yield _change_table(title, each, found.first[:8], found.second[:8])


def _flips_in_words(found: RunComparison) -> str:
    gained = sum(each.second == each.label for each in found.flipped)
    return (
        f"Of {found.rows:,} rows, {gained:,} are right only for the second run, and "
        f"{len(found.flipped) - gained:,} only for the first."
    )


def sweep_report(result: SweepResult) -> Iterator[Section]:
    yield Paragraph("")
    yield _trial_table(result)
    for count, trial in enumerate(result.runs, start=1):
        if trial.error:
            yield Paragraph(Styled(f"Trial {count} failed: {trial.error.splitlines()[0]}", "bad"))
    yield Paragraph(Styled(sweep_outcome(result).reason, bold=True))
    yield Paragraph(f"Page, with plots: {result.page}")
    yield _command_to_train(result)


def sweep_artifact(result: SweepResult) -> list[Section]:
    """The report for the Prefect UI."""
    return [
        Paragraph(sweep_outcome(result).reason),
        _trial_table(result),
        _command_to_train(result),
        Paragraph(("With plots: ", Verbatim(result.page))),
    ]


def sweep_page(result: SweepResult, runs: Sequence[PastRun]) -> str:
    numbers = {each.id: count for count, each in enumerate(result.runs, start=1)}
    best, found, metric = numbers[result.best], sweep_outcome(result), result.metric
    sides = {f"Trial {best}": result.runs[best - 1].metrics, "Base model": result.reference}
    headline = Headline(
        context=f"{result.recipe} · a sweep of {len(result.runs)} trials",
        title=found.headline,
        reason=found.reason,
        figures=[
            KeyFigure(name, number(metrics[metric]), gate_metric(metric).title)
            for name, metrics in sides.items()
        ],
        tone="good" if found.outcome == "best" else "info" if result.beats_base else "warning",
    )
    shown = sorted(runs, key=lambda run: run.record.id != result.best)[:_MOST_CURVES]
    shown.sort(key=lambda run: numbers[run.record.id])
    curves = {f"trial {numbers[it.record.id]}": (it, f"C{n}") for n, it in enumerate(shown)}
    results = Plot("Each trial's result", partial(_draw_results, result), WIDE)
    sections: list[Section] = [
        headline,
        _command_to_train(result),
        _trial_table(result),
        Plots([results, *_loss_plots(curves)]),
        *(
            Titled(f"Why trial {numbers[trial.id]} failed", [CodeBlock(trial.error)])
            for trial in result.runs
            if trial.error
        ),
        Footnote(
            "The tuning groups were taken from the training side, and no trial saw the gate's "
            f"rows. The figure of trial {best} is a little too good, because the trial was picked "
            "for it. Intervals are 95%."
        ),
    ]
    return html.render(f"{result.recipe}: a sweep", sections)


def _command_to_train(result: SweepResult) -> Commands:
    return Commands({"To train it for real": result.command})


def _trial_table(result: SweepResult) -> Table:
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
    header = ("#", "standing", result.metric, *map(Verbatim, keys), *others, "run")
    return Table("Trials", header, rows, when_narrow="cards")


def _draw_results(result: SweepResult, axes: "Axes") -> None:
    """Against the value that was tried, if that is one number, and else the trial's number."""
    (key, *others), name = result.runs[0].settings, result.metric
    values = [each.settings[key] for each in result.runs]
    if others or not all(type(value) in (int, float) for value in values):
        key, values = "trial", list(range(1, len(values) + 1))
    elif min(values) > 0 and max(values) / min(values) > 8:
        axes.set_xscale("log")
    for place, trial in zip(values, result.runs, strict=True):
        if found := trial.metrics:
            label = standing(result, trial)
            bounds = [found.get(name + end, found[name]) for end in ("_low", "_high")]
            axes.plot([place, place], bounds, color=_COLOURS[label], linewidth=1)
            axes.plot(place, found[name], "o", color=_COLOURS[label], label=label)
    axes.axhline(result.reference[name], color=BAD, linestyle=":", label="base model")
    if len(values) <= _MOST_CURVES:
        axes.set_xticks(values, [f"{value:g}" for value in values])
        axes.minorticks_off()
    axes.set(title=f"{gate_metric(name).heading} on the tuning groups", xlabel=key)
    handles = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    axes.legend(handles.values(), handles.keys())


def reproduction_report(found: "Reproduction") -> Iterator[Section]:
    yield Paragraph("")
    for title, changes in (("Settings", found.settings), ("Environment", found.environment)):
        if changes:
            yield _change_table(title, changes, "then", "now")
    those = f"those of run {found.run[:8]}"
    if not (distance := found.distance):
        yield Paragraph(Styled(f"The weights are identical to {those}.", "good", bold=True))
        return
    yield Paragraph(Styled(f"The weights differ from {those}.", "warning", bold=True))
    yield Paragraph(f"{distance.differing:,} of {distance.tensors:,} tensors differ.")
    if distance.relative is not None:
        yield Paragraph(
            f"The difference is {distance.relative:.2g} times their norm, and at most "
            f"{distance.largest:.2g} in one weight."
        )
    yield Paragraph("The last training loss was {:.6g}, and is now {:.6g}.".format(*found.losses))
    if not found.same_tokens:
        yield Paragraph("The data steps now give other tokens to train on.")
    if found.altered:
        yield Paragraph("The run's stored files have been changed since it wrote them.")
    if not found.environment:
        yield Paragraph("Nothing that the run recorded of its software and hardware has changed.")


def _difference_table(found: Iterable[Difference], reference: str, model: str) -> Table:
    rows = [
        (
            Verbatim(it.metric) if "." in it.metric else it.metric,
            number(it.reference),
            number(it.value),
            it.in_words,
        )
        for it in found
    ]
    header = ("Metric", reference, model, WithInterval("Difference", "95% interval"))
    return Table("Metrics", header, rows, when_narrow="name-above")


def _change_table(title: str, found: Iterable[SettingChange], first: str, second: str) -> Table:
    rows = [(Verbatim(it.key), _value(it.first), _value(it.second)) for it in found]
    return Table(title, (title, first, second), rows)


def _value(value: object) -> Verbatim:
    return Verbatim("–" if value is None else without_middle(as_yaml(value), _LONGEST_VALUE))


def _loss_plots(runs: Mapping[str, tuple[PastRun, str]]) -> list[Plot]:
    """`runs` has each run with its colour, under its label. One whose model only a champion's
    folder still holds has no curve."""
    curves, title = [], "Training loss"
    for label, (run, colour) in runs.items():
        if trained := run.trained:
            training, held_out = losses_of(trained)
            curves.append(LossCurve(training, colour, label))
            if held_out:
                curves.append(LossCurve(held_out, colour, label=None, line="dashed"))
                title = "Training loss, and held out (dashed)"
    return [loss_plot(title, curves, WIDE)] if curves else []
