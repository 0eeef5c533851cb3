"""The names in `lora.modules` that ask for more than linear layers. Importable without torch, since
a training's key has to say whether it adapts those."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

ALL_LINEAR, EXPERTS, EMBEDDINGS, OUTPUT_LAYER = "all-linear", "experts", "embed_tokens", "lm_head"

Extra = Literal["embeddings", "experts"]

# What models call their input embeddings and their output layer.
_TABLE = re.compile(r"embed_(tokens|in|out)|(word_|tok_)?embeddings?|wte|lm_head")
# Most checkpoints have a linear layer for each of an expert's projections. transformers stacks the
# experts as it loads them, and joins the gate's projection to the up projection.
_STACKED_AS = {
    **dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj", "w1", "w3"), "gate_up_proj"),
    **dict.fromkeys(("down_proj", "w2"), "down_proj"),
}


def names_table(name: str) -> bool:
    return bool(_TABLE.fullmatch(name.rpartition(".")[2]))


def names_stack(name: str, stack: str) -> bool:
    """Whether `name` asks for the stacked weights of the experts whose full name is `stack`."""
    place, _, own = name.rpartition(".")
    owner, _, kind = stack.rpartition(".")
    if own == EXPERTS:
        return not place or ends_in(owner, name)
    is_there = not place or ends_in(owner, place)
    return is_there and own in _STACKED_AS and kind in (own, _STACKED_AS[own])


def ends_in(name: str, end: str) -> bool:
    return f".{name}".endswith(f".{end}")


def extras_of(modules: Iterable[str], weights: Path) -> tuple[Extra, ...]:
    """What these names ask of the model in the folder `weights`, besides its linear layers."""
    ends = {name.rpartition(".")[2] for name in modules}
    tables: tuple[Extra, ...] = ("embeddings",) if any(map(names_table, ends)) else ()
    config = weights / "config.json"
    may_ask = ends & {EXPERTS, *_STACKED_AS} and config.exists()
    return (*tables, "experts") if may_ask and is_mixture(config) else tables


def is_mixture(config: Path) -> bool:
    """Whether the model with this config.json is a mixture of experts."""
    return _counts_experts(json.loads(config.read_bytes()))


def _counts_experts(fields: dict[str, Any]) -> bool:
    return any(
        _counts_experts(value)
        if isinstance(value, dict)
        else key.endswith("experts") and value not in (None, 0, 1)
        for key, value in fields.items()
    )
