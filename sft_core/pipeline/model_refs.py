"""Naming a model: a `ModelRef` is what a user wrote, and a `ModelResolver` finds what it means.

    champion         The model in use on the recipe's track.
    champion:RECIPE  That of another recipe.
    v3, v3-1a2b3c4d  The champion that has this tag.
    5e6f7a8b         The model of the run whose id starts so.
    base             The recipe's model before any training.

Each option or setting takes some of these. A folder or a Hub id needs no store, and is no
`ModelRef`: `model/files.py` pins those.
"""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from sft_core.base.errors import BadInput, Failure, listing
from sft_core.base.frozen import Frozen
from sft_core.config.layers import changed_keys, differences
from sft_core.config.recipe import Request, Resolved, as_yaml, built_in_names
from sft_core.config.settings import ModelSettings, Recipe
from sft_core.config.settings.data import CHAMPION_OF
from sft_core.config.settings.train import CHAMPION
from sft_core.evaluation.validation import Validation
from sft_core.model.files import (
    base_digest,
    base_model,
    is_gone,
    load_champion,
    pin_files,
    pin_model,
    with_base,
)
from sft_core.pipeline.tracks import resolve_in
from sft_core.store import Do, Home, Output
from sft_core.store.champions import (
    Champion,
    champion_folder,
    read_champions,
    tracks_with_champions,
)
from sft_core.store.models import Model, ModelPin, Start
from sft_core.store.runs import VALIDATION, RunRecord, find_run

log = logging.getLogger(__name__)

RefKind = Literal["champion", "champion of", "tag", "run", "base"]

_SPELLINGS: dict[RefKind, str] = {
    "champion": f"{CHAMPION}()",
    "champion of": f"{CHAMPION_OF}(.*)",
    "tag": r"(v\d+(?:-\w+)?)",
    "run": "([0-9a-f-]+)",
    "base": "base()",
}
"""The group of each pattern is the `ModelRef`'s name."""


class ModelRef(Frozen):
    kind: RefKind
    name: str = ""
    """The other recipe, the tag, or the start of the run's id."""

    @classmethod
    def parse(cls, text: str, *kinds: RefKind) -> Self | None:
        """None if the text is none of these kinds."""
        for kind in kinds:
            if found := re.fullmatch(_SPELLINGS[kind], text):
                return cls(kind=kind, name=found[1])
        return None

    @classmethod
    def from_options(cls, run: str | None, tag: str | None = None, base: bool = False) -> Self:
        """The model that one of `--run`, `--tag` and `--base` names, or else the champion."""
        if tag and run:
            raise BadInput("A tag and a run each name a model. Give one of them.")
        if run:
            return cls(kind="run", name=run)
        return cls(kind="tag", name=tag) if tag else cls(kind="base" if base else "champion")


class NamedModel(NamedTuple):
    tag: str
    """What its predictions are marked with."""
    title: str
    """What a sentence calls it."""
    model: Model


class GeneratorPin(Frozen):
    """The exact version of a generator, a model of `sample.models`."""

    base: ModelPin
    champion: Champion | None = None
    track: str = ""
    """The champion's."""


class Parent(Frozen):
    """The champion as a run with `train.incremental` has found it, to which it may add."""

    champion: Champion
    track: str
    follows_rollback: bool
    """Whether a later champion was rolled back."""
    is_forced: bool = False
    """For `sft reproduce`, whose increment stays one under other settings."""

    def pin(self, home: Home) -> ModelPin:
        return _pin_champion(home, self.track, self.champion)


