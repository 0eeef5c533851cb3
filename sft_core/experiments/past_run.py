"""A past run's own settings and pinned data, from which its steps can be done again."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple, get_args

from sft_core.base.errors import BadInput, Failure, file_listing
from sft_core.base.frozen import Frozen
from sft_core.base.locations import moved
from sft_core.config.layers import changed_keys
from sft_core.config.recipe import Resolved, start_folder
from sft_core.config.settings import Recipe
from sft_core.config.settings.data import TooLong, TrainOn
from sft_core.data.pinning import FileChanged, Pin, fetch
from sft_core.pipeline.pins import PINS, Pins
from sft_core.store import Home, Output
from sft_core.store.models import StoredRecipe
from sft_core.store.runs import RunRecord, StepRecord, find_run
from sft_core.training.stats import TrainingStats


class PastRun(NamedTuple):
    """A run that has trained a model, with the settings and the pins that it had."""

    record: RunRecord
    resolved: Resolved
    pins: Pins

    @property
    def name(self) -> str:
        return self.record.id[:8]

    @property
    def settings(self) -> dict[str, Any]:
        """With the defaults of keys that are newer than the run."""
        return self.resolved.recipe.model_dump(mode="json")

    @property
    def training(self) -> StepRecord:
        return next(step for step in self.record.steps if step.name == "train")

    @property
    def stats(self) -> TrainingStats:
        """From the run record, which outlives the training's output."""
        return TrainingStats.model_validate(self.training.figures)

    @property
    def trained(self) -> Output | None:
        """None if `sft gc` has deleted it."""
        return Output.at(self.training.output) if self.training.output else None

    @property
    def environment(self) -> dict[str, str]:
        """That of the training, which an earlier run may have done."""
        trained = self.trained
        # Of a training that recorded none, the manifest has the libraries.
        return training_environment(self.stats, trained.manifest.libraries if trained else {})

    def check_data(self) -> None:
        """Raise an error that names each pinned file which is gone or has changed."""
        pins = self.pins
        lists = (pins.data, *pins.sources.values(), *pins.sets.values(), pins.problems)
        lost: dict[str, list[str]] = {}
        for pin in dict.fromkeys(pin for each in lists for pin in each):
            if how := _how_lost(pin):
                lost.setdefault(how, []).append(pin.location)
        if lost:
            lines = (f"\n  {how}: {file_listing(files, 20)}" for how, files in lost.items())
            raise BadInput(f"The data of run {self.name} is no longer as it was.{''.join(lines)}")


def load_past_run(home: Home, run: str) -> PastRun:
    """Raises `BadInput` for a run that is unknown, or has not finished a training."""
    record = find_run(home, run)
    if record.state == "running":
        raise BadInput(f"Run {record.id[:8]} is still going.")
    pins = Pins.stored(home, home.runs / record.id / PINS)
    if not (record.model and record.settings and pins):
        advice = f" `sft resume {record.id[:8]}` goes on with it." * (record.state == "failed")
        raise BadInput(f"Run {record.id[:8]} did not get as far as training a model.{advice}")
    settings = record.settings
    if record.folder and not record.folder.exists():  # The project has moved, perhaps to here.
        settings = moved(settings, record.folder, start_folder())
        pins = Pins(**moved(pins.model_dump(mode="json"), record.folder, start_folder()))
    recipe, demo = StoredRecipe(settings).settings(), record.request.get("demo", False)
    resolved = Resolved(recipe=recipe, demo=demo, track=record.line or record.recipe)
    return PastRun(record, resolved, pins)


def common_scoring(recipe: Recipe, runs: Sequence[PastRun]) -> Recipe:
    """The recipe, but scoring only the tokens that all these runs would score. A loss on more
    would favour the run that was trained on them."""
    sections = [run.resolved.recipe.data for run in runs]
    data = recipe.data.but(
        train_on=max((each.train_on for each in sections), key=get_args(TrainOn).index),
        max_length=min(filter(None, (each.max_length for each in sections)), default=None),
        too_long=min((each.too_long for each in sections), key=get_args(TooLong).index),
    )
    return recipe.but(data=data)


class SettingChange(Frozen):
    key: str
    first: Any
    second: Any


def changes(first: dict[str, Any], second: dict[str, Any]) -> tuple[SettingChange, ...]:
    return tuple(
        SettingChange(key=key, first=a, second=b) for key, a, b in changed_keys(first, second)
    )


def training_environment(stats: TrainingStats, otherwise: dict[str, str]) -> dict[str, str]:
    """From a training's figures, what might change its weights without being a setting."""
    own = {
        "dtype": stats.dtype,
        "processes": stats.processes,
        "path": stats.path,
        "attention": stats.attention,
        "micro_batch_tokens": stats.micro_batch_tokens,
    }
    return (stats.environment or otherwise) | {name: str(value) for name, value in own.items()}


def environment_changes(first: dict[str, str], second: dict[str, str]) -> tuple[SettingChange, ...]:
    """What only one of them recorded is not known to differ."""
    return tuple(each for each in changes(first, second) if each.first and each.second)


def _how_lost(pin: Pin) -> Literal["changed", "gone"] | None:
    """A file that has only grown still has its pinned bytes."""
    try:
        with TemporaryDirectory() as scratch:
            list(fetch([pin], Path(scratch)))
    except FileChanged:
        return "changed"
    except (BadInput, FileNotFoundError):
        return "gone"
    except OSError as error:
        raise Failure(f"{pin.location} cannot be read: {error}") from None
    return None
