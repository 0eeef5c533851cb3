"""What a run's record cannot say: whether it was a side run, and what has become of its model.

A *side run* has another model or other data than its recipe names, and so a track of its own.
Messages and tags call it a trial; in the code, a trial is one run of a sweep.
"""

from contextlib import suppress
from typing import Literal

from sft_core.base.errors import Failure
from sft_core.base.frozen import Frozen
from sft_core.operations.schedules import read_schedules
from sft_core.store import Home
from sft_core.store.champions import Champions, read_champions
from sft_core.store.runs import RunRecord, model_id_of


class ModelStatus(Frozen):
    """What has become of a model that is, or once was, a champion."""

    now: Literal["champion", "replaced", "rolled-back"]
    by_hand: bool = False
    """Whether `sft promote` promoted it, from this run."""
    in_words: str


def model_status(home: Home, record: RunRecord) -> ModelStatus | None:
    """None if the run has no model that has ever been a champion."""
    if not (record.line and record.gate and (model := model_id_of(home, record.id))):
        return None
    champions = Champions()
    with suppress(Failure):  # The list is damaged, which `sft status` and the next run report.
        champions = read_champions(home, record.line)
    if not (current := champions.current):
        return None
    instead = f"The champion of {record.line} is {current.tag}, from run {current.run[:8]}."
    if model in champions.rolled_back:
        return ModelStatus(now="rolled-back", in_words=f"Its model was rolled back. {instead}")
    if not (own := champions.find(model)):
        return None
    is_forced, is_own = own.decision.verdict == "forced", own.run == record.id
    how = "by hand" if is_forced else "by this run" if is_own else f"by run {own.run[:8]}"
    promotion = f"{own.tag}, promoted {how} on {own.promoted.astimezone():%Y-%m-%d %H:%M %Z}"
    if own == current:
        in_words = f"Its model is the champion of {record.line}: {promotion}."
        return ModelStatus(now="champion", by_hand=is_forced and is_own, in_words=in_words)
    in_words = f"Its model was {promotion}, and has been replaced. {instead}"
    return ModelStatus(now="replaced", by_hand=is_forced and is_own, in_words=in_words)


def side_run_note(home: Home, record: RunRecord) -> str | None:
    """For a run that did not compete for its recipe's champion, a sentence that says so. Under
    `sft serve --demo`, the recipe's champion is that of its demo."""
    served = []
    with suppress(Failure):  # A run must be able to end, whatever has become of that file.
        served = [each.line for each in read_schedules(home) if each.recipe == record.recipe]
    if record.is_trial or record.line in (None, record.recipe, *served):
        return None
    return (
        "This is a trial: its model or data is not the recipe's own, so the champion of "
        f"{record.recipe} is untouched."
    )


def notes_on(home: Home, record: RunRecord) -> str:
    """Whether a run that has come to the gate is a side run, and its model's status."""
    side_run = side_run_note(home, record) if record.gate else None
    status = model_status(home, record)
    return " ".join(filter(None, (side_run, status.in_words if status else None)))
