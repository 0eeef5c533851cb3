"""What the train step hands to its worker, and the memory that it is forecast to take.

The settings come in two parts: those that decide the weights, and so the cache key, and those that
change only how the work is done. Importable without torch.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn, Self

import numpy as np
from pydantic import JsonValue

from sft_core.base.errors import Failure, Transient
from sft_core.base.frozen import Document, Frozen
from sft_core.config.settings import LoraSettings, Recipe, TrainSettings
from sft_core.config.settings.train import NOT_IN_KEY, affecting_weights
from sft_core.host.hardware import Device, chosen_gpus, host_memory
from sft_core.host.torch_build import check_torch
from sft_core.memory.budget import BUCKET, Budget, Setup
from sft_core.memory.forecast import Forecast, LongestRow, Remedy, forecast
from sft_core.memory.memory_profile import MemoryProfile, try_profile
from sft_core.model.spec import Extra, Numerics, Runtime, extras_of, numerics_for, runtime_for
from sft_core.objectives import expected_form, objective_for, reads_pairs
from sft_core.store import Home
from sft_core.store.models import Increment, ModelPin
from sft_core.text.token_rows import TokenRows

# Raise this when the same settings and rows would give other weights. It costs users a retraining.
VERSION = "1"

OOM_ADVICE = (
    "Try train.zero_stage=3, train.offload=true, model.quantize=4bit, a lower lora.rank or "
    "data.max_length, or more GPUs."
)
_FALLBACK_FILE = "relief.json"
# For a recipe without `data.max_length`, whose model may accept a million tokens.
_ASSUMED_TOKENS = 4096


class Selection(Frozen):
    """How the best weights are picked, for `train.keep_best`."""

    eval_steps: int
    max_rows: int | None
    patience: int | None = None


class TrainingSettings(Frozen):
    """Settings that decide the trained weights, and so make up the cache key."""

    model: Numerics
    lora: LoraSettings | None
    lora_extras: tuple[Extra, ...] | None = None
    """What `lora.modules` names besides linear layers. Releases left those out, under this key."""
    epochs: float | None
    max_steps: int | None
    batch_size: int
    learning_rate: float
    seed: int
    beta: float | None = None
    """Set for DPO."""
    router_loss: float | None = None
    adam_8bit: bool
    keep_best: Selection | None
    extra: dict[str, JsonValue]
    deepspeed: dict[str, JsonValue]
    increment: Increment | None = None
    """It overrides the number of steps and the learning rate's schedule of the full training."""

    @property
    def adapts_experts(self) -> bool:
        """Whether the recipe asks for that. On some models PEFT takes `all-linear` to the experts
        too, and a released recipe of that kind must keep its weights."""
        return "experts" in (self.lora_extras or ())


class ExecutionSettings(Frozen):
    """Settings that change how training runs, not its result. They are not in the cache key."""

    runtime: Runtime
    base: ModelPin
    train: TrainSettings
    """The recipe's section. Read whatever decides the weights from `TrainingSettings` instead."""
    eval_rows: int | None


class Job(Frozen):
    settings: TrainingSettings
    execution: ExecutionSettings
    rows: Path
    holdout: Path
    weights: Path
    tokenizer: Path
    start: Path | None = None
    """The model that `train.init_from` names, or for an increment the champion."""
    order: Path | None = None
    """For an increment, an array of its examples in turn."""
    reference: Path | None = None
    holdout_reference: Path | None = None
    """For DPO, the reference's scores of the pairs in `rows`, and of those in `holdout`."""
    table: Path | None = None
    """The rows before they were rendered, if some of them are junk."""
    output: Path
    work: Path


