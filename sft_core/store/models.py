"""Descriptions of a model, with everything needed to score it, predict with it or publish it."""

import json
import logging
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, Field, JsonValue, RootModel, ValidationError

from sft_core.base.errors import Failure
from sft_core.base.frozen import Frozen
from sft_core.config.layers import changed_keys
from sft_core.config.settings import Recipe
from sft_core.store.home import Home
from sft_core.store.outputs import Contents, KeyParts, Part, part_of
from sft_core.store.trust import Calibration, Trust

log = logging.getLogger(__name__)

GROUPS, ROW_IDS = "groups.npy", "rows.npy"
"""The ids of the groups and rows that a model was trained on. The first release saved no rows."""
LEARNT = "learnt.parquet"
"""The same rows, with their labels and their tokens' hashes. Neither release saved it."""
ROW_LISTS = (GROUPS, ROW_IDS, LEARNT)
HISTORY, LIVE_HISTORY = "history.json", "history.jsonl"
"""The trainer's log: in a training's output, and until then line by line in its work folder."""
WEIGHT_FILES = "*.safetensors"
REFERENCE = "reference"
"""Beside a model that DPO trained from another than its base: a copy of that one."""


class StoredRecipe(RootModel[dict[str, JsonValue]], frozen=True):
    """A recipe as plain JSON, kept as written, so that a new setting changes no stored format."""

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        return cls(recipe.model_dump(mode="json"))

    def settings(self) -> Recipe:
        """The recipe as typed settings, ignoring any keys that this version does not know."""
        return _parsed_recipe(self.model_dump_json())


class ModelPin(Frozen):
    name: str
    revision: str
    """A commit on the Hub. For a folder, a digest that changes when any file in it is written."""


class Lineage(Frozen, validate_by_name=True, serialize_by_alias=True):
    key_without_start: str = Field(alias="lesson")
    """The cache key of the model's training, computed without the weights that it started from."""
    start: str | None
    """The digest of the weights that it started from, or None for the base model."""
    key: KeyParts | None = Field(default=None, exclude_if=lambda key: key is None)
    """The whole key, unless an earlier release stored the model."""


class Ancestor(Frozen):
    id: str
    tag: str
    new_rows: int | None = None
    """None if it was trained in full."""


class Increment(Frozen):
    """A training that continues from the champion, on new rows and a replay of old ones."""

    ancestors: tuple[Ancestor, ...]
    """From the last full training to that champion."""
    new_rows: int
    order: str
    """A digest of the examples that it takes, in their order."""
    warmup_steps: int
    learning_rate: float
    """The peak, from which it falls linearly to zero."""


class Start(Frozen):
    """The model that `train.init_from` names, from which a training continues."""

    model: ModelPin
    lineage: Lineage | None = None
    """How it was trained, if it is the champion."""


class PromptFrame(Frozen):
    """The text around the question and the solution, in prompts that came ready-made."""

    system: str
    before: str
    between: str
    after: str

    def around(self, question: str, solution: str) -> str:
        return self.before + question + self.between + solution + self.after


class RowForm(Frozen):
    """The format of the rows that a model was trained on."""

    kind: str = "graded"
    labelled: bool = True
    verdicts: tuple[str, ...] = ()
    """How the rows spelled No and Yes, if they came with their own responses."""
    frame: PromptFrame | None = Field(default=None, exclude_if=lambda frame: frame is None)
    """What their prompts have in common, if they came with their own."""
    paired: bool = Field(default=False, exclude_if=lambda paired: not paired)
    """Whether each had a rejected answer too."""
    in_steps: bool = Field(default=False, exclude_if=lambda in_steps: not in_steps)
    """Whether their solutions came as steps."""
    critique_bytes: int | None = Field(default=None, exclude_if=lambda size: size is None)
    """For a critic, a size that none of its critiques exceeded."""


