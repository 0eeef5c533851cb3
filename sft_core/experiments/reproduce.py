"""`sft reproduce`: trains a run's model again, past the cache, and compares the weights."""

import logging
import shutil
from pathlib import Path
from typing import Any

from sft_core.base.digests import file_digest
from sft_core.base.errors import BadInput, Failure
from sft_core.base.frozen import Frozen
from sft_core.config.recipe import Request, start_folder, with_options, with_settings
from sft_core.experiments.past_run import (
    PastRun,
    SettingChange,
    changes,
    environment_changes,
    load_past_run,
    training_environment,
)
from sft_core.host.child import call_in_child
from sft_core.model.files import is_gone, start_work
from sft_core.objectives import judges_steps
from sft_core.pipeline import preflight
from sft_core.pipeline.data_checks import check_tokenized
from sft_core.pipeline.lazy_steps import LazySteps
from sft_core.pipeline.model_refs import folder_of_run
from sft_core.pipeline.pins import asked_for
from sft_core.pipeline.preloading import preloading_for_training
from sft_core.store import UNBUILT, Home, Output, Work
from sft_core.store.gc import without_gc
from sft_core.store.models import WEIGHT_FILES
from sft_core.store.outputs import KeyParts
from sft_core.store.runs import RunKeys
from sft_core.training.stats import TrainingStats

log = logging.getLogger(__name__)

# Samples are data, and so is a model that training starts from. Those come from the store.
_DONE_AGAIN = ("download", "balance", "template", "tokenize", "train")


class Distance(Frozen):
    tensors: int
    differing: int
    largest: float | None
    """The largest difference in one weight."""
    relative: float | None
    """The norm of the difference, divided by the norm of the run's weights."""


class Reproduction(Frozen):
    run: str
    identical: bool
    distance: Distance | None
    """None if the weights are identical."""
    losses: tuple[float, float]
    """The last training loss of the run, and of its reproduction."""
    same_tokens: bool
    """Whether the data steps gave the training the same bytes again."""
    altered: bool
    """Whether the run's stored files have been changed since it wrote them."""
    settings: tuple[SettingChange, ...]
    environment: tuple[SettingChange, ...]


def reproduce(run: str, overrides: dict[str, Any] | None = None) -> Reproduction:
    with without_gc() as (home, _), preloading_for_training():
        past = load_past_run(home, run)
        stored, again = _stored_model(home, past), _to_train_again(past, overrides)
        then = RunKeys.of(home, past.record.id).keys["train"]
        preflight.check_machine(again.resolved.recipe)
        again.check_data()
        _check_parent(home, again)
        # In work/, a killed reproduction keeps its checkpoints until `sft gc` finds them stale.
        name = f"reproduce-{past.record.id}"
        with home.lock(name, f"another reproduction of run {past.name}"):
            trained = _train(home, Home(home.work(name)), again, then)
            distance = _distance(stored, trained.folder / "model")
            shutil.rmtree(home.work(name))
    stats = TrainingStats.of(trained)
    return Reproduction(
        run=past.record.id,
        identical=distance is None,
        distance=distance,
        losses=(past.stats.loss, stats.loss),
        same_tokens=trained.manifest.key.inputs["rows"] == then.inputs["rows"],
        altered=stored == past.record.model and not past.trained,
        settings=changes(_to_train_again(past, None).settings, again.settings),
        environment=environment_changes(past.environment, training_environment(stats, {})),
    )


def _stored_model(home: Home, past: PastRun) -> Path:
    if folder := folder_of_run(home, record := past.record):
        return folder
    raise Failure(
        f"The model of run {past.name}, in {record.model}, is missing, so there is nothing to "
        "compare with. `sft gc` keeps only keep.runs runs."
    )


def _to_train_again(past: PastRun, overrides: dict[str, Any] | None) -> PastRun:
    """In the precision that the run had, with no trackers, and nothing that is only scored."""
    own, pins = past.resolved.recipe, past.pins
    is_increment = past.record.training.get("mode") == "incremental"
    own = own.but(
        model=own.model.but(dtype=past.stats.dtype),
        train=own.train.but(report_to=(), incremental=is_increment),
    )
    pins = pins.but(parent=pins.parent and pins.parent.but(is_forced=True))
    request = with_settings(Request(recipe=own.name, overrides=overrides))
    recipe = with_options(own.model_dump(mode="json"), request, start_folder())
    if asked_for(recipe) != asked_for(own):
        raise BadInput(
            "A reproduction has the run's own data and models, so --set cannot name any."
        )
    if not recipe.data.decontaminate:
        recipe = recipe.but(validation=recipe.validation.but(sets={}, reasoning=None))
        pins = pins.but(sets={}, problems=())
    return PastRun(past.record, past.resolved.but(recipe=recipe), pins)


def _train(home: Home, scratch: Home, again: PastRun, then: KeyParts) -> Output:
    def do(work: Work) -> Output:
        if work.step not in _DONE_AGAIN:
            return work.do(home)
        if work.step == "train":
            _check_start(again, work, then)
        log.info("Reproducing run %s: %s", again.name, work.step)
        output = work.do(scratch)
        if work.step == "tokenize":
            check_tokenized(output, judges_steps(again.resolved.recipe))
        return output

    return LazySteps(home, again.resolved, do, until="train", pin=again.pins)["train"]


def _check_parent(home: Home, again: PastRun) -> None:
    if not (again.resolved.recipe.train.incremental and (parent := again.pins.parent)):
        return
    if is_gone(pin := parent.pin(home)) and not start_work(pin).find(home):
        raise Failure(
            f"Run {again.name} went on from {parent.champion.tag}, which `sft gc` has deleted "
            "(keep.runs and keep.champions)."
        )


def _check_start(again: PastRun, work: Work, then: KeyParts) -> None:
    if work.inputs["weights"].digest != then.inputs["weights"]:
        raise BadInput(f"The base model of run {again.name}, {again.pins.model.name}, has changed.")
    start = work.inputs.get("start", UNBUILT)
    if start.digest != then.inputs.get("start", "") or (start.digest and start.path == Path()):
        raise BadInput(
            f"Run {again.name} went on from another model than the one that it pinned. If it only "
            "found the champion's training cached, reproduce the champion's own run."
        )


def _distance(first: Path, second: Path) -> Distance | None:
    def digests(folder: Path) -> dict[str, str]:
        return {file.name: file_digest(file) for file in folder.glob(WEIGHT_FILES)}

    if digests(first) == digests(second):
        return None
    found = Distance(**call_in_child("sft_core.model.distance:distance", first, second))
    return found if found.differing else None