class OomFallback(Document):
    """How the next attempt saves memory after one ran out of it. The batch size never changes."""

    checkpointing: bool = False
    max_tokens: int | None = None

    @classmethod
    def of(cls, work: Path) -> Self:
        return cls.load(work / _FALLBACK_FILE) if (work / _FALLBACK_FILE).exists() else cls()

    def escalate(self, work: Path, tokens: int, sequences: int, may_checkpoint: bool) -> NoReturn:
        """Save the next remedy for a micro-batch that did not fit, and end this attempt."""
        if may_checkpoint:
            more, remedy = self.but(checkpointing=True), "checkpoints its activations"
        elif sequences > 1:
            more, remedy = self.but(max_tokens=tokens // 2), f"holds at most {tokens // 2:,}"
        else:
            raise Failure(f"Out of memory, even for one row of {tokens:,} tokens. {OOM_ADVICE}")
        more.save(work / _FALLBACK_FILE)
        raise Transient(f"Out of memory at {tokens:,} tokens. The next attempt {remedy}.")


def settings_for(recipe: Recipe, weights: Path | None = None) -> TrainingSettings:
    """`weights` is the base model's folder. Without it, `lora_extras` is not known."""
    extras = extras_of(recipe.lora.modules, weights) if weights and recipe.lora.rank else ()
    train = recipe.train
    best = Selection(
        eval_steps=train.eval_steps or 0,
        max_rows=recipe.validation.max_rows,
        patience=train.patience,
    )
    return TrainingSettings(
        max_steps=train.max_steps,
        batch_size=train.batch_size,
        learning_rate=train.learning_rate,
        seed=train.seed,
        beta=train.beta if reads_pairs(recipe) else None,
        router_loss=train.router_loss,
        model=numerics_for(recipe),
        lora=recipe.lora if recipe.lora.rank else None,
        lora_extras=extras or None,
        epochs=None if train.max_steps else train.epochs,
        adam_8bit=train.adam_8bit and not recipe.lora.rank,
        keep_best=best if train.keep_best else None,
        extra={key: value for key, value in train.extra.items() if key not in NOT_IN_KEY},
        deepspeed=affecting_weights(train.deepspeed),
    )


def execution_for(home: Home, recipe: Recipe, base: ModelPin) -> ExecutionSettings:
    runtime, eval_rows = runtime_for(home, recipe, training=True), recipe.validation.max_rows
    return ExecutionSettings(runtime=runtime, base=base, train=recipe.train, eval_rows=eval_rows)


def memory_setup(settings: TrainingSettings, execution: ExecutionSettings, device: Device) -> Setup:
    """The settings that decide memory use. `train.deepspeed` and `train.extra` take precedence."""
    own: Any = execution.train.deepspeed.get("zero_optimization") or {}
    stage, bucket = own.get("stage", execution.train.zero_stage), own.get("reduce_bucket_size")
    optimizer = str(settings.extra.get("optim", "8bit" if settings.adam_8bit else ""))
    checkpointing = execution.train.extra.get("activation_checkpointing")

    def offloads(what: str) -> bool:
        place = (own.get(f"offload_{what}") or {}).get("device")
        return execution.train.offload if place is None else place != "none"

    def pins(what: str) -> bool:
        return (own.get(f"offload_{what}") or {}).get("pin_memory", True)

    return Setup(
        device=device,
        ranks=execution.runtime.processes,
        host_bytes=host_memory() // execution.runtime.nodes[0].processes,
        numerics=settings.model,
        lora_rank=settings.lora.rank if settings.lora else 0,
        zero_stage=stage,
        offload_optimizer=stage > 0 and offloads("optimizer"),
        offload_weights=stage == 3 and offloads("param"),
        bucket=int(bucket) if isinstance(bucket, int | float) else BUCKET,
        pin_memory=any(pins(what) for what in ("optimizer", "param") if offloads(what)),
        eight_bit_states="8bit" in optimizer,
        checkpointing=None if checkpointing is None else bool(checkpointing),
    )


def forecast_for(
    home: Home, recipe: Recipe, model: ModelPin, profile: MemoryProfile, row: LongestRow
) -> Forecast:
    """Whether the recipe fits this host's devices, with `row` as its longest."""
    execution = execution_for(home, recipe, model)
    setup = memory_setup(settings_for(recipe), execution, execution.runtime.device)
    result = forecast(Budget(profile.footprint, setup), row).but(adapts=profile.adapts)
    # On a mixed host, it may be only the smallest card that is in the way.
    larger = [gpu.index for gpu in chosen_gpus(recipe.train) if gpu.memory > setup.device.memory]
    if result.verdict == "fits" or not larger or recipe.train.hostfile or recipe.train.processes:
        return result
    without = recipe.but(train=recipe.train.but(devices=tuple(larger)))
    if (other := forecast_for(home, without, model, profile, row)).verdict != "fits":
        return result
    remedy = Remedy(settings=(f"train.devices={','.join(map(str, larger))}",), bytes=other.bytes)
    return result.but(remedies=(remedy, *result.remedies))


def longest_allowed(recipe: Recipe, profile: MemoryProfile) -> LongestRow:
    """The longest row that the recipe allows. It is assumed until the rows have been tokenized."""
    tokens = recipe.data.max_length or _ASSUMED_TOKENS
    share = objective_for(recipe, expected_form(recipe)).trained_share
    answers = 2 if reads_pairs(recipe) else 1  # The limit is on each, and they may share little.
    return LongestRow(tokens=answers * min(tokens, profile.longest or tokens), labelled=share)


def planned_memory(
    home: Home, recipe: Recipe, model: ModelPin, rows: Path | None
) -> Forecast | None:
    """The forecast for `sft plan`, which stores nothing. `rows` are the tokenized rows, if any."""
    check_torch(recipe.train)  # Or the forecast would be for devices that the run cannot use.
    with TemporaryDirectory() as scratch:
        profile = try_profile(
            home, recipe, model, lambda w: w.find(home) or w.do(Home(Path(scratch)))
        )
    if not profile:
        return None
    row = longest_allowed(recipe, profile)
    if rows and (rows / "ids").stat().st_size:
        tokenized = TokenRows(rows)
        row = LongestRow.of(*tokenized.longest_of(np.arange(len(tokenized))))
    return forecast_for(home, recipe, model, profile, row)