@dataclass(frozen=True)
class ModelResolver:
    """Finds the models that one recipe's options and settings name, as the store is today."""

    home: Home
    resolved: Resolved

    def load(self, ref: ModelRef, do: Do) -> NamedModel:
        recipe = self.resolved.recipe
        if ref.kind == "base":
            return NamedModel("base", "base model", base_model(recipe, pin_model(recipe.model), do))
        if ref.kind == "run":
            record = find_run(self.home, ref.name)
            model = model_of_run(self.home, record, do, recipe.model)
            return NamedModel(f"run-{record.id[:8]}", f"run {record.id[:8]}", model)
        champion = self.champion(ref)
        model = load_champion(self.home, self.resolved.track, champion, do, recipe.model)
        title = f"champion {champion.tag}" if ref.kind == "tag" else "champion"
        return NamedModel(champion.tag, title, model)

    def champion(self, ref: ModelRef) -> Champion:
        return self._tagged(ref.name) if ref.kind == "tag" else self._current()

    def withdrawn(self, ref: ModelRef) -> Path | None:
        """The export of a champion that was rolled back, if that is what a tag names. A rollback
        drops the model's record, but a job that has pinned the tag must still get it."""
        if ref.kind != "tag":
            return None
        track, short_id = self.resolved.track, ref.name.partition("-")[2]
        champions = read_champions(self.home, track)
        if ref.name in (each.tag for each in champions.history):
            return None
        ids = (each for each in champions.rolled_back if each[:8] == short_id)
        folders = (champion_folder(self.home, track, each) / "model" for each in ids)
        return next(filter(Path.exists, folders), None)

    def pin_start(self, base: ModelPin) -> Start | None:
        """The model of `train.init_from`. `champion` is the first that this recipe can continue."""
        key, recipe = "train.init_from", self.resolved.recipe
        if (name := recipe.train.init_from) is None:
            return None
        if not (ref := ModelRef.parse(name, "champion", "champion of")):
            return Start(model=pin_files(key, name, None, "adapter_config.json"))
        if ref.name and (track := self._track_of(ref.name)) != self.resolved.champions_track:
            return self._pin_other_start(track, base)
        tracks = self.resolved.tracks_to_continue
        champions = {it: own for it in tracks if (own := read_champions(self.home, it).current)}
        for track, champion in champions.items():
            if _can_continue(champion, recipe, base):
                log.info("Training continues from %s, the champion of %s", champion.tag, track)
                model = _pin_champion(self.home, track, champion)
                return Start(model=model, lineage=champion.lineage)
        if champions:
            track, champion = next(iter(champions.items()))
            changes = differences(_shape(champion.recipe), _shape(recipe))
            raise BadInput(
                f"{key}: training cannot continue from {champion.tag}, the champion of {track}: "
                f"{'; '.join(changes)}. Undo that, or start "
                f"from the base model with --set {key}=null until such a model is the champion."
            )
        log.info("%s has no champion yet, so training starts from the base model", tracks[0])
        return None

    def _pin_other_start(self, track: str, base: ModelPin) -> Start:
        """Another recipe's champion. It must exist, and have been taught the same turns."""
        key, recipe = "train.init_from", self.resolved.recipe
        if not (champion := read_champions(self.home, track).current):
            raise BadInput(
                f"{key}: {track} has no champion. Run that recipe first.{self._other_tracks()}"
            )
        theirs, ours = (each.model.chat_template for each in (champion.recipe, recipe))
        if not _can_continue(champion, recipe, base) or (theirs and not ours):
            wanted = changed_keys(_shape(recipe), _shape(champion.recipe))
            wanted += [("model.chat_template", ours, theirs)] if theirs and not ours else []
            settings = ", ".join(
                f"{name}={as_yaml(it)}" for name, _, it in wanted if it is not None
            )
            raise BadInput(
                f"{key}: to continue {champion.tag}, the champion of {track}, this recipe needs "
                f"its {settings}."
            )
        log.info("Training starts from %s, the champion of %s", champion.tag, track)
        return Start(model=_pin_champion(self.home, track, champion))

    def pin_parent(self) -> Parent | None:
        """Always the champion of the run's own track, as that is the one it will face."""
        if not self.resolved.recipe.train.incremental:
            return None
        champions = read_champions(self.home, track := self.resolved.track)
        if not (champion := champions.current):
            return None
        follows_rollback = champion.number < champions.promotions
        return Parent(champion=champion, track=track, follows_rollback=follows_rollback)

    def pin_generators(self, base: ModelPin) -> dict[str, GeneratorPin]:
        """The models of each `sample.models`, by their names. `base` is the recipe's own."""
        return {
            name: self._pin_generator(f"{key}.models", name, base)
            for key, settings in self.resolved.recipe.data.generating.items()
            for name in settings.models
            if not settings.is_remote(name)
        }

    def _pin_generator(self, key: str, name: str, base: ModelPin) -> GeneratorPin:
        if not (ref := ModelRef.parse(name, "champion of")):
            is_base = name == base.name
            return GeneratorPin(base=base if is_base else pin_files(key, name, None, "config.json"))
        track = self._track_of(ref.name)
        is_own = track == self.resolved.champions_track
        # A side run that has no champion yet starts from that of its recipe.
        for each in (track, *self.resolved.tracks_to_continue) if is_own else (track,):
            if champion := read_champions(self.home, each).current:
                return GeneratorPin(base=champion.base, champion=champion, track=each)
        if is_own:
            return GeneratorPin(base=base)
        raise BadInput(
            f"{key} names {name}, but {track} has no champion. Run that recipe first."
            f"{self._other_tracks()}"
        )

    def _track_of(self, recipe: str) -> str:
        """`recipe` is a recipe's file, a recipe's name, or the name of any track."""
        own = self.resolved
        if recipe == own.recipe.name:
            return own.champions_track
        if not (recipe.startswith("/") or recipe in built_in_names()):
            return recipe
        other = resolve_in(self.home, Request(recipe=recipe, demo=own.demo))
        return own.champions_track if other.recipe.name == own.recipe.name else other.track

    def _current(self) -> Champion:
        if champion := read_champions(self.home, self.resolved.track).current:
            return champion
        raise BadInput(
            f"{self.resolved.track} has no champion.{self._other_tracks()} Give the --demo, "
            "--model and --data that it was trained with, or name a run with --run."
        )

    def _tagged(self, tag: str) -> Champion:
        self._current()  # A track with no champion at all has its own advice.
        track = self.resolved.track
        history = read_champions(self.home, track).history[::-1]
        champion = next((each for each in history if tag in (each.tag, f"v{each.number}")), None)
        if not champion:
            tags = listing([each.tag for each in history], most=10)
            raise BadInput(f"{track} has no model with the tag {tag!r}. Its tags are {tags}.")
        if not champion_folder(self.home, track, champion.id).exists():
            hint = f" It is also in {champion.published.where}." if champion.published else ""
            raise BadInput(f"{champion.tag} was deleted by `sft gc` (keep.champions).{hint}")
        return champion

    def _other_tracks(self) -> str:
        tracks = tracks_with_champions(self.home)
        return f" There are champions for {', '.join(tracks)}." if tracks else ""


