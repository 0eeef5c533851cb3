"""`sft serve`: a Prefect server, and a deployment for each recipe."""

import asyncio
import os
import shlex
import signal
import sys
from pathlib import Path

from prefect.deployments.runner import EntrypointType, RunnerDeployment
from prefect.runner import Runner
from prefect.schedules import Cron

from deployments import server as servers
from deployments.connection import connected_to
from flows.pipeline import sft
from sft_core.errors import BadInput
from sft_core.recipe import Request, built_in_names, find_recipe, resolve
from sft_core.store.home import Home


def deployment_for(recipe: str, demo: bool) -> RunnerDeployment:
    settings = resolve(Request(recipe=recipe, demo=demo)).recipe
    schedule = settings.schedule
    return RunnerDeployment.from_flow(
        sft,
        name=settings.name,
        parameters={
            "recipe": recipe
            if recipe in built_in_names()
            else str(find_recipe(recipe, Path.cwd())),
            "demo": demo,
        },
        schedules=[Cron(schedule.cron, timezone=schedule.timezone)] if schedule else [],
        paused=False,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def serve(home: Home, recipes: list[str], demo: bool, port: int) -> None:
    deployments = [deployment_for(recipe, demo) for recipe in recipes or built_in_names()]
    names = [deployment.name for deployment in deployments]
    if twice := {name for name in names if names.count(name) > 1}:
        raise BadInput(f"Two of the recipes are named {min(twice)}. Give one another `name`.")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with servers.running(home, port, for_one_run=False) as server, connected_to(server):
        # A run has its working folder on the import path, where a user's own tasks.py would
        # take the place of ours.
        os.environ |= {"SFT_HOME": str(home.root), "SFT_START_FOLDER": str(Path.cwd())}
        os.chdir(home.root)
        runner = Runner(name="sft", pause_on_shutdown=False, query_seconds=2, prefetch_seconds=0)
        for deployment in deployments:
            runner.add_deployment(deployment)
        with servers.announced(home, server):
            print(_welcome(home, server, names), flush=True)
            asyncio.run(runner.start())


def _welcome(home: Home, server: servers.Server, names: list[str]) -> str:
    return (
        f"Serving {', '.join(f'sft/{name}' for name in names)}.\n\n"
        f"  The UI is at {server.url}. Log in with the line in {home.prefect / 'password'}\n"
        "  To start a run from another terminal:\n\n"
        '    eval "$(sft env)"\n'
        f"    prefect deployment run {shlex.quote(f'sft/{names[0]}')}\n"
    )