class ModelRecord(Frozen, validate_by_name=True, serialize_by_alias=True):
    """A model's identity and origin: its recipe, base model and data. It holds no file paths."""

    id: str
    """A digest of the trained weights and of the base under them."""
    stored_recipe: StoredRecipe = Field(alias="recipe")
    base: ModelPin
    data: dict[str, str] = {}
    """The revision of each source."""
    form: RowForm = RowForm()
    lineage: Lineage | None = None
    trust: Trust | None = Field(default=None, exclude_if=lambda trust: trust is None)
    """For a verifier that has been validated, unless that was by an earlier release."""

    @property
    def recipe(self) -> Recipe:
        return self.stored_recipe.settings()

    @property
    def calibration(self) -> Calibration | None:
        return self.trust.calibration if self.trust else None

    @property
    def increment(self) -> Increment | None:
        """None for a model that was trained in full."""
        own = self.lineage and self.lineage.key and self.lineage.key.settings.get("increment")
        return Increment.model_validate(own) if own else None

    def record(self) -> dict[str, Any]:
        """The fields of `ModelRecord` alone, for building a `Champion` from a `Model` or back."""
        return {name: getattr(self, name) for name in ModelRecord.model_fields}

    def with_section(self, section: str, settings: BaseModel) -> Self:
        sections = self.stored_recipe.root | {section: settings.model_dump(mode="json")}
        return self.but(stored_recipe=StoredRecipe(sections))


class Model(ModelRecord):
    """A model that can be loaded: its record, and where its tokenizer and weights are on disk."""

    tokenizer: Part
    weights: Part
    """The base model's weights. `trained` is the adapter or the fully trained weights, if any."""
    trained: Part | None
    reference: Part | None = Field(default=None, exclude_if=lambda part: part is None)
    """Its `REFERENCE`, if it has one."""
    exported: Part | None = Field(default=None, exclude=True)
    """The same model as a whole in another form, merged or a GGUF, which is then what is run."""

    @property
    def is_adapter(self) -> bool:
        return self.trained is not None and self.recipe.lora.rank > 0 and not self.exported

    @property
    def parts(self) -> dict[str, Part]:
        if self.trained and self.is_adapter:
            return {"weights": self.weights, "adapter": self.trained}
        return {"weights": self.exported or self.trained or self.weights}

    @property
    def folder(self) -> Path:
        assert self.trained
        return self.trained.path

    def groups(self) -> np.ndarray:
        """The ids of the groups of rows that the model was trained on."""
        return np.load(self.folder.parent / GROUPS) if self.trained else np.array([], np.uint64)

    def row_ids(self) -> np.ndarray:
        is_saved = self.trained and (self.folder.parent / ROW_IDS).exists()
        return np.load(self.folder.parent / ROW_IDS) if is_saved else np.array([], np.uint64)

    def relocated(self, home: Home) -> Self:
        parts = {"tokenizer": self.tokenizer, "weights": self.weights, "trained": self.trained}
        parts |= {"reference": self.reference}
        return self.but(**{n: p and p.but(path=home.relocated(p.path)) for n, p in parts.items()})

    def untrained(self) -> Self:
        """The base model, or for DPO the model that training started from."""
        identity = (self.reference or self.weights).digest
        return self.but(
            id=identity, trained=self.reference, exported=None, lineage=None, trust=None
        )

    def scoring_recipe(self, now: Recipe) -> Recipe:
        """The recipe to score this model with: `now`, but with the model's own prompt and dtype.
        `now` still decides which tokens are scored, or models' losses would not be comparable."""
        keys = ("train_on", "max_length", "too_long", "sources")
        scored = {key: getattr(now.data, key) for key in keys}
        own = self.recipe
        data = own.data.but(**scored)
        model = own.model.but(quantize=None) if self.exported else own.model
        return now.but(objective=own.objective, model=model, lora=own.lora, data=data)


def reference_in(folder: Path, files: Contents) -> Part | None:
    """For a training's output, or a champion's folder."""
    has_one = any(name.startswith(f"{REFERENCE}/") for name in files)
    return part_of(folder, files, REFERENCE, WEIGHT_FILES) if has_one else None


@lru_cache(maxsize=64)
def _parsed_recipe(stored: str) -> Recipe:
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
