"""Turns a recipe into a Prefect deployment, for `sft serve` or for a work pool."""

from collections.abc import Sequence
from typing import Any

from prefect import get_client
from prefect.deployments.runner import EntrypointType, RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron

from deployments.connection import lasting_server
from deployments.prefect_server import deployable, run_environment
from deployments.schedule_sync import refresh_schedules
from flows.pipeline import sft
from sft_core.base.errors import BadInput
from sft_core.config.recipe import Resolved
from sft_core.config.settings.operations import spelled_out
from sft_core.operations.schedules import paused_recipes, save_schedules
from sft_core.store import Home


def deployment_for(home: Home, recipe: str, resolved: Resolved, **options: Any) -> RunnerDeployment:
    """A schedule that someone has switched off stays off."""
    crons, active = [], resolved.recipe.name not in paused_recipes(home)
    if schedule := resolved.recipe.schedule:
        crons = [Cron(spelled_out(schedule.cron), timezone=schedule.timezone, active=active)]
    return RunnerDeployment.from_flow(
        sft,
        name=resolved.recipe.name,
        parameters={"recipe": recipe, "demo": resolved.demo},
        schedules=crons,
        paused=False,
        entrypoint_type=EntrypointType.MODULE_PATH,  # A file path would tie it to this install.
        **options,
    )


def deploy(home: Home, recipes: Sequence[str], demo: bool, pool: str) -> list[str]:
    """Create a deployment for each recipe on the work pool, and return their names."""
    found = deployable(recipes, demo)
    with lasting_server(home), get_client(sync_client=True) as client:
        try:
            kind = client.read_work_pool(pool).type
        except ObjectNotFound:
            raise BadInput(
                f"The server has no work pool {pool!r}. "
                "Make one with `prefect work-pool create --type process NAME`."
            ) from None
        refresh_schedules(home)
        save_schedules(home, list(found.values()), pool)
        variables: dict[str, Any] = {"env": run_environment(home)}
        if kind == "process":  # Away from any tasks.py of the user's, which would hide ours.
            variables["working_dir"] = str(home.root)
        for recipe, resolved in found.items():
            options = {"work_pool_name": pool, "job_variables": variables}
            deployment_for(home, recipe, resolved, **options).apply()
    return [f"sft/{each.recipe.name}" for each in found.values()]
