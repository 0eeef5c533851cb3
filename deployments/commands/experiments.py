"""The commands that answer a question about runs and models. None moves a champion or uploads."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deployments.options import Assignments, Json, OfRun, RunId, takes_recipe

if TYPE_CHECKING:
    from sft_core.config.recipe import Request

app = typer.Typer()


@app.command("eval")
@takes_recipe
def evaluate(
    request: "Request",
    run: OfRun = None,
    base: Annotated[bool, typer.Option("--base", help="Score the base model instead.")] = False,
    on: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="A file, folder, URL, Hub dataset or named set."),
    ] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="The split of --on.")] = None,
    by: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Slice by a column. Repeatable.")
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Compare with base, champion, a tag or a run."),
    ] = None,
    unseen: Annotated[
        bool, typer.Option("--unseen", help="Leave out the rows that were trained on.")
    ] = False,
    rows: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write each row with its score, as .jsonl or .csv."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Score the champion on the held-out rows, or on any others."""
    from deployments import findings, terminal
    from sft_core.experiments.eval import EvalOptions, run_eval

    asked = EvalOptions(
        run=run,
        base=base,
        on=on,
        split=split,
        by=tuple(by or ()),
        against=against,
        unseen=unseen,
        rows=rows,
    )
    (terminal.print_json if as_json else findings.print_evaluation)(run_eval(request, asked))


@app.command()
def compare(
    first: Annotated[str, typer.Argument(metavar="RUN", help="The run to compare with.")],
    second: RunId,
    as_json: Json = False,
) -> None:
    """Show what differs between two runs, and which is better."""
    from deployments import findings, terminal
    from sft_core.experiments.compare import compare_runs

    (terminal.print_json if as_json else findings.print_comparison)(compare_runs(first, second))


@app.command()
@takes_recipe
def sweep(
    request: "Request",
    tries: Annotated[
        list[str],
        typer.Option("--try", metavar="KEY=LIST", help="A setting's values: a,b,c. Repeatable."),
    ],
    as_json: Json = False,
) -> None:
    """Train with each combination of settings, and pick the best."""
    from deployments import findings, terminal
    from deployments.foreground import sweep_here
    from sft_core.experiments.grid import parse_tries

    result = sweep_here(request, parse_tries(tries))
    (terminal.print_json if as_json else findings.print_sweep)(result)


@app.command()
def reproduce(run: RunId, assignments: Assignments = None, as_json: Json = False) -> None:
    """Train a run's model again, and compare the weights."""
    from deployments import findings, terminal
    from sft_core.config.recipe import parse_assignments
    from sft_core.experiments.reproduce import reproduce

    found = reproduce(run, parse_assignments(assignments or []))
    (terminal.print_json if as_json else findings.print_reproduction)(found)
