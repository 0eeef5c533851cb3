"""The exact data and model of one run. A retry keeps them, whatever has arrived since."""

from pathlib import Path

from sft_core.data.sources import Pin, pin_sources
from sft_core.model.files import pin_model, read_chat_template
from sft_core.settings import Recipe
from sft_core.store.champions import ModelPin
from sft_core.store.digests import digest_of
from sft_core.store.documents import Document


class Pins(Document):
    asked_for: str
    """A digest of the settings that were resolved. If someone edits those, the pins lapse."""
    data: tuple[Pin, ...]
    model: ModelPin
    chat_template: str | None


def pin(recipe: Recipe) -> Pins:
    return Pins(
        asked_for=_asked_for(recipe),
        data=pin_sources(recipe.data),
        chat_template=read_chat_template(recipe.model),
        model=pin_model(recipe.model),
    )


def saved_pins(file: Path, recipe: Recipe) -> Pins | None:
    try:
        pins = Pins.load(file)
    except (OSError, ValueError):
        return None
    return pins if pins.asked_for == _asked_for(recipe) else None


def _asked_for(recipe: Recipe) -> str:
    sections = {
        "model": {"name", "revision", "chat_template"},
        "data": {"path", "revision", "config", "splits", "format"},
    }
    return digest_of(recipe.model_dump(mode="json", include=sections))
