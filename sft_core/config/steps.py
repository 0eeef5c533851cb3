"""The steps, in order. Alone in a module, so that `sft --help` can list them and stay quick."""

from typing import Literal, get_args

StepName = Literal["download", "balance", "template", "tokenize", "train", "validate", "publish"]
STEPS: tuple[StepName, ...] = get_args(StepName)


def reaches(until: str | None, step: StepName) -> bool:
    """Whether a run that stops after `until` does that step. A step of the user's own may stand
    anywhere, so a run that stops there may reach any."""
    return until not in STEPS[: STEPS.index(step)]
