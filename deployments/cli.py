"""The `sft` command. Each subcommand imports what it needs, so that `--help` is instant."""

import os
import shlex
import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from sft_core.errors import BadInput, Failure

if TYPE_CHECKING:
    from sft_core.recipe import Request

app = typer.Typer(
    help="Supervised fine-tuning as a cached, retryable pipeline.",
    epilog="Exit status: 0 done, 1 a step failed, 2 bad settings or data, 3 not promoted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Step = StrEnum("Step", "download balance template tokenize train validate publish")

RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="cot-verify, chat, quirky, or a YAML file.")
]
Demo = Annotated[bool, typer.Option("--demo", help="The recipe's small size, for a CPU.")]
Model = Annotated[str | None, typer.Option(metavar="NAME", help="Another base model.")]
Data = Annotated[
    list[str] | None, typer.Option(metavar="PATH_OR_ID", help="Other data. May be repeated.")
]
RepoId = Annotated[str | None, typer.Option(metavar="ID", help="The Hub repository to publish to.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. VALUE is YAML."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


def _request(
    recipe: str,
    demo: bool,
    model: str | None,
    data: list[str] | None,
    repo_id: str | None,
    assignments: list[str] | None,
) -> "Request":
    from deployments.terminal import show_progress
    from sft_core.recipe import Request, parse_assignments

    show_progress()
    return Request(
        recipe=recipe,
        demo=demo,
        model=model,
        data=data[0] if data and len(data) == 1 else data or None,
        repo_id=repo_id,
        overrides=parse_assignments(assignments or []),
    )


@app.command()
def run(
    recipe: RecipeName,
    demo: Demo = False,
    model: Model = None,
    data: Data = None,
    repo_id: RepoId = None,
    assignments: Assignments = None,
    until: Annotated[Step | None, typer.Option(help="Stop after this step.")] = None,
    as_json: Json = False,
) -> None:
    """Run the pipeline here, and wait for it."""
    from deployments import terminal
    from deployments.running import run_here

    record = run_here(
        _request(recipe, demo, model, data, repo_id, assignments), until and until.value
    )
    if as_json:
        terminal.print_json(record.model_dump(mode="json"))
    else:
        terminal.print_record(record)
    if record.error:
        terminal.print_error(record.error)
    raise typer.Exit(record.exit_status or 0)


@app.command()
def plan(
    recipe: RecipeName,
    demo: Demo = False,
    model: Model = None,
    data: Data = None,
    repo_id: RepoId = None,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Say which steps would run, and why."""
    from deployments import terminal
    from sft_core.plan import plan
    from sft_core.recipe import resolve
    from sft_core.store.home import Home

    resolved = resolve(_request(recipe, demo, model, data, repo_id, assignments))
    steps = plan(Home.default(), resolved)
    if as_json:
        planned = [step.model_dump() for step in steps]
        terminal.print_json({"recipe": resolved.recipe.name, "steps": planned})
    else:
        terminal.print_plan(steps)


@app.command()
def preview(
    recipe: RecipeName,
    demo: Demo = False,
    model: Model = None,
    data: Data = None,
    repo_id: RepoId = None,
    assignments: Assignments = None,
    rows: Annotated[
        str | None, typer.Option(metavar="N|all", help="How many. By default 3; with --json, all.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show rows as the model sees them, and which tokens are trained."""
    from deployments.previewing import print_lines, print_rows
    from sft_core.preview import Preview
    from sft_core.recipe import resolve
    from sft_core.store.home import Home

    rows = rows or ("all" if as_json else "3")
    if rows != "all" and not rows.isdecimal():
        raise BadInput(f"--rows takes a number or `all`, not {rows!r}.")
    resolved = resolve(_request(recipe, demo, model, data, repo_id, assignments))
    show = print_lines if as_json else print_rows
    show(Preview(Home.default(), resolved.recipe), None if rows == "all" else int(rows))


@app.command()
def serve(
    recipes: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RECIPE...]", help="By default, all built-in ones."),
    ] = None,
    demo: Demo = False,
    port: Annotated[int, typer.Option(min=1, max=65535, help="On 127.0.0.1.")] = 4200,
) -> None:
    """Run a Prefect server with its UI, and serve each recipe on its schedule."""
    from deployments.server import SERVING
    from sft_core.store.home import Home

    home = Home.default()
    if home.is_locked(SERVING):
        raise BadInput(f"`sft serve` is already running for {home.root}. `sft env` says where.")
    with home.lock(SERVING, "serving"):
        from deployments.serving import serve

        serve(home, recipes or [], demo, port)


@app.command()
def env() -> None:
    """Print the `export` lines that point `prefect` at the server of `sft serve`."""
    from deployments.server import await_served
    from sft_core.store.home import Home

    for name, value in await_served(Home.default()).environment.items():
        print(f"export {name}={shlex.quote(value)}")


@app.command()
def runs(as_json: Json = False) -> None:
    """List the runs, newest first."""
    from deployments import terminal
    from sft_core.store.home import Home
    from sft_core.store.runs import all_runs

    records = all_runs(Home.default())
    if as_json:
        terminal.print_json([record.model_dump(mode="json") for record in records])
    else:
        terminal.print_records(records)


@app.command()
def show(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's id, or the start of it.")],
    as_json: Json = False,
) -> None:
    """Show one run."""
    from deployments import terminal
    from sft_core.store.home import Home
    from sft_core.store.runs import find_run

    record = find_run(Home.default(), run)
    if as_json:
        terminal.print_json(record.model_dump(mode="json"))
    else:
        terminal.print_record(record)
        if record.error:
            terminal.out.print(terminal.plain(record.error, "red"), soft_wrap=True)


def main() -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for quiet in ("HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        os.environ.setdefault(quiet, "1")
    try:
        app()
    except Failure as failure:
        from deployments.terminal import print_error

        print_error(str(failure))
        sys.exit(failure.exit_status)
