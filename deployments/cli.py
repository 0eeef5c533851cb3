"""The `sft` command, with its subcommands in the order of `--help`.

Each imports what it needs only when it is called, so that `--help` is instant.
"""

import json
import os
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from deployments.model_server import ServerLimits
from deployments.options import (
    Assignments,
    Demo,
    Json,
    OfRun,
    OtherModel,
    Recipes,
    RepoId,
    RunId,
    Tag,
    TrainedBy,
    default_home,
    request_of,
    takes_recipe,
)
from sft_core.base.errors import BadInput, Failure, explained
from sft_core.config.steps import StepName
from sft_core.host.processes import collect_garbage_rarely

if TYPE_CHECKING:
    from sft_core.config.recipe import Request
    from sft_core.store.runs import RunRecord

app = typer.Typer(
    epilog="Exit status: 0 done, 1 a step failed, 2 bad settings or data, 3 not promoted.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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


# Starting a run, and looking at one.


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
    from sft_core.pipeline.tracks import resolve_in

    home = default_home()
    planned = plan(home, resolve_in(home, request))
    terminal.print_json(planned) if as_json else terminal.print_plan(planned)
    if planned.memory and not as_json:
        terminal.say(planned.memory.describe())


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
    from sft_core.pipeline.tracks import resolve_in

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


# Questions about runs and models. None of these moves a champion or uploads.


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
    from deployments import terminal
    from sft_core.experiments.eval import EvalOptions, run_eval
    from sft_core.experiments.report import eval_report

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
    found = run_eval(request, asked)
    terminal.print_json(found) if as_json else terminal.show(eval_report(found))


@app.command()
def compare(
    first: Annotated[str, typer.Argument(metavar="RUN", help="The run to compare with.")],
    second: RunId,
    as_json: Json = False,
) -> None:
    """Show what differs between two runs, and which is better."""
    from deployments import terminal
    from sft_core.experiments.compare import compare_runs
    from sft_core.experiments.report import comparison_report

    found = compare_runs(first, second)
    terminal.print_json(found) if as_json else terminal.show(comparison_report(found))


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
    from deployments import terminal
    from deployments.foreground import sweep_here
    from sft_core.experiments.report import sweep_report
    from sft_core.experiments.sweep import parse_tries

    result = sweep_here(request, parse_tries(tries))
    terminal.print_json(result) if as_json else terminal.show(sweep_report(result))


@app.command()
def reproduce(run: RunId, assignments: Assignments = None, as_json: Json = False) -> None:
    """Train a run's model again, and compare the weights."""
    from deployments import terminal
    from sft_core.config.recipe import parse_assignments
    from sft_core.experiments.report import reproduction_report
    from sft_core.experiments.reproduce import reproduce

    found = reproduce(run, parse_assignments(assignments or []))
    terminal.print_json(found) if as_json else terminal.show(reproduction_report(found))


# Using a trained model: by default the champion, the last one promoted.


@app.command()
@takes_recipe
def predict(
    request: "Request",
    file: Annotated[Path, typer.Option("--input", metavar="FILE", help="Rows without labels.")],
    run: OfRun = None,
    tag: Tag = None,
    trained_by: TrainedBy = None,
    base: Annotated[
        bool, typer.Option("--base", help="Ask the model as it was before its training.")
    ] = False,
    best: Annotated[
        bool, typer.Option("--best", help="Print only the best solution to each question.")
    ] = False,
    vote: Annotated[
        bool, typer.Option("--vote", help="As --best, by a weighted vote over final answers.")
    ] = False,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="For a chat model, by default 256, or a critic."),
    ] = None,
    _as_json: Annotated[bool, typer.Option("--json", hidden=True)] = False,
) -> None:
    """Print the champion's answer for each row, as JSON lines.

    RECIPE may also be a published repository or an exported folder.
    """
    from sft_core.pipeline.preloading import preloading_for_serving

    with preloading_for_serving():
        from deployments import terminal
        from sft_core.serving.loaded_model import predict_file
        from sft_core.serving.locate import Locator

        locator = Locator(request, tag, run, trained_by, base)
        predictions = predict_file(locator, file, best, vote, max_new_tokens)
    for prediction in predictions:
        terminal.print_json(prediction, indent=None)


