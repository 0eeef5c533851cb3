"""What `sft eval`, `compare`, `sweep` and `reproduce` print."""

from typing import TYPE_CHECKING

from deployments.terminal import plain, print_metrics, print_table, say
from sft_core.base.errors import file_listing
from sft_core.evaluation.report.tables import Table, with_interval
from sft_core.experiments import tables
from sft_core.store.runs import is_bound

if TYPE_CHECKING:
    from sft_core.experiments.eval import Evaluation
    from sft_core.experiments.reproduce import Reproduction
    from sft_core.experiments.results import RunComparison, SweepResult

_SHOWN_FLIPS = 10


def print_evaluation(found: "Evaluation") -> None:
    if found.gate:
        say(f"{found.model}, beside the {found.against}\n")
        print_metrics(found, found.gate.metric, found.against or "")
        say(found.gate.reason)
        return
    say(f"{found.model}\non {file_listing(found.files) or 'the held-out rows'}\n")
    if found.against:
        _print(tables.difference_table(found.differences, found.against, "this model"))
    else:
        names = [name for name in found.metrics if not is_bound(name)]
        rows = [(name, with_interval(name, found.metrics)) for name in names]
        print_table(("metric", "this model"), rows)
    _print_slices(found)
    say(f"Scored {found.rows:,} rows, of which the model was trained on {found.trained_on:,}.")
    if found.reference_trained_on:
        say(f"The {found.against} was trained on {found.reference_trained_on:,}.")
    if found.trained_on or found.reference_trained_on:
        say("Those rows flatter a model. --unseen leaves them out.", "yellow")
    if found.left_out:
        say(f"Left out: {'; '.join(f'{n:,} {why}' for why, n in found.left_out.items())}.")


def print_comparison(found: "RunComparison") -> None:
    for table in tables.change_tables(found):
        _print(table) if table.rows else say(f"{table.title}: no difference.\n")
    if found.data_summary:
        say(" ".join(found.data_summary) + "\n")
    _print(tables.difference_table(found.differences, found.first[:8], found.second[:8]))
    if found.flipped:
        say(tables.flips_in_words(found))
        rows = [
            (f"{it.file}, row {it.row}", *map(str, (it.label, it.first, it.second)))
            for it in found.flipped[:_SHOWN_FLIPS]
        ]
        _print(Table("", ("flipped", "label", found.first[:8], found.second[:8]), rows))
    if found.left_out:
        say(f"{found.left_out:,} rows were left out, as one of the models was trained on them.")
    say(found.conclusion, "bold")
    say(f"Page: {found.page}")


def print_sweep(result: "SweepResult") -> None:
    say("")
    _print(tables.trial_table(result))
    for number, each in enumerate(result.runs, start=1):
        if each.error:
            say(f"Trial {number} failed: {each.error.splitlines()[0]}", "red")
    say(tables.sweep_outcome(result).reason, "bold")
    say(f"Page, with plots: {result.page}")
    say(f"To train it for real: {result.command}")


def print_reproduction(found: "Reproduction") -> None:
    say("")
    for title, changes in (("Settings", found.settings), ("Environment", found.environment)):
        if changes:
            _print(tables.change_table(title, changes, "then", "now"))
    if not (distance := found.distance):
        say(f"The weights are identical to those of run {found.run[:8]}.", "bold green")
        return
    say(f"The weights differ from those of run {found.run[:8]}.", "bold yellow")
    say(f"{distance.differing:,} of {distance.tensors:,} tensors differ.")
    if distance.relative is not None:
        say(
            f"The difference is {distance.relative:.2g} times their norm, and at most "
            f"{distance.largest:.2g} in one weight."
        )
    say("The last training loss was {:.6g}, and is now {:.6g}.".format(*found.losses))
    if not found.same_tokens:
        say("The data steps now give other tokens to train on.")
    if found.altered:
        say("The run's stored files have been changed since it wrote them.")
    if not found.environment:
        say("Nothing that the run recorded of its software and hardware has changed.")


def _print_slices(found: "Evaluation") -> None:
    for column in dict.fromkeys(each.column for each in found.slices):
        own = [each for each in found.slices if each.column == column]
        names = [name for name in ("accuracy", "auroc", "loss") if name in found.metrics]
        other = names[:1] if found.against else []
        rows = [
            (
                each.value,
                f"{each.rows:,}",
                *(with_interval(name, each.metrics) for name in names),
                *(with_interval(name, each.reference) for name in other),
            )
            for each in own
        ]
        header = (column or "all", "rows", *names, *(f"{found.against}: {n}" for n in other))
        _print(Table("", header, rows))


def _print(table: Table) -> None:
    print_table(list(map(plain, table.header)), [list(map(plain, row)) for row in table.rows])
