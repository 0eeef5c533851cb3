"""The `train` section of a recipe."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, field_validator

from sft_core.base.frozen import Described
from sft_core.config.settings.types import Count, Devices, Name, Number, Positive, Whole, listed
from sft_core.config.trainer_arguments import without_reserved

CHAMPION = "champion"


class TrainSettings(Described):
    epochs: Positive = 1
    """The number of passes over the training rows."""
    max_steps: Count | None = None
    """Take exactly this many optimizer steps, whatever `train.epochs` says."""
    batch_size: Count = 8
    """The number of examples in one optimizer step, summed over all processes."""
    micro_batch_size: Count | None = None
    """The maximum number of sequences in one forward pass. By default, as many as fit in memory."""
    learning_rate: Positive = 2e-5
    """The peak learning rate."""
    seed: Annotated[Whole, Field(lt=2**32)] = 42
    """The random seed for the adapter, dropout and row order. It does not affect the split."""
    router_loss: Annotated[Number | None, Field(exclude_if=lambda value: value is None)] = None
    """The coefficient of the router's loss. By default the model's with adapted experts, else 0."""
    adam_8bit: bool = False
    """Use 8-bit AdamW when every weight is trained (`lora.rank: 0`)."""
    save_steps: Count | None = 200
    """The number of optimizer steps between checkpoints."""
    save_minutes: Positive | None = 15
    """The maximum number of minutes between checkpoints."""
    stall_minutes: Positive | None = 30
    """After this many minutes without progress, a worker is killed and its step is resumed."""
    init_from: Name | None = None
    """The weights to continue training from: `champion`, or an adapter's folder or Hub id."""
    eval_steps: Count | None = None
    """The number of optimizer steps between measurements of the held-out loss."""
    keep_best: bool = False
    """End with the weights that did best on groups set aside from training. Needs `eval_steps`."""
    processes: Count | None = None
    """The number of training processes (ranks). By default, one for each GPU, or one on a CPU."""
    devices: Devices | None = None
    """The GPUs that the run may use, as nvidia-smi numbers them. By default, all visible ones."""
    hostfile: Name | None = None
    """A DeepSpeed hostfile, to train on several nodes."""
    zero_stage: Annotated[Whole, Field(le=3)] = 2
    """DeepSpeed's ZeRO stage: 1 shards optimizer state, 2 also gradients, and 3 also weights."""
    offload: bool = False
    """Keep the optimizer's state, and at stage 3 the weights too, in the CPU's memory."""
    share_prefixes: bool = True
    """Use the fast path, which computes a prefix that several rows share only once."""
    report_to: Annotated[
        tuple[Literal["wandb", "tensorboard"], ...],
        BeforeValidator(lambda value: [] if value in (None, "none") else listed(value)),
    ] = ()
    """The experiment trackers to send training metrics to."""
    extra: Annotated[dict[str, JsonValue], AfterValidator(without_reserved)] = {}
    """Additional arguments to pass to TRL's `SFTConfig`."""
    deepspeed: dict[str, JsonValue] = {}
    """Settings to merge into the DeepSpeed configuration that sft generates."""

    @field_validator("offload", mode="before")
    @classmethod
    def _accept_deepspeed_spelling(cls, value: Any) -> Any:
        return {"cpu": True, "none": False, "None": False}.get(str(value), value)
