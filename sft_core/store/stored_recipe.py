"""A recipe as a champion or a validation stores it."""

import json
import logging
from functools import lru_cache
from typing import Any, Self, get_args

from pydantic import BaseModel, JsonValue, RootModel, ValidationError

from sft_core.base.errors import Failure
from sft_core.config.setting_changes import changed_keys
from sft_core.config.settings import Recipe

log = logging.getLogger(__name__)


class StoredRecipe(RootModel[dict[str, JsonValue]], frozen=True):
    """Any keys, kept as they were written, so that a new setting changes no stored format."""

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        return cls(recipe.model_dump(mode="json"))

    def settings(self) -> Recipe:
        """Less the keys that this version lacks."""
        return _settings(self.model_dump_json())

    def with_section(self, name: str, section: BaseModel) -> Self:
        return type(self)(self.root | {name: section.model_dump(mode="json")})


@lru_cache(maxsize=64)
def _settings(stored: str) -> Recipe:
    known = _known(values := json.loads(stored), Recipe)
    if unknown := [key for key, _, _ in changed_keys(values, known)]:
        log.warning(
            "A newer sft stored a model with %s, which this one ignores", ", ".join(unknown)
        )
    try:
        return Recipe.model_validate(known)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise Failure(f"A model was stored by a newer sft, with another {key}. Upgrade.") from None


def _known(values: Any, section: type[BaseModel]) -> Any:
    if not isinstance(values, dict):
        return values
    known = {}
    for name in filter(section.model_fields.__contains__, values):
        annotation, value = section.model_fields[name].annotation, values[name]
        for kind in (annotation, *get_args(annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                if isinstance(value, list):
                    value = [_known(each, kind) for each in value]
                elif isinstance(value, dict) and dict is getattr(annotation, "__origin__", None):
                    value = {key: _known(each, kind) for key, each in value.items()}
                else:
                    value = _known(value, kind)
        known[name] = value
    return known
