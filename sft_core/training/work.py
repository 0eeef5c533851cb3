"""Training as cached work: its cache key, and finding an equivalent training that is stored."""

from dataclasses import replace
from typing import Any

from sft_core.base.digests import digest_of
from sft_core.config.settings import Recipe
from sft_core.config.trainer_arguments import affecting_weights
from sft_core.data.tables import SELECTION
from sft_core.store import UNBUILT, Home, Output, Part, Work
from sft_core.store.models import Lineage, ModelPin
from sft_core.store.outputs import MANIFEST, Manifest
from sft_core.training import job, launcher


def train_work(
    home: Home, recipe: Recipe, base: ModelPin, weights: Part, tokenizer: Part, tokens: Output
) -> Work:
    """A training that starts from the base model."""
    # The key needs no tokenizer, as the rows are ids, and rows to measure on only to pick by them.
    keyed, unkeyed = {"rows": tokens.part("train"), "weights": weights}, {"tokenizer": tokenizer}
    if recipe.train.keep_best:
        keyed["holdout"] = tokens.part(SELECTION)
    else:
        unkeyed["holdout"] = tokens.part("holdout")
    how: dict[str, Any] = {name: part.path for name, part in unkeyed.items()}
    how["execution"] = job.execution_for(home, recipe, base)
    settings = job.settings_for(recipe, None if weights == UNBUILT else weights.path)
    return Work("train", job.VERSION, launcher.train, settings, keyed, how)


def continuing(home: Home, work: Work, start: Part | None, lineage: Lineage | None) -> Work:
    """The same training, but from the model `start`. It takes over an equivalent one's cache key if
    that has already begun. `lineage` says how `start` was trained, if it is the champion."""
    equivalents = _equivalents(home, work)

    def starting_from(start: Part | None) -> Work:
        inputs = {**work.inputs, "start": start} if start else work.inputs
        works = [replace(each, inputs=inputs) for each in equivalents]
        for each in works:
            if home.output(each.step, each.key).exists() or home.work(each.key).exists():
                return each
        return works[0]

    # A champion is not trained again on the very rows and settings that made it.
    if start and lineage and lineage.key_without_start in [each.key for each in equivalents]:
        if not lineage.start:
            return starting_from(None)
        if (own := starting_from(UNBUILT.but(digest=lineage.start))).find(home):
            return own
    return starting_from(start)


def lineage_of(trained: Output) -> Lineage:
    inputs = dict(trained.manifest.key.inputs)
    start = inputs.pop("start", None)
    return Lineage(lesson=trained.manifest.key.but(inputs=inputs).digest, start=start)


def _equivalents(home: Home, work: Work) -> list[Work]:
    """The same training under each cache key that it may be stored under. The first release had
    all of `train.deepspeed` in the key, even what cannot change the weights."""
    stored = (Manifest.at(file) for file in home.root.glob(f"outputs/train/*/{MANIFEST}"))
    whole = work.how["execution"].train.deepspeed
    configs = [affecting_weights(whole), whole]
    configs += [each.key.settings.get("deepspeed", {}) for each in stored if each]
    alike = {digest_of(each): each for each in configs if affecting_weights(each) == configs[0]}
    return [replace(work, settings=work.settings.but(deepspeed=each)) for each in alike.values()]
