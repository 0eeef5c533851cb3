"""How the arguments of `SFTConfig` relate to a recipe. Importable without torch."""

from pydantic import JsonValue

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
    "set train.deepspeed": {"deepspeed"},
    "set train.share_prefixes": {"packing", "padding_free"},
    "it is called activation_checkpointing": {"gradient_checkpointing"},
    "set model.dtype": {"bf16", "fp16"},
    "set model.chat_template": {"chat_template_path"},
    "set data.max_length": {"max_length"},
    "set data.train_on": {"completion_only_loss", "assistant_only_loss"},
    "set publish.repo_id": {"push_to_hub", "hub_model_id"},
    "set HF_TOKEN in the environment": {"hub_token"},
    "the loss is always cross-entropy": {"loss_type", "label_smoothing_factor"},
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


def affecting_weights(config: dict[str, JsonValue], prefix: str = "") -> dict[str, JsonValue]:
    """The part of `train.deepspeed` that may change the weights."""
    kept: dict[str, JsonValue] = {}
    for key, value in config.items():
        inner = affecting_weights(value, f"{prefix}{key}.") if isinstance(value, dict) else value
        if prefix + key not in _DEEPSPEED_NOT_IN_KEY and (inner or not value):
            kept[key] = inner
    return kept


def without_reserved(extra: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """`train.extra` without its null values. Raises `ValueError` if it has a reserved argument."""
    for key in extra:
        for advice, arguments in _RESERVED.items():
            if key in arguments:
                raise ValueError(f"cannot hold {key}: {advice}")
    return {key: value for key, value in extra.items() if value is not None}
