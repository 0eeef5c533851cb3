"""Loading a champion (the promoted model) from its folder, and finding its base model's weights."""

from pathlib import Path

from sft_core.base.errors import Failure
from sft_core.config.settings import ModelSettings, Recipe
from sft_core.model.files import (
    is_gone,
    pin_model,
    read_chat_template,
    tokenizer_work,
    weights_work,
)
from sft_core.store import UNBUILT, Do, Home, Part
from sft_core.store.champions import Champion, champion_folder
from sft_core.store.models import WEIGHT_FILES, Model, StoredRecipe
from sft_core.store.outputs import is_intact, part_of


def load_champion(
    home: Home, track: str, champion: Champion, do: Do, *known: Part | ModelSettings
) -> Model:
    folder = champion_folder(home, track, champion.id)
    if not is_intact(folder, champion.files):
        raise Failure(
            f"The champion in {folder} is {'damaged' if folder.exists() else 'missing'}. Restore "
            f"it, or move {folder.parent} away to start again from the base model."
        )
    model = Model(
        **champion.record(),
        tokenizer=part_of(folder, champion.files, "tokenizer"),
        weights=UNBUILT.but(digest=champion.base_digest),
        trained=part_of(folder, champion.files, "model", WEIGHT_FILES),
    )
    return with_base(model, do, *known) if model.is_adapter else model


def base_model(recipe: Recipe, do: Do) -> Model:
    """The recipe's model before any training."""
    pin, template = pin_model(recipe.model), read_chat_template(recipe.model)
    tokenizer = do(tokenizer_work(recipe.model, pin, template)).part("tokenizer")
    weights = do(weights_work(pin)).part("weights")
    return Model(
        id=weights.digest,
        recipe=StoredRecipe.of(recipe),
        base=pin,
        tokenizer=tokenizer,
        weights=weights,
        trained=None,
    )


def with_base(model: Model, do: Do, *known: Part | ModelSettings) -> Model:
    """The model, with the base weights that match its digest. `known` holds this run's weights or
    `model` settings. They are tried first, since the base model's folder may have moved."""
    digest, base = model.weights.digest, model.base
    for each in known:
        if isinstance(each, Part) and each.digest == digest:
            return model.but(weights=each)
        if isinstance(each, ModelSettings) and is_gone(base) and Path(each.name).is_dir():
            weights = do(weights_work(pin := pin_model(each))).part("weights")
            if weights.digest == digest:
                return model.but(weights=weights, base=pin)
    weights = do(weights_work(base)).part("weights")
    if digest and weights.digest != digest:
        raise Failure(
            f"The base model of {model.id[:8]}, {base.name}, has been changed. Restore it, or give "
            "the recipe another name to start again."
        )
    return model.but(weights=weights)
