"""What the train step hands to its worker. Importable without torch."""

from pathlib import Path

from pydantic import JsonValue

from sft_core.base.frozen import Frozen
from sft_core.config.settings import LoraSettings, Recipe
from sft_core.config.trainer_arguments import NOT_IN_KEY, affecting_weights
from sft_core.model.spec import Numerics, Runtime, numerics_for, runtime_for
from sft_core.store.home import Home
from sft_core.store.models import ModelPin

# Raise this when the same settings and rows would give other weights. It costs users a retraining.
VERSION = "1"


class Selection(Frozen):
    """How the best weights are picked, for `train.keep_best`."""

    eval_steps: int
    max_rows: int | None


class TrainingSettings(Frozen):
    """All that decides the weights."""

    model: Numerics
    lora: LoraSettings | None
    epochs: float | None
    max_steps: int | None
    batch_size: int
    learning_rate: float
    seed: int
    adam_8bit: bool
    keep_best: Selection | None
    extra: dict[str, JsonValue]
    deepspeed: dict[str, JsonValue]


class ExecutionSettings(Frozen):
    """All that does not."""

    runtime: Runtime
    base: ModelPin
    zero_stage: int
    offload: bool
    save_steps: int | None
    save_minutes: float | None
    eval_steps: int | None
    eval_rows: int | None
    report_to: tuple[str, ...]
    deepspeed: dict[str, JsonValue]
    """All of it. The key has only what may change the weights."""
    extra: dict[str, JsonValue]


class Job(Frozen):
    settings: TrainingSettings
    execution: ExecutionSettings
    rows: Path
    holdout: Path
    weights: Path
    tokenizer: Path
    start: Path | None = None
    """The model that `train.init_from` names."""
    output: Path
    work: Path


def settings_for(recipe: Recipe) -> TrainingSettings:
    train = recipe.train
    best = Selection(eval_steps=train.eval_steps or 0, max_rows=recipe.validation.max_rows)
    return TrainingSettings.taken_from(
        train,
        model=numerics_for(recipe),
        lora=recipe.lora if recipe.lora.rank else None,
        epochs=None if train.max_steps else train.epochs,
        adam_8bit=train.adam_8bit and not recipe.lora.rank,
        keep_best=best if train.keep_best else None,
        extra={key: value for key, value in train.extra.items() if key not in NOT_IN_KEY},
        deepspeed=affecting_weights(train.deepspeed),
    )


def execution_for(home: Home, recipe: Recipe, base: ModelPin) -> ExecutionSettings:
    return ExecutionSettings.taken_from(
        recipe.train,
        runtime=runtime_for(home, recipe, training=True),
        base=base,
        eval_rows=recipe.validation.max_rows,
        extra={key: value for key, value in recipe.train.extra.items() if key in NOT_IN_KEY},
    )
