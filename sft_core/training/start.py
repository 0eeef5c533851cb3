"""Pinning and copying the model that training continues from, which `train.init_from` names."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sft_core.base.digests import source_version
from sft_core.base.errors import BadInput
from sft_core.config.layers import differences
from sft_core.config.settings import Recipe
from sft_core.config.settings.train import CHAMPION
from sft_core.model.files import fetch_files, is_gone, pin_files, weights_digest
from sft_core.store import Figures, Home, Work
from sft_core.store.champions import Champion, champion_folder, read_champions
from sft_core.store.models import GROUPS, ROW_IDS, ModelPin, Start

log = logging.getLogger(__name__)

_KEY = "train.init_from"
_FILES = ("adapter_config.json", "config.json", "*.safetensors", "*.index.json", "*.py")


def pin_start(home: Home, tracks: Sequence[str], recipe: Recipe, base: ModelPin) -> Start | None:
    """`champion` is that of the first of the `tracks` whose champion this recipe can continue."""
    if (name := recipe.train.init_from) is None:
        return None
    if name != CHAMPION:
        return Start(model=pin_files(_KEY, name, None, "adapter_config.json"))
    champions = {track: it for track in tracks if (it := read_champions(home, track).current)}
    for track, champion in champions.items():
        if _can_continue(champion, recipe, base):
            log.info("Training continues from %s, the champion of %s", champion.tag, track)
            folder = champion_folder(home, track, champion.id) / "model"
            model = ModelPin(name=str(folder), revision=champion.id)
            return Start(model=model, lineage=champion.lineage)
    if champions:
        track, champion = next(iter(champions.items()))
        changes = differences(_shape(champion.recipe), _shape(recipe))
        raise BadInput(
            f"{_KEY}: training cannot continue from {champion.tag}, the champion of {track}: "
            f"{'; '.join(changes)}. Undo that, or start "
            f"from the base model with --set {_KEY}=null until such a model is the champion."
        )
    log.info("%s has no champion yet, so training starts from the base model", tracks[0])
    return None


def _shape(recipe: Recipe) -> dict[str, Any]:
    """The settings that a model shares with the one that it continues."""
    lora = recipe.lora
    adapter = {"alpha": lora.alpha, "modules": sorted(lora.modules)} if lora.rank else {}
    return {"model": {"name": recipe.model.name}, "lora": {"rank": lora.rank, **adapter}}


def _can_continue(champion: Champion, recipe: Recipe, base: ModelPin) -> bool:
    return _shape(champion.recipe)["lora"] == _shape(recipe)["lora"] and (
        champion.base.name == base.name
        or (is_gone(champion.base) and weights_digest(base) == champion.base_digest)
    )


def start_work(model: ModelPin) -> Work:
    return Work("start", source_version(("training/start.py",), ()), fetch_start, model)


def fetch_start(model: ModelPin, output: Path) -> Figures:
    """Copy the model, so that a retry still has it if `sft gc` or its owner has deleted it."""
    source = fetch_files(_KEY, model, _FILES)
    if is_gone(model):
        raise BadInput(f"{_KEY}: {model.name} is missing.")
    if not any(source.glob("*.safetensors")):
        raise BadInput(f"{_KEY}: {model.name} has no weights in safetensors format.")
    (output / "start").mkdir()
    # Next to a model that sft trained are lists of the rows it has seen, which the gate needs.
    seen = (*source.parent.glob(GROUPS), *source.parent.glob(ROW_IDS))
    for file in {*seen, *(file for pattern in _FILES for file in source.glob(pattern))}:
        shutil.copyfile(file, output / "start" / file.name)
    return {}
