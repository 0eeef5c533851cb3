"""The `sft` command. Each subcommand imports what it needs, so that `--help` is instant."""

import os
import sys
from typing import Annotated

import typer

from deployments.commands import experiments, hosting, models, training
from sft_core.base.errors import Failure, explained
from sft_core.host.processes import collect_garbage_rarely

app = typer.Typer(
    epilog="Exit status: 0 done, 1 a step failed, 2 bad settings or data, 3 not promoted.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (training, experiments, models, hosting):
    app.add_typer(group.app)


@app.callback(invoke_without_command=True)
def _before_each(
    wants_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Supervised fine-tuning as a cached, retryable pipeline."""
    if wants_version:
        from sft_core.base.digests import installed_versions

        print("sft", installed_versions("sft").get("sft", "unknown"))
        raise typer.Exit
    from deployments.terminal import show_progress

    show_progress()


def main() -> None:
    collect_garbage_rarely()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for quiet in ("HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        os.environ.setdefault(quiet, "1")
    try:
        app(prog_name="sft")
    except (Failure, OSError) as error:
        from deployments.terminal import print_error

        if not isinstance(failure := explained(error), Failure):
            raise
        print_error(str(failure))
        sys.exit(failure.exit_status)
