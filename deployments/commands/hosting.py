"""The commands that keep a host running."""

import shlex
from typing import Annotated

import typer

from deployments.options import Assignments, Demo, Json, OtherModel, Recipes
from sft_core.base.errors import BadInput

app = typer.Typer()


@app.command()
def serve(
    recipes: Recipes = None,
    demo: Demo = False,
    port: Annotated[int, typer.Option(min=1, max=65535, help="On 127.0.0.1.")] = 4200,
) -> None:
    """Run a Prefect server, its UI, and each recipe on schedule."""
    from deployments.serving import serve
    from sft_core.store.home import Home

    serve(Home.default(), recipes or [], demo, port)


@app.command()
def env() -> None:
    """Print the `export` lines that point `prefect` at that server."""
    from deployments.server import await_served
    from sft_core.store.home import Home

    for name, value in await_served(Home.default()).environment.items():
        print(f"export {name}={shlex.quote(value)}")


@app.command()
def deploy(
    pool: Annotated[str, typer.Option(metavar="NAME", help="A work pool of your Prefect server.")],
    recipes: Recipes = None,
    demo: Demo = False,
) -> None:
    """Put the same deployments on a work pool."""
    from deployments import terminal
    from deployments.deploying import deploy
    from sft_core.store.home import Home

    names = deploy(Home.default(), recipes or [], demo, pool)
    terminal.say(
        f"Deployed {', '.join(names)}. On a host that has sft, and SFT_HOME at the same path:\n\n"
        f"    prefect worker start --pool {shlex.quote(pool)}"
    )


@app.command()
def status(as_json: Json = False) -> None:
    """Show each champion, last outcome and next run.

    Exits with 1 if a last run failed or makes no progress, or a scheduled one is overdue.
    """
    from deployments import terminal
    from sft_core.commands.status import statuses
    from sft_core.store.home import Home

    found = statuses(Home.default())
    (terminal.print_json if as_json else terminal.print_statuses)(found)
    raise typer.Exit(0 if all(each.healthy for each in found) else 1)


@app.command()
def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: Json = False,
) -> None:
    """Delete what no champion and no recent run needs."""
    from deployments import terminal
    from sft_core.store.gc import collect_garbage
    from sft_core.store.home import Home

    found = collect_garbage(Home.default(), dry_run)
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
    """Check GPUs, flash-attn, DeepSpeed, token and disk."""
    from deployments import terminal
    from sft_core.commands.doctor import examine
    from sft_core.config.recipe import Request, parse_assignments
    from sft_core.store.home import Home

    if train:
        from sft_core.commands.rehearsal.report import rehearse

        overrides = parse_assignments(assignments or [])
        request = Request(
            recipe=recipe or "cot-verify", demo=demo, model=model, overrides=overrides
        )
        report = rehearse(Home.default(), request, on_small_model=not (recipe or model))
        checks = list(report.checks)
        terminal.print_json(report) if as_json else terminal.print_checks(checks)
    elif recipe or demo or model or assignments:
        raise BadInput("A recipe and its options go with --train: sft doctor --train RECIPE")
    else:
        checks = list(examine(Home.default()))
        (terminal.print_json if as_json else terminal.print_checks)(checks)
    raise typer.Exit(1 if any(each.status == "failed" for each in checks) else 0)