@app.command()
@takes_recipe
def chat(
    request: "Request",
    run: OfRun = None,
    tag: Tag = None,
    trained_by: TrainedBy = None,
    against: Annotated[
        Literal["base"] | None, typer.Option(help="Show the base model's answer beside each.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    temperature: Annotated[float, typer.Option(min=0, max=2, metavar="T", help="0 is greedy.")] = 0,
    max_new_tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="The longest answer.")
    ] = 1024,
) -> None:
    """Talk to a chat model in the terminal.

    RECIPE may also be a published repository or an exported folder.
    """
    from sft_core.pipeline.preloading import preloading_for_serving

    with preloading_for_serving():
        from deployments.chatting import chat
        from sft_core.serving.conversation import Conversation
        from sft_core.serving.locate import Locator

        locator = Locator(request, tag, run, trained_by)
        conversation = Conversation(locator, bool(against), system, max_new_tokens, temperature)
    with conversation:
        chat(conversation)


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
    """Answer rows, chat and give rewards over HTTP.

    Without --tag or --run, it follows promotions and rollbacks. RECIPE may also be a published
    repository or an exported folder.
    """
    from sft_core.pipeline.preloading import preloading_for_serving

    with ExitStack() as until_loaded:
        until_loaded.enter_context(preloading_for_serving())
        from deployments.model_server.app import serve_model
        from sft_core.serving.locate import Locator
        from sft_core.serving.policy import Policy

        limits = ServerLimits(
            body_bytes=max_body_mb << 20,
            rows=max_rows,
            queued_rows=max_queue,
            stop_seconds=max_stop_seconds,
        )
        locator = Locator(request, tag, run, trained_by)
        known = Policy.named(policy, policy_options)
        serve_model(locator, host, port, devices or None, limits, known, until_loaded.close)


@app.command()
@takes_recipe
def export(
    request: "Request",
    out: Annotated[str, typer.Option(metavar="FOLDER_OR_URL", help="A new or empty one.")],
    format: Annotated[
        Literal["adapter", "merged", "gguf"],
        typer.Option(help="For PEFT, for transformers or vLLM, or for llama.cpp or Ollama."),
    ] = "merged",
    quantize: Annotated[
        list[str] | None,
        typer.Option(metavar="TYPE", help="A GGUF's type, such as Q8_0 or Q4_K_M. Repeatable."),
    ] = None,
    run: OfRun = None,
    tag: Tag = None,
    as_json: Json = False,
) -> None:
    """Write the champion in a form that needs no sft, and measure it."""
    from deployments import terminal
    from sft_core.commands.export import export_model

    found = export_model(request, format, out, quantize or (), tag, run)
    terminal.print_json(found) if as_json else terminal.print_export(found)


@app.command()
def promote(run: RunId, repo_id: RepoId = None, as_json: Json = False) -> None:
    """Make a run's model the champion, whatever the gate decided."""
    from deployments import terminal
    from sft_core.commands import models

    (terminal.print_json if as_json else terminal.print_release)(models.promote(run, repo_id))


@app.command()
@takes_recipe
def rollback(request: "Request", as_json: Json = False) -> None:
    """Restore the previous champion, here and where it is published."""
    from deployments import terminal
    from sft_core.commands import models

    (terminal.print_json if as_json else terminal.print_release)(models.roll_back(request))


# Serving, monitoring and maintaining a host.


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
        from sft_core.commands.smoke_test import run_smoke_test

        request = request_of(recipe or "cot-verify", demo, model, assignments=assignments)
        report = run_smoke_test(default_home(), request, on_small_model=not (recipe or model))
        checks = list(report.checks)
        terminal.print_json(report) if as_json else terminal.print_checks(checks)
    elif recipe or demo or model or assignments:
        raise BadInput("A recipe and its options go with --train: sft doctor --train RECIPE")
    else:
        checks = list(examine(default_home()))
        (terminal.print_json if as_json else terminal.print_checks)(checks)
    raise typer.Exit(1 if any(each.status == "failed" for each in checks) else 0)
