"""Turning a training job into TRL's arguments and DeepSpeed's configuration."""

from dataclasses import fields
from typing import Any

import torch
from trl import SFTConfig

from sft_core.base.errors import BadInput, did_you_mean
from sft_core.config.layers import merge, nest, value_at
from sft_core.memory.budget import BUCKET
from sft_core.training.job import Job

_STAGE = ("zero_optimization", "stage")


def sft_config(job: Job, steps: int) -> SFTConfig:
    settings, train, runtime = job.settings, job.execution.train, job.execution.runtime
    extra: dict[str, Any] = dict(train.extra)
    if not (runtime.cuda and torch.cuda.get_device_capability() >= (8, 0)):
        extra.pop("tf32", None)

    defaults = {
        "optim": "adamw_bnb_8bit" if settings.adam_8bit else "adamw_torch_fused",
        "logging_first_step": True,
    }
    ours = {
        "output_dir": str(job.work),
        "deepspeed": deepspeed_config(job),
        "use_cpu": not runtime.cuda,
        "bf16": settings.model.dtype == "bfloat16",
        "fp16": settings.model.dtype == "float16",
        "max_steps": steps,
        "learning_rate": settings.learning_rate,
        "seed": settings.seed,
        "save_strategy": "steps" if train.save_steps else "no",
        "save_steps": train.save_steps or 0,
        "eval_strategy": "steps" if train.eval_steps else "no",
        "eval_steps": train.eval_steps,
        "report_to": [],  # No tracker may fail a training: see operations/tracking.py.
        "disable_tqdm": True,
        "logging_nan_inf_filter": False,
        # Our trainer makes the batches, and decides on checkpointing for each of them.
        "per_device_train_batch_size": 1,
        "activation_checkpointing": False,
        "ignore_data_skip": True,
        "max_length": None,
        "dataset_kwargs": {"skip_prepare_dataset": True},
    }
    if settings.increment:
        ours |= settings.increment.model_dump(include={"learning_rate", "warmup_steps"})
        ours |= {"lr_scheduler_type": "linear", "lr_scheduler_kwargs": None}
    return _config(defaults | extra | ours)


def check_extras(extras: list[dict[str, Any]]) -> None:
    """Raise now what a training with any of these as its `train.extra` would raise."""
    for extra in extras:
        _config(extra | {"use_cpu": True, "bf16": False, "tf32": None, "report_to": []})


def _config(arguments: dict[str, Any]) -> SFTConfig:
    known = [field.name for field in fields(SFTConfig)]
    for key in arguments.keys() - known:
        hint = did_you_mean(key, known)
        raise BadInput(f"train.extra.{key} is not an argument of SFTConfig. {hint}")
    try:
        return SFTConfig(**arguments)
    except (ValueError, TypeError) as error:
        raise BadInput(f"train.extra: {error}") from None


def deepspeed_config(job: Job) -> dict[str, Any]:
    stage, offload = job.execution.train.zero_stage, job.execution.train.offload
    to_cpu = {"device": "cpu", "pin_memory": job.execution.runtime.cuda}
    offloaded = ("optimizer", "param")[: 2 if stage == 3 else 1] if offload else ()
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "zero_optimization": {
            "stage": stage,
            **{f"offload_{what}": to_cpu for what in offloaded},
            "reduce_bucket_size": BUCKET,
            "allgather_bucket_size": BUCKET,
            "overlap_comm": False,  # Wrong gradients have been traced to it.
            "stage3_gather_16bit_weights_on_model_save": True,
        },
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # Offloading then needs no compiler.
    }
    merged = merge(config, job.execution.train.deepspeed)
    if job.settings.increment:
        merged.pop("scheduler", None)
    # At stage 0, DeepSpeed divides the gradients by a loss scale that it never multiplied the loss
    # by, so they all but vanish. Stage 1 computes what stage 0 should, in no more memory.
    if job.settings.model.dtype == "float16" and not value_at(merged, _STAGE):
        return merge(merged, nest(_STAGE, 1))
    return merged
