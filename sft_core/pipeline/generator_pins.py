"""Pinning the models of `sample.models`. `champion:RECIPE` becomes that recipe's model of today."""

from sft_core.base.errors import BadInput
from sft_core.config.recipe import Request, Resolved, built_in_names
from sft_core.config.settings.sampling import CHAMPION_OF
from sft_core.model.files import pin_files
from sft_core.pipeline.resolving import resolve_in
from sft_core.sampling.generators import GeneratorPin
from sft_core.store import Home
from sft_core.store.champions import read_champions, tracks_with_champions
from sft_core.store.models import ModelPin


def pin_generators(home: Home, resolved: Resolved, base: ModelPin) -> dict[str, GeneratorPin]:
    """By their names in the recipe. `base` is the recipe's own base model."""
    data = resolved.recipe.data
    return {
        name: _pin(home, resolved, f"{data.sample_key(source)}.models", name, base)
        for source, settings in data.sampling.items()
        for name in settings.models
    }


def _pin(home: Home, resolved: Resolved, key: str, name: str, base: ModelPin) -> GeneratorPin:
    if not name.startswith(CHAMPION_OF):
        is_base = name == base.name
        return GeneratorPin(base=base if is_base else pin_files(key, name, None, "config.json"))
    track = _track_of(home, resolved, name.removeprefix(CHAMPION_OF))
    is_own = track == resolved.champions_track
    # A trial that has no champion yet starts from that of its recipe.
    for each in (track, *resolved.tracks_to_continue) if is_own else (track,):
        if champion := read_champions(home, each).current:
            return GeneratorPin(base=champion.base, champion=champion, track=each)
    if is_own:
        return GeneratorPin(base=base)
    others = ", ".join(tracks_with_champions(home))
    raise BadInput(
        f"{key} names {name}, but {track} has no champion. Run that recipe first."
        + (others and f" There are champions for {others}.")
    )


def _track_of(home: Home, resolved: Resolved, recipe: str) -> str:
    """`recipe` is a recipe's file, a recipe's name, or the name of any track."""
    if recipe != resolved.recipe.name and (recipe.startswith("/") or recipe in built_in_names()):
        other = resolve_in(home, Request(recipe=recipe, demo=resolved.demo))
        return (
            resolved.champions_track if other.recipe.name == resolved.recipe.name else other.track
        )
    return resolved.champions_track if recipe == resolved.recipe.name else recipe
