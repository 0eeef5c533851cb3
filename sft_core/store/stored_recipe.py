"""A recipe as a champion or a validation stores it."""

import json
import logging
from functools import lru_cache
from typing import Self

from pydantic import JsonValue, RootModel, ValidationError

from sft_core.base.errors import Failure
from sft_core.config.setting_changes import changed_keys
from sft_core.config.settings import Recipe

log = logging.getLogger(__name__)


class StoredRecipe(RootModel[dict[str, JsonValue]], frozen=True):
    """A recipe as plain JSON, kept as written, so that a new setting changes no stored format."""

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        return cls(recipe.model_dump(mode="json"))

    def settings(self) -> Recipe:
        """The recipe as typed settings, ignoring any keys that this version does not know."""
        return _settings(self.model_dump_json())


@lru_cache(maxsize=64)
def _settings(stored: str) -> Recipe:
    values = json.loads(stored)
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        problems = {".".join(map(str, each["loc"])): each for each in error.errors()}
    for key, problem in problems.items():
        if problem["type"] != "extra_forbidden":
            raise Failure(f"A model was stored by a newer sft, with another {key}. Upgrade.")
    unknown = {key: problem["input"] for key, problem in problems.items()}
    if ignored := ", ".join(key for key, _, _ in changed_keys(unknown, {})):
        log.warning("A newer sft stored a model with %s, which this one ignores", ignored)
    return Recipe.model_validate(values, extra="ignore")
