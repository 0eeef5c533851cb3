"""The process under `sft serve` that starts the flow runs. They share its process group."""

import asyncio
import os
import shlex
import sys
import threading

from prefect.runner import Runner

from deployments import server as servers
from deployments.deploying import deployment_for
from deployments.resuming import Resumer
from deployments.schedules import note_changes
from deployments.serving import deployable
from deployments.terminal import print_error, show_progress
from sft_core.base.errors import Failure
from sft_core.host.threads import every
from sft_core.operations.schedules import save_schedules
from sft_core.store import Home
from tasks.run import SERVED

_SCHEDULES_SECONDS = 3


def main(demo: bool, recipes: list[str]) -> None:
    home, served = Home.default(), deployable(recipes, demo)
    url = os.environ["PREFECT_API_URL"].removesuffix("/api")
    # A run has its working folder on the import path, where a user's own tasks.py would take the
    # place of ours.
    os.chdir(home.root)
    os.environ[SERVED] = "1"
    runner = Runner(name="sft", pause_on_shutdown=False, query_seconds=2, prefetch_seconds=0)
    server = servers.Server(url, os.environ["PREFECT_API_AUTH_STRING"])
    note_changes(home, server.post)
    save_schedules(home, list(served.values()), pool=None)
    ids = [runner.add_deployment(deployment_for(home, *each)) for each in served.items()]
    resumer = Resumer(home, ids)  # type: ignore[arg-type]
    resumer.close_orphans()
    threading.Thread(target=resumer.poll_forever, daemon=True).start()

    scheduled_first = sorted(served.values(), key=lambda each: not each.recipe.schedule)
    names = [f"sft/{each.recipe.name}" for each in scheduled_first]
    print(
        f"Serving {', '.join(names)}.\n\n"
        f"  The UI is at {url}. Log in with the line in {home.prefect / 'password'}\n"
        "  To start a run from another terminal:\n\n"
        '    eval "$(sft env)"\n'
        f"    prefect deployment run {shlex.quote(names[0])}\n"
    )
    servers.Address(url=url).save(servers.address_file(home))
    # So that `sft status` knows of a change in the UI, even once the server is down.
    with every(_SCHEDULES_SECONDS, lambda: note_changes(home, server.post)):
        asyncio.run(runner.start())


if __name__ == "__main__":
    show_progress()
    try:
        main(sys.argv[1] == "True", sys.argv[2:])
    except Failure as failure:
        print_error(str(failure))
