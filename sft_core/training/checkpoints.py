"""Checkpoints that count only once they are complete.

Trainer writes in place and would resume from a half-written one. So once every rank has finished, a
manifest is written, with each file's hash. A checkpoint that does not match it is ignored.
"""

import logging
import shutil
from pathlib import Path

from sft_core.base.errors import MAKE_ROOM, BadInput, Failure
from sft_core.base.frozen import Document, Frozen
from sft_core.store.outputs import Contents, is_intact, list_contents

log = logging.getLogger(__name__)

_KEPT = 2
_MANIFEST = "seal.json"


class Layout(Frozen):
    """DeepSpeed can load a checkpoint only under the layout that wrote it."""

    processes: int
    zero_stage: int
    offload: bool = False


class Totals(Frozen):
    """What a training has done so far, over all of its attempts."""

    tokens: int = 0
    computed_tokens: int = 0
    seconds: float = 0


class Scope(Frozen):
    """How a multimodal model is set up. A checkpoint resumes only as it was begun, and the defaults
    are those of a manifest that does not say."""

    text_only: bool = False
    """Whether the LoRA leaves out a vision tower. The first release adapted those too."""
    own_class: bool = False
    """Whether the model has the class that its config names, with its towers frozen. Both releases
    took the one that `AutoModelForCausalLM` gives, and froze nothing."""


NEW_SCOPE = Scope(text_only=True, own_class=True)


class CheckpointManifest(Document, Scope):
    step: int
    layout: Layout
    totals: Totals
    files: Contents


def folder_of(work: Path, step: int) -> Path:
    return work / f"checkpoint-{step}"


def finish(work: Path, step: int, layout: Layout, totals: Totals, scope: Scope = NEW_SCOPE) -> None:
    """Write this step's manifest, and delete all but the newest `_KEPT` checkpoints."""
    folder = folder_of(work, step)
    (folder / _MANIFEST).unlink(missing_ok=True)
    files = list_contents(folder)
    how = scope.model_dump(include=set(Scope.model_fields))
    manifest = CheckpointManifest(step=step, layout=layout, totals=totals, files=files, **how)
    manifest.save(folder / _MANIFEST)
    kept = [each for each in complete_steps(work) if each <= step][:_KEPT]
    for other in set(_steps(work)) - set(kept):
        shutil.rmtree(folder_of(work, other))


def complete_steps(work: Path) -> list[int]:
    return [step for step in _steps(work) if (folder_of(work, step) / _MANIFEST).exists()]


def check_disk(work: Path, trained_parameters: int, saves: bool) -> None:
    """Fail now if the disk is too small, and not at the first checkpoint, 15 minutes later."""
    # A checkpoint holds each weight, its fp32 master copy and two moments. The newest is written
    # before the oldest goes. The model itself is saved, and then copied for the champion.
    needed = trained_parameters * (16 * (_KEPT + 1) * saves + 8)
    held = sum(file.stat().st_size for file in work.glob("checkpoint-*/**/*") if file.is_file())
    if (free := shutil.disk_usage(work).free) + held < needed:
        raise Failure(
            f"Training needs about {needed / 1e9:.2g} GB for its checkpoints and its model, and "
            f"{(free + held) / 1e9:.2g} GB are free for {work}. {MAKE_ROOM}"
        )


def newest_intact(work: Path, layout: Layout) -> CheckpointManifest | None:
    for step in _steps(work):
        folder = folder_of(work, step)
        found = CheckpointManifest.at(folder / _MANIFEST)
        if found is None or not is_intact(folder, found.files):
            log.warning("%s is incomplete or damaged, so it is skipped", folder.name)
            continue
        changed = [(key, was) for key, was in found.layout if was != getattr(layout, key)]
        if restore := [f"train.{key}={str(was).lower()}" for key, was in changed]:
            raise BadInput(
                f"Training can resume from step {step} only with {' and '.join(restore)}. "
                f"Restore that, or delete {work} to start again."
            )
        return found
    return None


def _steps(work: Path) -> list[int]:
    steps = (int(path.name.split("-")[1]) for path in work.glob("checkpoint-*"))
    return sorted(steps, reverse=True)
