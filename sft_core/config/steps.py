"""The names of the steps. None is imported here, so that `sft --help` can list them quickly."""

from typing import Literal, get_args

StepName = Literal["download", "balance", "template", "tokenize", "train", "validate", "publish"]
"""In the order in which they run. Each is declared in `sft_core/pipeline/steps/NAME.py`."""
STEPS: tuple[StepName, ...] = get_args(StepName)


def reaches(until: str | None, step: StepName) -> bool:
    """Whether a run that stops after `until` gets to `step`. If `until` is a user's own step, its
    position is unknown, so every step counts as reached."""
    return until not in STEPS[: STEPS.index(step)]
