"""The exact data and models of one run. A retry keeps them, whatever has arrived since."""

from pathlib import Path

from sft_core.data.sources import HubPin, Pin, pin_sources
from sft_core.errors import BadInput
from sft_core.model.files import pin_model, read_chat_template
from sft_core.recipe import Resolved
from sft_core.settings import Recipe, Source
from sft_core.store.digests import digest_of
from sft_core.store.documents import Document
from sft_core.store.home import Home
from sft_core.store.models import ModelPin
from sft_core.training.start import Start, pin_start


class Pins(Document):
    asked_for: str
    """A digest of the settings that were resolved. If someone edits those, the pins lapse."""
    data: tuple[Pin, ...]
    model: ModelPin
    chat_template: str | None
    start: Start | None = None
    sets: dict[str, tuple[Pin, ...]] = {}
    problems: tuple[Pin, ...] = ()

    @property
    def data_revisions(self) -> dict[str, str]:
        return {
            each.location: each.commit if isinstance(each, HubPin) else each.digest
            for each in self.data
        }


def pin(recipe: Recipe) -> Pins:
    """What the data steps need."""
    return Pins(
        asked_for=_asked_for(recipe),
        data=pin_sources(recipe.data),
        chat_template=read_chat_template(recipe.model),
        model=pin_model(recipe.model),
    )


def pin_all(home: Home, resolved: Resolved) -> Pins:
    recipe, pins = resolved.recipe, pin(resolved.recipe)
    sets, reasoning = recipe.validation.sets, recipe.validation.reasoning
    return pins.but(
        start=pin_start(home, resolved.line, recipe, pins.model),
        sets={name: _pin_source(recipe, f"sets.{name}", each) for name, each in sets.items()},
        problems=_pin_source(recipe, "reasoning", reasoning) if reasoning else (),
    )


def saved_pins(file: Path, recipe: Recipe) -> Pins | None:
    try:
        pins = Pins.load(file)
    except (OSError, ValueError):
        return None
    return pins if pins.asked_for == _asked_for(recipe) else None


def _pin_source(recipe: Recipe, key: str, source: Source) -> tuple[Pin, ...]:
    try:
        return pin_sources(source.in_place_of(recipe.data))
    except BadInput as error:
        message = str(error).replace("data.splits.train", "data.split")
        for name in Source.model_fields:
            message = message.replace(f"data.{name}", f"validation.{key}.{name}")
        raise BadInput(message) from None


def _asked_for(recipe: Recipe) -> str:
    source = set(Source.model_fields)
    sections = {
        "model": {"name", "revision", "chat_template"},
        "data": {"path", "revision", "config", "splits", "format"},
        "train": {"init_from"},
        "validation": {"sets": {"__all__": source}, "reasoning": source},
    }
    return digest_of(recipe.model_dump(mode="json", include=sections))  # type: ignore[arg-type]
