"""Forecasting a recipe's memory before it runs, and describing that. Importable without torch."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from sft_core.config.settings import Recipe
from sft_core.host.hardware import chosen_gpus
from sft_core.host.torch_build import check_torch
from sft_core.memory.budget import Budget
from sft_core.memory.forecast import Forecast, LongestRow, Remedy, forecast, gigabytes
from sft_core.memory.memory_profile import MemoryProfile, try_profile
from sft_core.store import Home
from sft_core.store.models import ModelPin
from sft_core.text.token_rows import TokenRows
from sft_core.training.job import execution_for, memory_setup, settings_for

# For a recipe without `data.max_length`, whose model may accept a million tokens.
_ASSUMED_TOKENS = 4096


def forecast_for(
    home: Home, recipe: Recipe, model: ModelPin, found: MemoryProfile, row: LongestRow
) -> Forecast:
    execution = execution_for(home, recipe, model)
    setup = memory_setup(settings_for(recipe), execution, execution.runtime.device)
    result = forecast(Budget(found.footprint, setup), row).but(adapts=found.adapts)
    # On a mixed host, it may be only the smallest card that is in the way.
    larger = [gpu.index for gpu in chosen_gpus(recipe.train) if gpu.memory > setup.device.memory]
    if result.verdict == "fits" or not larger or recipe.train.hostfile or recipe.train.processes:
        return result
    without = recipe.but(train=recipe.train.but(devices=tuple(larger)))
    if (other := forecast_for(home, without, model, found, row)).verdict != "fits":
        return result
    remedy = Remedy(settings=(f"train.devices={','.join(map(str, larger))}",), bytes=other.bytes)
    return result.but(remedies=(remedy, *result.remedies))


def longest_allowed(recipe: Recipe, found: MemoryProfile) -> LongestRow:
    """The longest row that the recipe allows. It is assumed until the rows have been tokenized."""
    tokens = recipe.data.max_length or _ASSUMED_TOKENS
    is_classifier = recipe.data.verdict or recipe.data.train_on == "choice"
    return LongestRow(
        tokens=min(tokens, found.longest or tokens), labelled=0 if is_classifier else 1
    )


def planned_memory(
    home: Home, recipe: Recipe, model: ModelPin, rows: Path | None
) -> Forecast | None:
    """The forecast for `sft plan`, which stores nothing. `rows` are the tokenized rows, if any."""
    check_torch(recipe.train)  # Or the forecast would be for devices that the run cannot use.
    with TemporaryDirectory() as scratch:
        found = try_profile(
            home, recipe, model, lambda w: w.find(home) or w.do(Home(Path(scratch)))
        )
    if not found:
        return None
    row = longest_allowed(recipe, found)
    if rows and (rows / "ids").stat().st_size:
        tokenized = TokenRows(rows)
        row = LongestRow.of(tokenized.longest_of(np.arange(len(tokenized))))
    return forecast_for(home, recipe, model, found, row)


def describe(found: Forecast) -> str:
    need, checkpointed = found.need, ", checkpointed" * found.checkpointing
    is_pass = need.working == found.activations
    working = f"a row of {found.row.tokens:,} tokens{checkpointed}" if is_pass else "its step"
    parts = {
        "weights": need.weights,
        "gradients": need.gradients,
        "optimizer": need.optimizer,
        working: need.working,
        "in all": found.bytes,
        "usable": found.usable,
    }
    width = max(map(len, parts))
    lines = [f"Memory for each process, on {found.processes} × {found.device.name}:"]
    lines += [f"  {name:{width}}  {gigabytes(size):>9}" for name, size in parts.items()]
    if found.offloaded:
        lines.append(
            f"Each also keeps {gigabytes(found.offloaded)} in the CPU's memory, of which its share "
            f"is {gigabytes(found.host_bytes)}."
        )
    return "\n".join(filter(None, (*lines, _verdict(found), found.adapts)))


def _verdict(found: Forecast) -> str:
    if found.verdict == "unknown":
        return "The driver does not tell how much memory there is."
    if found.verdict != "fits":
        opening = "Memory may run out." if found.verdict == "tight" else "It does not fit."
        return f"{opening} {found.advice}"
    if found.micro_batch_tokens is None:
        return "That fits, but this model's activations are known only once training starts."
    how = "with" if found.always_checkpoints else "without"
    return (
        f"It fits. A micro-batch holds up to {found.micro_batch_tokens:,} tokens, {how} "
        "activation checkpointing."
    )
