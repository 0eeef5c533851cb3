"""`sft.json`, in an exported folder: which model it is, and how to write a prompt for it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from sft_core.base.digests import digest_of, file_digest
from sft_core.base.frozen import Document
from sft_core.config.settings import Recipe
from sft_core.store.models import WEIGHT_FILES, ModelRecord, RowForm, StoredRecipe

METADATA_FILE = "sft.json"

_FOR_PROMPTS = {"prompt_template", "responses", "verdict", "strip_thinking", "fold_system"}
_FOR_PROMPTS |= {"train_on", "allow_control_tokens", "max_length", "columns"}
# No other setting is written or read. A downloaded file must not turn on `trust_remote_code`.
_KEPT: Any = {
    "name": True,
    "model": {"dtype", "quantize", "template_options"},
    "data": _FOR_PROMPTS,
}


class ExportMetadata(Document):
    model: str
    """The model's id. The first release wrote nothing else."""
    form: RowForm | None = None
    recipe: dict[str, Any] | None = None
    """The settings that decide the model's prompts, responses and precision."""
    weights: str | None = Field(default=None, exclude_if=lambda digest: digest is None)
    """The digest of the weights, unless they are an adapter that the model's id checks."""
    trained: str | None = Field(default=None, exclude_if=lambda digest: digest is None)
    """For an adapter whose layers were renamed, the digest that it had. The id is made from it."""

    @classmethod
    def of(
        cls,
        model: ModelRecord,
        exported: Iterable[Path] | None = None,
        trained: Iterable[Path] | None = None,
    ) -> Self:
        """`exported` has the files of a whole model, or of a renamed copy of `trained`."""
        data = model.recipe.data
        columns = {role: name for role, name in data.row_columns.items() if role != "answer"}
        recipe = model.recipe.but(data=data.but(columns=columns))
        return cls(
            model=model.id,
            form=model.form,
            recipe=_kept(recipe),
            weights=None if exported is None else weights_digest(exported),
            trained=None if trained is None else weights_digest(trained),
        )

    def settings(self) -> dict[str, Any] | None:
        """`recipe`, checked, and without the keys of a later version."""
        if self.recipe is None:
            return None
        named = {**self.recipe, "model": {**self.recipe.get("model", {}), "name": self.model}}
        return _kept(StoredRecipe(named).settings())


def weights_digest(files: Iterable[Path]) -> str:
    return digest_of({file.name: file_digest(file) for file in files if file.match(WEIGHT_FILES)})


def _kept(recipe: Recipe) -> dict[str, Any]:
    return recipe.model_dump(mode="json", include=_KEPT)
