"""`sft serve`: keeps a Prefect server and a runner up, and takes both down with it.

If either dies, both start again, since a runner stops acting on cancellations once its server has
restarted. The runs go down with the runner, and are resumed from their checkpoints.
"""

import logging
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from deployments import prefect_server as servers
from sft_core.base.errors import BadInput, Failure
from sft_core.config.recipe import Request, Resolved, built_in_names, find_recipe
from sft_core.host.processes import guarded, python_command
from sft_core.pipeline.resolving import resolve_in
from sft_core.store import Home

log = logging.getLogger("sft_core.serve")


def deployable(recipes: Sequence[str], demo: bool) -> dict[str, Resolved]:
    """The resolved recipes, keyed by the flow's `recipe`: a built-in name or absolute path."""
    names = [
        recipe if recipe in built_in_names() else str(find_recipe(recipe, Path.cwd()))
        for recipe in recipes or built_in_names()
    ]
    found = {name: resolve_in(Home.default(), Request(recipe=name, demo=demo)) for name in names}
    recipe_names = [each.recipe.name for each in found.values()]
    if duplicates := {name for name in recipe_names if recipe_names.count(name) > 1}:
        raise BadInput(f"Two of the recipes are named {min(duplicates)}. Give one another `name`.")
    return found


def run_environment(home: Home) -> dict[str, str]:
    return {"SFT_HOME": str(home.root), "SFT_START_FOLDER": str(Path.cwd())}


def serve(home: Home, recipes: Sequence[str], demo: bool, port: int) -> None:
    if home.is_locked(servers.SERVING):
        raise BadInput(f"`sft serve` is already running for {home.root}. `sft env` says where.")
    with home.lock(servers.SERVING):
        served = deployable(recipes, demo)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        command = python_command("-m", "deployments.runner", str(demo), *served)
        while True:
            lost = _serve_once(home, command, port)
            log.warning("The %s died, and is started again", lost)


def _serve_once(home: Home, runner_command: list[str], port: int) -> str:
    """Run the server and the runner until one of them dies, and return which."""
    address = servers.address_file(home)
    address.unlink(missing_ok=True)
    with servers.running(home, port, for_one_run=False) as server:
        environment = server.environment | run_environment(home)
        with guarded(runner_command, environment) as runner:
            try:
                while not server.has_failed():
                    if runner.poll() is None:
                        time.sleep(0.5)
                    elif address.exists():
                        return "runner"
                    else:
                        raise Failure("The recipes could not be served; the reason is above.")
                return "Prefect server"
            finally:
                address.unlink(missing_ok=True)
