"""`sft run`: the flow, in this process."""

import logging
import sys
from contextlib import redirect_stdout

from sft_core import preflight
from sft_core.recipe import Request, resolve
from sft_core.steps import NAMES
from sft_core.store.home import Home
from sft_core.store.runs import RunRecord

log = logging.getLogger("sft_core.run")


def run_here(request: Request, until: str | None) -> RunRecord:
    # The flow checks these too, but starting a server first would take ten seconds to say so.
    recipe, home = resolve(request).recipe, Home.default()
    if until not in NAMES[: NAMES.index("train")]:
        preflight.check_machine(recipe)
    log.info("%s: %s on %s", recipe.name, recipe.model.name, ", ".join(recipe.data.path))

    from deployments.connection import any_server
    from flows.pipeline import sft

    _quiet_prefect()
    with redirect_stdout(sys.stderr), any_server(home):
        state = sft(**request.model_dump(), until=until, return_state=True)
    return RunRecord.load(home.runs / str(state.state_details.flow_run_id) / "record.json")


def _quiet_prefect() -> None:
    """Its console would repeat our lines. It still shows the traceback of a bug."""

    def has_traceback(record: logging.LogRecord) -> bool:
        return bool(record.exc_info and record.exc_info[0]) and record.name == "prefect.task_runs"

    for handler in logging.getLogger().handlers:
        handler.addFilter(has_traceback)
