"""The commands that work on a trained model: by default the champion, the last one promoted."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deployments.model_server import ServerLimits
from deployments.options import Json, OfRun, RepoId, RunId, takes_recipe

if TYPE_CHECKING:
    from sft_core.config.recipe import Request

app = typer.Typer()

Tag = Annotated[
    str | None, typer.Option("--tag", metavar="TAG", help="Use the model with this tag instead.")
]
TrainedBy = Annotated[
    str | None,
    typer.Option(
        "--recipe",
        metavar="RECIPE",
        help="With a repository or folder from the first release: the recipe that trained it.",
    ),
]


@app.command()
@takes_recipe
def predict(
    request: "Request",
    file: Annotated[Path, typer.Option("--input", metavar="FILE", help="Rows without labels.")],
    run: OfRun = None,
    tag: Tag = None,
    trained_by: TrainedBy = None,
    best: Annotated[
        bool, typer.Option("--best", help="Print only the best solution to each question.")
    ] = False,
    vote: Annotated[
        bool, typer.Option("--vote", help="As --best, by a weighted vote over final answers.")
    ] = False,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="For a chat model. By default 256.")
    ] = None,
    _as_json: Annotated[bool, typer.Option("--json", hidden=True)] = False,
) -> None:
    """Print the champion's answer for each row, as JSON lines.

    RECIPE may also be a published repository or an exported folder.
    """
    from deployments import terminal
    from sft_core.commands.models import predict_file
    from sft_core.serving.locate import Locator

    locator = Locator(request, tag, run, trained_by)
    for prediction in predict_file(locator, file, best, vote, max_new_tokens):
        terminal.print_json(prediction, indent=None)


@app.command("serve-model")
@takes_recipe
def serve_model(
    request: "Request",
    run: OfRun = None,
    tag: Tag = None,
    trained_by: TrainedBy = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a key in SFT_MODEL_KEY.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    devices: Annotated[
        list[int] | None,
        typer.Option("--device", metavar="N", help="A GPU to use. Repeatable. By default, all."),
    ] = None,
    max_body_mb: Annotated[
        int, typer.Option(min=1, metavar="N", help="The largest request, in MiB.")
    ] = ServerLimits.body_bytes >> 20,
    max_rows: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most rows in a request.")
    ] = ServerLimits.rows,
    max_queue: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most rows in all unanswered requests.")
    ] = ServerLimits.queued_rows,
    max_stop_seconds: Annotated[
        int, typer.Option(min=1, metavar="N", help="How long requests get once it is told to stop.")
    ] = ServerLimits.stop_seconds,
    policy: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The folder or Hub id of the model that gets rewards."),
    ] = None,
    policy_options: Annotated[
        dict | None,
        typer.Option(
            metavar="JSON",
            parser=json.loads,
            help="The variables of the policy's chat template.",
        ),
    ] = None,
) -> None:
    """Answer rows and give rewards over HTTP.

    Without --tag or --run, it follows promotions and rollbacks. RECIPE may also be a published
    repository or an exported folder.
    """
    from deployments.model_server.app import serve_model
    from sft_core.serving.locate import Locator
    from sft_core.serving.policy import Policy

    limits = ServerLimits(
        body_bytes=max_body_mb << 20,
        rows=max_rows,
        queued_rows=max_queue,
        stop_seconds=max_stop_seconds,
    )
    locator, known = Locator(request, tag, run, trained_by), Policy.named(policy, policy_options)
    serve_model(locator, host, port, devices or None, limits, known)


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
