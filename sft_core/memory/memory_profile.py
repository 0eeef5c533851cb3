"""A model's memory profile: its footprint, found from its config alone, as cached work.

A worker measures it (meta_model.py), so this file is importable without torch.
"""

import logging
from pathlib import Path

from sft_core.base.digests import digest_of, file_digest, source_version
from sft_core.base.errors import Crash, Transient
from sft_core.base.frozen import Frozen
from sft_core.config.settings import LoraSettings, Recipe
from sft_core.config.settings.model import Attention, Precision
from sft_core.host.hardware import visible_gpus_env
from sft_core.host.workers import Worker, run_workers
from sft_core.memory.budget import Footprint
from sft_core.model.files import config_files
from sft_core.model.spec import numerics_for, runtime_for
from sft_core.store import Do, Home, Stats, Work
from sft_core.store.models import ModelPin

log = logging.getLogger(__name__)

_STEP = "survey"  # Its name in the store.
_CODE = ("memory/*.py", "model/*.py")


class MemoryProfileSettings(Frozen):
    config: str
    """A digest of the model's config and code."""
    dtype: Precision
    attention: Attention
    trust_remote_code: bool
    capability: float | None
    lora: LoraSettings
    router_loss: float | None
    share_prefixes: bool
    longest: int | None
    """The limit on a row's length, which a chunk of attention must reach for the fast path."""


class MemoryProfileJob(Frozen):
    settings: MemoryProfileSettings
    folder: Path


class MemoryProfile(Stats):
    footprint: Footprint
    adapts: str | None
    """What the LoRA adapts, in words."""
    longest: int | None
    """The most tokens that the model takes."""


def profile_work(home: Home, recipe: Recipe, model: ModelPin) -> Work:
    files = config_files(model, recipe.model.trust_remote_code)
    settings = MemoryProfileSettings(
        config=digest_of({file.name: file_digest(file) for file in files}),
        dtype=numerics_for(recipe).dtype,
        attention=recipe.model.attention,
        trust_remote_code=recipe.model.trust_remote_code,
        capability=runtime_for(home, recipe, training=True).device.capability,
        lora=recipe.lora,
        router_loss=recipe.train.router_loss,
        share_prefixes=recipe.train.share_prefixes,
        longest=recipe.data.max_length,
    )
    code = source_version(_CODE, ("torch", "transformers", "peft"))
    return Work(_STEP, code, _run_worker, settings, how={"folder": files[0].parent})


def try_profile(home: Home, recipe: Recipe, model: ModelPin, do: Do) -> MemoryProfile | None:
    """None if the model cannot be built without its weights. It may still train."""
    work = profile_work(home, recipe, model)
    try:
        return MemoryProfile.of(do(work))
    except (Crash, Transient) as fault:
        why = str(fault).partition("\n")[0]
        log.warning("The memory that this model needs is known only once it loads (%s)", why)
        return None


def _run_worker(settings: MemoryProfileSettings, output: Path, folder: Path) -> MemoryProfile:
    job = MemoryProfileJob(settings=settings, folder=folder)
    worker = Worker(["-m", "sft_core.memory.meta_model"], job, visible_gpus_env([]))
    return MemoryProfile(**run_workers([worker], output.parent)[0])
