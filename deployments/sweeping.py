"""`sft sweep`: runs the sweep's flow in this process."""

from sft_core.base.errors import Failure
from sft_core.base.private_urls import concealed
from sft_core.config.overrides import with_settings
from sft_core.config.recipe import Request
from sft_core.experiments.grid import Tries
from sft_core.experiments.results import SweepResult
from sft_core.experiments.sweeping import Sweep
from sft_core.store import Home


def sweep_here(request: Request, tries: Tries) -> SweepResult:
    home = Home.default()
    sweep = Sweep(home, with_settings(request), tries)

    from prefect.states import Cancelled

    from deployments.running import with_a_server
    from flows.sweep import run_sweep
    from tasks.interruptions import CANCELLED, set_state
    from tasks.server_errors import ignoring_server_errors
    from tasks.stopping import Stopped

    with with_a_server(home):
        try:
            return run_sweep(sweep, request.recipe, concealed(dict(tries)))
        except Stopped as stop:
            with ignoring_server_errors:
                set_state(stop.run_id, Cancelled(message=CANCELLED))
            if isinstance(stop, KeyboardInterrupt):
                raise
            raise Failure("The sweep was stopped. The same command goes on with it.") from None