def model_of_run(home: Home, record: RunRecord, do: Do, *known: ModelSettings) -> Model:
    """A promoted model outlasts its run's outputs, in its champion's folder."""
    try:
        model = validation_of(home, record).candidate
    except Failure:
        if not (champion := kept_champion(home, record)):
            raise
        return load_champion(home, record.track, champion, do, *known)
    return with_base(model, do, *known) if model.is_adapter else model


def folder_of_run(home: Home, record: RunRecord) -> Path | None:
    """Where the run's trained weights still are, if anywhere. They are not checked."""
    if record.model and record.model.exists():
        return record.model
    champion = kept_champion(home, record)
    return champion_folder(home, record.track, champion.id) / "model" if champion else None


def validation_of(home: Home, record: RunRecord) -> Validation:
    if not (file := home.runs / record.id / VALIDATION).exists():
        if record.state == "running":
            raise BadInput(f"Run {record.id[:8]} is still going, and has not validated a model.")
        raise BadInput(f"Run {record.id[:8]} did not get as far as validating a model.")
    validation = Validation.load(file)
    model = validation.candidate.relocated(home)
    for part in (model.tokenizer, model.trained):
        if part and not Output.at(part.path.parent):
            missing = "missing. `sft gc` keeps only keep.runs runs"
            state = "damaged" if part.path.exists() else missing
            raise Failure(f"The model of run {record.id[:8]}, in {part.path}, is {state}.")
    report = validation.report and home.relocated(validation.report)
    return validation.but(candidate=model, report=report)


def kept_champion(home: Home, record: RunRecord) -> Champion | None:
    """The champion that has this run's model, if its folder is still there."""
    track = record.track
    validation = Validation.at(home.runs / record.id / VALIDATION)
    champion = validation and read_champions(home, track).find(validation.candidate.id)
    return champion if champion and champion_folder(home, track, champion.id).exists() else None


def _pin_champion(home: Home, track: str, champion: Champion) -> ModelPin:
    folder = champion_folder(home, track, champion.id) / "model"
    return ModelPin(name=str(folder), revision=champion.id)


def _can_continue(champion: Champion, recipe: Recipe, base: ModelPin) -> bool:
    return _shape(champion.recipe)["lora"] == _shape(recipe)["lora"] and (
        champion.base.name == base.name
        or (is_gone(champion.base) and base_digest(base) == champion.base_digest)
    )


def _shape(recipe: Recipe) -> dict[str, Any]:
    """The settings that a model shares with the one that it continues."""
    lora = recipe.lora
    adapter = {"alpha": lora.alpha, "modules": sorted(lora.modules)} if lora.rank else {}
    return {"model": {"name": recipe.model.name}, "lora": {"rank": lora.rank, **adapter}}
