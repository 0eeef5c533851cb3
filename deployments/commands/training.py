"""The commands that start a run, or look at one."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deployments.options import Json, RunId, default_home, takes_recipe
from sft_core.base.errors import BadInput
from sft_core.config.steps import StepName

if TYPE_CHECKING:
    from sft_core.config.recipe import Request
    from sft_core.store.runs import RunRecord

app = typer.Typer()


@app.command()
def init(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Files, folders or URLs.")],
    out: Annotated[
        Path | None, typer.Option(metavar="RECIPE.yaml", help="By default, named after the data.")
    ] = None,
    plain: Annotated[bool, typer.Option("--plain", help="The rows have no label.")] = False,
    encoding: Annotated[str, typer.Option(help="The encoding of text files.")] = "utf-8",
    sheet: Annotated[str | None, typer.Option(help="The sheet to read, in a workbook.")] = None,
) -> None:
    """Look at data files, and write a recipe for them."""
    from deployments.terminal import say
    from sft_core.commands.init import write_recipe
    from sft_core.config.recipe import FILL_IN

    recipe = write_recipe(files, out, plain, encoding, sheet)
    say(text := recipe.read_text(encoding="utf-8"))
    first = f"Replace each {FILL_IN} in it, and then look" if FILL_IN in text else "Look"
    say(f"Wrote {recipe}. {first} at its rows: sft preview {shlex.quote(str(recipe))}", "bold")


@app.command()
@takes_recipe
def run(
    request: "Request",
    until: Annotated[StepName | None, typer.Option(help="Stop after this step.")] = None,
    as_json: Json = False,
) -> None:
    """Run the pipeline on this machine, and wait for it to finish."""
    from deployments.foreground import run_here

    _finish(run_here(request, until), as_json)


@app.command()
def resume(run: RunId, as_json: Json = False) -> None:
    """Continue a failed or killed run, on exactly the same data."""
    from deployments.foreground import resume_here

    _finish(resume_here(run), as_json)


@app.command()
@takes_recipe
def plan(request: "Request", as_json: Json = False) -> None:
    """Show which steps would run and why, and the memory needed."""
    from deployments import terminal
    from sft_core.pipeline.plan import plan
    from sft_core.pipeline.resolving import resolve_in
    from sft_core.training.memory_plan import describe

    home = default_home()
    planned = plan(home, resolve_in(home, request))
    terminal.print_json(planned) if as_json else terminal.print_plan(planned.steps)
    if planned.memory and not as_json:
        terminal.say(describe(planned.memory))


@app.command()
@takes_recipe
def preview(
    request: "Request",
    rows: Annotated[
        str | None, typer.Option(metavar="N|all", help="Rows to show: 3, or all with --json.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show rows as the model sees them, and which tokens are trained."""
    from deployments.previewing import print_json_lines, print_rows
    from sft_core.commands.preview import Preview
    from sft_core.pipeline.resolving import resolve_in

    rows = rows or ("all" if as_json else "3")
    if rows != "all" and not rows.isdecimal():
        raise BadInput(f"--rows takes a number or `all`, not {rows!r}.")
    show = print_json_lines if as_json else print_rows
    home = default_home()
    show(Preview(home, resolve_in(home, request)), None if rows == "all" else int(rows))


@app.command()
def runs(as_json: Json = False) -> None:
    """List the runs, newest first."""
    from deployments import terminal
    from sft_core.store.runs import all_runs

    (terminal.print_json if as_json else terminal.print_records)(all_runs(default_home()))


@app.command()
def show(run: RunId, as_json: Json = False) -> None:
    """Show a run's steps, metrics and outcome."""
    from deployments import terminal
    from sft_core.operations.run_status import notes_on
    from sft_core.store.runs import find_run

    record = find_run(home := default_home(), run)
    if as_json:
        terminal.print_json(record)
        return
    terminal.print_record(record)
    if notes := notes_on(home, record):
        terminal.say(notes, "bold")
    if record.error:
        terminal.say(record.error, "red")


def _finish(record: "RunRecord", as_json: bool) -> None:
    from deployments import terminal

    (terminal.print_json if as_json else terminal.print_record)(record)
    if record.error:
        terminal.print_error(record.error)
    raise typer.Exit(record.exit_status or 0)
