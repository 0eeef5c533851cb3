"""The commands that work on a trained model: by default the champion, the last one promoted."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deployments.options import Json, RepoId, RunId, takes_recipe

if TYPE_CHECKING:
    from sft_core.config.recipe import Request

app = typer.Typer()

OfRun = Annotated[
    str | None, typer.Option("--run", metavar="RUN", help="Use this run's model instead.")
]


@app.command("eval")
@takes_recipe
def evaluate(request: "Request", run: OfRun = None, as_json: Json = False) -> None:
    """Score the champion on the current held-out rows."""
    from deployments import terminal
    from sft_core.commands import models

    (terminal.print_json if as_json else terminal.print_evaluation)(models.evaluate(request, run))


@app.command()
@takes_recipe
def predict(
    request: "Request",
    file: Annotated[Path, typer.Option("--input", metavar="FILE", help="Rows without labels.")],
    run: OfRun = None,
    best: Annotated[
        bool, typer.Option("--best", help="Print only the best solution to each question.")
    ] = False,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="For a chat model. By default 256.")
    ] = None,
    _as_json: Annotated[bool, typer.Option("--json", hidden=True)] = False,
) -> None:
    """Print the champion's answer for each row, as JSON lines."""
    from deployments import terminal
    from sft_core.commands import models

    for prediction in models.predict(request, run, file, best, max_new_tokens):
        terminal.print_json(prediction, indent=None)


@app.command()
def promote(run: RunId, repo_id: RepoId = None, as_json: Json = False) -> None:
    """Make a run's model the champion, whatever the gate decided."""
    from deployments import terminal
    from sft_core.commands import models

    (terminal.print_json if as_json else terminal.print_release)(models.promote(run, repo_id))


@app.command()
@takes_recipe
def rollback(request: "Request", as_json: Json = False) -> None:
    """Restore the previous champion, locally and on the Hub."""
    from deployments import terminal
    from sft_core.commands import models

    (terminal.print_json if as_json else terminal.print_release)(models.roll_back(request))
