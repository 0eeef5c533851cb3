"""The register of steps. It imports none of them, so that `sft --help` can list them quickly."""

from typing import Literal, get_args

StepName = Literal["download", "balance", "template", "tokenize", "train", "validate", "publish"]
"""In the order in which they run. Each is declared in `sft_core/pipeline/steps/NAME.py`."""
STEPS: tuple[StepName, ...] = get_args(StepName)


def reaches(until: str | None, step: StepName) -> bool:
    """Whether a run that stops after `until` does that step. A step of the user's own may stand
    anywhere, so a run that stops there may reach any."""
    return until not in STEPS[: STEPS.index(step)]
