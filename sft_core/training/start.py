"""`train.init_from`: the model that a training goes on from, pinned and then copied."""

import logging
import shutil
from pathlib import Path

from sft_core.errors import BadInput
from sft_core.frozen import Frozen
from sft_core.model.files import fetch_files, pin_files
from sft_core.settings import CHAMPION, Recipe
from sft_core.store.champions import champion_folder, read_champions
from sft_core.store.home import Home
from sft_core.store.models import GROUPS, Lineage, ModelPin
from sft_core.store.outputs import Figures

log = logging.getLogger(__name__)

_KEY = "train.init_from"
_FILES = ("adapter_config.json", "config.json", "*.safetensors", "*.index.json", "*.py")


class Start(Frozen):
    model: ModelPin
    lineage: Lineage | None = None
    """How it was trained, if it is the champion."""


def pin_start(home: Home, line: str, recipe: Recipe, base: ModelPin) -> Start | None:
    if (name := recipe.train.init_from) is None:
        return None
    if name != CHAMPION:
        return Start(model=pin_files(_KEY, name, None, "adapter_config.json"))
    if not (champion := read_champions(home, line).current):
        return None
    then = champion.recipe.lora.but(dropout=recipe.lora.dropout)
    same_shape = then == recipe.lora or then.rank == recipe.lora.rank == 0
    if not same_shape or champion.base.name != base.name:
        log.warning("The champion has another base model or LoRA, so training starts from the base")
        return None
    folder = champion_folder(home, line, champion.id) / "model"
    return Start(model=ModelPin(name=str(folder), revision=champion.id), lineage=champion.lineage)


def fetch_start(model: ModelPin, output: Path) -> Figures:
    """A copy, which neither `sft gc` nor its owner can take from under a retry."""
    source = fetch_files(_KEY, model, _FILES)
    if not any(source.glob("*.safetensors")):
        raise BadInput(f"{_KEY}: {model.name} has no weights in safetensors format.")
    (output / "start").mkdir()
    # Beside a model of ours lies the list of groups that it has seen, which the gate must know.
    groups = source.parent.glob(GROUPS)
    for file in {*groups, *(file for pattern in _FILES for file in source.glob(pattern))}:
        shutil.copyfile(file, output / "start" / file.name)
    return {}
