"""The `train` section of a recipe."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, field_validator

from sft_core.base.frozen import Frozen
from sft_core.config.settings.types import Count, Devices, Name, Positive, Whole, listed
from sft_core.config.trainer_arguments import without_reserved

CHAMPION = "champion"


class TrainSettings(Frozen):
    epochs: Positive = 1
    """Passes over the training rows."""
    max_steps: Count | None = None
    """Take exactly this many optimizer steps, whatever `epochs` says."""
    batch_size: Count = 8
    """Examples in one optimizer step, over all processes."""
    micro_batch_size: Count | None = None
    """The most sequences in one forward pass. By default, as many as memory holds."""
    learning_rate: Positive = 2e-5
    """The peak learning rate."""
    seed: Annotated[Whole, Field(lt=2**32)] = 42
    """Seeds the adapter, dropout and the order of rows. It never moves the split."""
    adam_8bit: bool = False
    """Use 8-bit AdamW when every weight is trained."""
    save_steps: Count | None = 200
    """Steps between checkpoints."""
    save_minutes: Positive | None = 15
    """The longest time between checkpoints."""
    stall_minutes: Positive | None = 30
    """A worker that makes no progress for this long is killed, and the step resumes."""
    init_from: Name | None = None
    """Go on from `champion`, or from an adapter in a folder or on the Hub."""
    eval_steps: Count | None = None
    """Steps between measurements of the held-out loss."""
    keep_best: bool = False
    """End with the weights that had the lowest held-out loss. Needs `eval_steps`."""
    processes: Count | None = None
    """DeepSpeed ranks. By default one for each device, or one on a CPU."""
    devices: Devices | None = None
    """The GPUs that the run may use, as nvidia-smi numbers them. By default, all visible ones."""
    hostfile: Name | None = None
    """A DeepSpeed hostfile, to train on several nodes."""
    zero_stage: Annotated[Whole, Field(le=3)] = 2
    """The ZeRO stage."""
    offload: bool = False
    """Keep the optimizer's state, and at stage 3 the weights too, in the CPU's memory."""
    share_prefixes: bool = True
    """Use the fast path, on which rows that start alike are computed once."""
    report_to: Annotated[
        tuple[Literal["wandb", "tensorboard"], ...],
        BeforeValidator(lambda value: [] if value in (None, "none") else listed(value)),
    ] = ()
    """Where else to log the training."""
    extra: Annotated[dict[str, JsonValue], AfterValidator(without_reserved)] = {}
    """Further arguments of TRL's `SFTConfig`."""
    deepspeed: dict[str, JsonValue] = {}
    """Merged into the DeepSpeed configuration."""

    @field_validator("offload", mode="before")
    @classmethod
    def _as_deepspeed_says_it(cls, value: Any) -> Any:
        return {"cpu": True, "none": False, "None": False}.get(str(value), value)
