"""Every key of a recipe, with a module for each section or group of sections.

`docs/settings.md` is generated from these types and their docstrings.

A field with `exclude_if` was added after a release, and is not written out while it is unset. So
the digests of a recipe that does not use it stay the same: its pins' `asked_for`, and a sweep's id.
"""

from typing import Annotated

from pydantic import Field

from sft_core.base.frozen import Described
from sft_core.config.settings.data import DataSettings
from sft_core.config.settings.model import LoraSettings, ModelSettings
from sft_core.config.settings.operations import (
    KeepSettings,
    NotifySettings,
    PublishSettings,
    Schedule,
)
from sft_core.config.settings.train import TrainSettings
from sft_core.config.settings.types import Name, omitted_if
from sft_core.config.settings.validation import GateSettings, ValidationSettings


class Recipe(Described):
    """All the settings of one fine-tune."""

    name: Annotated[Name, Field(pattern=r"^\w[\w .-]*$")]
    """The name of the recipe's deployment and track. By default, the recipe file's stem."""
    objective: Annotated[Name | None, omitted_if(None)] = None
    """`verifier`, `classifier`, `chat`, `preference`, `steps` or `critic`. By default, inferred."""
    schedule: Schedule | None = None
    model: ModelSettings
    data: DataSettings
    lora: LoraSettings = LoraSettings()
    train: TrainSettings = TrainSettings()
    validation: ValidationSettings = ValidationSettings()
    gate: GateSettings = GateSettings()
    publish: PublishSettings = PublishSettings()
    notify: NotifySettings = NotifySettings()
    keep: KeepSettings = KeepSettings()

    @property
    def faces_gate(self) -> bool:
        """False for a sweep's trial, which is scored on its tuning groups and on nothing else. It
        skips the named sets, reasoning, benchmarks, the gate and the report."""
        return not self.data.tuning
