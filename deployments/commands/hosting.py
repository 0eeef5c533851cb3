"""The commands that serve, monitor and maintain a host."""

import shlex
from typing import Annotated

import typer

from deployments.options import Assignments, Demo, Json, OtherModel, default_home, request_of
from sft_core.base.errors import BadInput

app = typer.Typer()

Recipes = Annotated[
    list[str] | None, typer.Argument(metavar="[RECIPE...]", help="By default, all built-in ones.")
]


@app.command()
def serve(
    recipes: Recipes = None,
    demo: Demo = False,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port, on 127.0.0.1.")] = 4200,
) -> None:
    """Run a Prefect server, its UI, and each recipe on schedule."""
    from deployments.prefect_server import serve

    serve(default_home(), recipes or [], demo, port)


@app.command()
def env() -> None:
    """Print `export` lines that connect `prefect` to `sft serve`."""
    from deployments.prefect_server import await_served

    for name, value in await_served(default_home()).environment.items():
        print(f"export {name}={shlex.quote(value)}")


@app.command()
def deploy(
    pool: Annotated[str, typer.Option(metavar="NAME", help="A work pool of your Prefect server.")],
    recipes: Recipes = None,
    demo: Demo = False,
) -> None:
    """Create the recipes' deployments on a Prefect work pool."""
    from deployments import terminal
    from deployments.deploy import deploy

    names = deploy(default_home(), recipes or [], demo, pool)
    terminal.say(
        f"Deployed {', '.join(names)}. On a host that has sft, and SFT_HOME at the same path:\n\n"
        f"    prefect worker start --pool {shlex.quote(pool)}"
    )


@app.command()
def status(as_json: Json = False) -> None:
    """Show each recipe's champion, last run and next run.

    Exits with 1 if a recipe's last run failed or has stalled, or a night is overdue or was lost.
    """
    from deployments import terminal
    from deployments.schedule_sync import refresh_schedules
    from sft_core.commands.status import statuses

    refresh_schedules(home := default_home())
    found = statuses(home)
    (terminal.print_json if as_json else terminal.print_statuses)(found)
    raise typer.Exit(0 if all(each.healthy for each in found) else 1)


@app.command()
def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List, but do not delete.")] = False,
    as_json: Json = False,
) -> None:
    """Delete cached outputs that no champion or recent run needs."""
    from deployments import terminal
    from sft_core.store.gc import collect_garbage

    found = collect_garbage(default_home(), dry_run)
    terminal.print_json(found) if as_json else terminal.print_garbage(found, dry_run)


@app.command()
def doctor(
    recipe: Annotated[
        str | None,
        typer.Argument(metavar="[RECIPE]", help="For --train. By default, a small model."),
    ] = None,
    train: Annotated[
        bool,
        typer.Option("--train", help="Also train, resume, score and generate, on random weights."),
    ] = False,
    demo: Demo = False,
    model: OtherModel = None,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Check GPUs, flash-attn, DeepSpeed, the Hub token and disk."""
    from deployments import terminal
    from sft_core.commands.doctor import examine

    if train:
        from sft_core.commands.smoke_test import rehearse

        request = request_of(recipe or "cot-verify", demo, model, assignments=assignments)
        report = rehearse(default_home(), request, on_small_model=not (recipe or model))
        checks = list(report.checks)
        terminal.print_json(report) if as_json else terminal.print_checks(checks)
    elif recipe or demo or model or assignments:
        raise BadInput("A recipe and its options go with --train: sft doctor --train RECIPE")
    else:
        checks = list(examine(default_home()))
        (terminal.print_json if as_json else terminal.print_checks)(checks)
    raise typer.Exit(1 if any(each.status == "failed" for each in checks) else 0)
