"""A sweep: the parent of its trials, each of which is a run of the pipeline."""

import shutil
from typing import Any

from prefect import flow
from prefect.context import FlowRunContext

from sft_core.base import markdown
from sft_core.base.errors import Failure
from sft_core.evaluation.report.summary import in_markdown
from sft_core.experiments.results import SweepResult
from sft_core.experiments.sweep import Sweep
from sft_core.experiments.tables import sweep_outcome, trial_table
from sft_core.store.sweeps import SweepOutcome, outcome_file, page_of, sweep_lock
from tasks import ui
from tasks.stopping import stoppable
from tasks.trials import Trials
from tasks.ui import reporting_to_prefect


def run_sweep(sweep: Sweep, recipe: str, tries: dict[str, list[Any]]) -> SweepResult:
    """The sweep is made before its flow, so that a bad setting needs no server to be found."""

    @flow(name="sft-sweep", flow_run_name=f"sweep-{sweep.id[:8]}", persist_result=False)
    def sft_sweep(recipe: str, tries: dict[str, list[Any]]) -> SweepResult:
        """Train a model for each combination of settings, and pick the best."""
        context = FlowRunContext.get()
        assert context and context.flow_run
        place = (sweep.home, sweep.id, str(context.flow_run.id))
        with (
            reporting_to_prefect(lambda **_: None),
            stoppable(context.flow_run),
            sweep.home.lock(sweep_lock(sweep.id), "the same sweep to finish elsewhere"),
        ):
            try:
                result = sweep.result(Trials(sweep, context.flow_run, "flows.pipeline:sft").run())
            except Failure as failure:
                failed = SweepOutcome(outcome="failed", headline="Failed", reason=str(failure))
                failed.save(outcome_file(*place))
                raise
            shutil.copy(result.page, page_of(*place))
            sweep_outcome(result).save(outcome_file(*place))
        ui.show("sweep-report", "The trials, and the best of them", _in_markdown(result))
        return result

    return sft_sweep(recipe, tries)


def _in_markdown(result: SweepResult) -> str:
    link = ui.report_link()
    return "\n\n".join((
        *([f"[Open the full report]({link})"] if link else []),
        sweep_outcome(result).reason,
        in_markdown([trial_table(result)]),
        f"To train it for real: {markdown.code(result.command)}",
        f"With plots: {markdown.code(str(result.page))}",
    ))  # fmt: skip
