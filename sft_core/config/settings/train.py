"""The `train` section of a recipe, and how it relates to the options of TRL and DeepSpeed."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, field_validator

from sft_core.base.frozen import Described
from sft_core.config.settings.types import (
    Count,
    Devices,
    Name,
    Number,
    Positive,
    Whole,
    listed,
    omitted_if,
)

CHAMPION = "champion"

_REPLAY, _MAX_INCREMENTS, _BETA = 3, 20, 0.1

# Arguments that `train.extra` refuses, because setting one there would be ignored or would break
# a guarantee. They are listed under the advice that the error gives.
_RESERVED = {
    "set train.learning_rate": {"learning_rate"},
    "set train.epochs": {"num_train_epochs"},
    "set train.max_steps": {"max_steps"},
    "set train.seed": {"seed", "data_seed"},
    "set train.micro_batch_size": {"per_device_train_batch_size", "auto_find_batch_size"},
    "set train.batch_size": {"gradient_accumulation_steps"},
    "set train.save_steps": {"save_steps", "save_strategy"},
    "set train.eval_steps": {"eval_steps", "eval_strategy"},
    "set train.keep_best": {"load_best_model_at_end"},
    "set train.report_to": {"report_to"},
    "set train.beta": {"beta"},
    "set train.deepspeed": {"deepspeed"},
    "set train.share_prefixes": {"packing", "padding_free"},
    "it is called activation_checkpointing": {"gradient_checkpointing"},
    "set model.dtype": {"bf16", "fp16"},
    "set model.chat_template": {"chat_template_path"},
    "set data.max_length": {"max_length"},
    "set data.train_on": {"completion_only_loss", "assistant_only_loss"},
    "set publish.repo_id": {"push_to_hub", "hub_model_id"},
    "set HF_TOKEN in the environment": {"hub_token"},
    "the objective decides the loss": {"loss_type", "label_smoothing_factor"},
    "the pipeline decides it": {
        "output_dir", "use_cpu", "resume_from_checkpoint", "ignore_data_skip", "eos_token",
        "save_only_model", "save_total_limit", "dataset_kwargs", "model_init_kwargs",
        "average_tokens_across_devices", "train_sampling_strategy", "dataloader_drop_last",
    },
}  # fmt: skip

# These change how training runs or logs, not the weights, so they stay out of the cache key.
NOT_IN_KEY = frozenset({
    "activation_checkpointing", "activation_checkpointing_kwargs", "activation_offloading",
    "ddp_timeout", "log_level", "logging_first_step", "logging_steps", "logging_strategy",
    "project", "run_name", "torch_empty_cache_steps",
})  # fmt: skip

# The same for DeepSpeed's configuration, by dotted key.
_DEEPSPEED_NOT_IN_KEY = frozenset({
    "steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler",
    "comms_logger", "tensorboard", "wandb", "comet", "csv_monitor", "aio",
    *(f"zero_optimization.{key}" for key in (
        "reduce_bucket_size", "allgather_bucket_size", "allgather_partitions", "reduce_scatter",
        "contiguous_gradients", "overlap_comm", "stage3_prefetch_bucket_size",
        "stage3_max_live_parameters", "stage3_max_reuse_distance",
        "stage3_param_persistence_threshold", "offload_optimizer.pin_memory",
        "offload_param.pin_memory",
    )),
})  # fmt: skip


def _without_reserved(extra: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """`train.extra` without its null values. Raises `ValueError` if it has a reserved argument."""
    for key in extra:
        for advice, arguments in _RESERVED.items():
            if key in arguments:
                raise ValueError(f"cannot hold {key}: {advice}")
    return {key: value for key, value in extra.items() if value is not None}


class TrainSettings(Described):
    epochs: Positive = 1
    """The number of passes over the training rows."""
    max_steps: Count | None = None
    """Take exactly this many optimizer steps, whatever `train.epochs` says."""
    batch_size: Count = 8
    """The number of examples in one optimizer step, summed over all processes."""
    micro_batch_size: Count | None = None
    """The most sequences, or pairs, in one forward pass. By default, as many as fit in memory."""
    learning_rate: Positive = 2e-5
    """The peak learning rate."""
    seed: Annotated[Whole, Field(lt=2**32)] = 42
    """The random seed for the adapter, dropout and row order. It does not affect the split."""
    beta: Annotated[Positive, omitted_if(_BETA)] = _BETA
    """For `objective: preference`, DPO's β. A higher one keeps the model nearer its reference."""
    router_loss: Annotated[Number | None, omitted_if(None)] = None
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
    """What to start from: `champion`, `champion:RECIPE`, or an adapter's folder or Hub id."""
    incremental: Annotated[bool, omitted_if(False)] = False
    """Continue from the champion, on the new rows and a replay of old ones, where that is safe."""
    replay: Annotated[Number, omitted_if(_REPLAY)] = _REPLAY
    """With `incremental`, the number of old rows to train on for each new one."""
    max_increments: Annotated[Count, omitted_if(_MAX_INCREMENTS)] = _MAX_INCREMENTS
    """With `incremental`, the number of increments after which a training is full again."""
    eval_steps: Count | None = None
    """The number of optimizer steps between measurements of the held-out loss."""
    keep_best: bool = False
    """End with the weights that did best on groups set aside from training. Needs `eval_steps`."""
    patience: Annotated[Count | None, omitted_if(None)] = None
    """With `keep_best`, stop once this many measurements in a row have not lowered the loss."""
    processes: Count | None = None
    """The number of training processes (ranks). By default, one for each GPU, or one on a CPU."""
    devices: Devices | None = None
    """The GPUs that the run may use, as nvidia-smi numbers them. By default, all visible ones."""
    hostfile: Name | None = None
    """A DeepSpeed hostfile, to train on several nodes. A Slurm job needs none."""
    zero_stage: Annotated[Whole, Field(le=3)] = 2
    """DeepSpeed's ZeRO stage: 1 shards optimizer state, 2 also gradients, and 3 also weights."""
    offload: bool = False
    """Keep the optimizer's state, and at stage 3 the weights too, in the CPU's memory."""
    share_prefixes: bool = True
    """Use the fast path, which computes a prefix that several rows share only once."""
    report_to: Annotated[
        tuple[Literal["mlflow", "wandb", "tensorboard"], ...],
        BeforeValidator(lambda value: [] if value in (None, "none") else listed(value)),
    ] = ()
    """The experiment trackers that get the training's curves, the metrics and the decision."""
    extra: Annotated[dict[str, JsonValue], AfterValidator(_without_reserved)] = {}
    """Additional arguments to pass to TRL's `SFTConfig`."""
    deepspeed: dict[str, JsonValue] = {}
    """Settings to merge into the DeepSpeed configuration that sft generates."""

    @field_validator("offload", mode="before")
    @classmethod
    def _accept_deepspeed_spelling(cls, value: Any) -> Any:
        return {"cpu": True, "none": False, "None": False}.get(str(value), value)


def affecting_weights(config: dict[str, JsonValue], prefix: str = "") -> dict[str, JsonValue]:
    """The part of `train.deepspeed` that may change the weights."""
    kept: dict[str, JsonValue] = {}
    for key, value in config.items():
        inner = affecting_weights(value, f"{prefix}{key}.") if isinstance(value, dict) else value
        if prefix + key not in _DEEPSPEED_NOT_IN_KEY and (inner or not value):
            kept[key] = inner
    return kept
