"""The check after each data step: how many rows it set aside, and whether that is too many."""

import logging

from sft_core.config.steps import STEPS
from sft_core.data.ledger import REJECTED, check_rejected
from sft_core.pipeline.step import Run
from sft_core.store import Output

log = logging.getLogger(__name__)


def check_rejections(run: Run, output: Output) -> list[Output]:
    """Returns the outputs of the data steps so far, which end with this one."""
    warn_of_rejections(output)
    names = STEPS[: STEPS.index(output.manifest.key.step) + 1]
    outputs = [run.latest[name] for name in names if name in run.latest]
    outputs = [each for each in outputs if "rejected_by_file" in each.figures]
    check_rejected(outputs, run.recipe.data.max_rejected)
    return outputs


def warn_of_rejections(output: Output) -> None:
    if rejected := output.figures.get("rejected"):
        step = output.manifest.key.step
        log.warning("%s set aside %d rows: %s", step, rejected, output.folder / REJECTED)
