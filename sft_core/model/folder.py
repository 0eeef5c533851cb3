"""A trained model's folder: making it one that transformers and PEFT load as it is, and `sft.json`,
which says what model an exported folder holds, and how to write a prompt for it."""

import json
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from sft_core.base.digests import digest_of, file_digest
from sft_core.base.frozen import Document
from sft_core.base.locations import is_hub_id
from sft_core.config.settings import Recipe
from sft_core.config.settings.validation import SCORING
from sft_core.model.files import fetch_files
from sft_core.store.models import WEIGHT_FILES, ModelPin, ModelRecord, RowForm, StoredRecipe
from sft_core.text.profile import GENERATION_CONFIG, PROFILE
from sft_core.text.turns import generation_config

METADATA_FILE = "sft.json"
CARD = "README.md"
ADAPTER_CONFIG = "adapter_config.json"
CONFIGS = ("config.json", "tokenizer_config.json")
"""The files that may have an `auto_map`, which names the code that `trust_remote_code` runs."""
_PROCESSOR_FILES = ("*processor_config.json", "audio_tokenizer_config.json")

_FOR_PROMPTS = {"prompt_template", "responses", "verdict", "strip_thinking", "fold_system"}
_FOR_PROMPTS |= {"train_on", "allow_control_tokens", "max_length", "columns", "step_separator"}
# No other setting is written or read. A downloaded file must not turn on `trust_remote_code`.
_KEPT: Any = {
    "name": True,
    "objective": True,
    "model": {"dtype", "quantize", "template_options"},
    "data": _FOR_PROMPTS,
    "validation": SCORING,
}


class ExportMetadata(Document):
    """The contents of `sft.json`. It is uploaded, so a digest that does not apply is left out."""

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


def add_tokenizer(folder: Path, tokenizer: Path) -> None:
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(PROFILE))
    write_json(folder / GENERATION_CONFIG, generation_config(tokenizer))


def is_multimodal(config: Mapping[str, object]) -> bool:
    return "text_config" in config or "vision_config" in config


def processor_files(base: ModelPin, config: Path) -> dict[str, Path]:
    """How the base model prepares images and sound, if the whole model with this config takes them.
    A server reads these even for text. The processor's chat template is left out for our own."""
    if not is_multimodal(json.loads(config.read_bytes())):
        return {}
    source = fetch_files("model.name", base, _PROCESSOR_FILES)
    return {file.name: file for pattern in _PROCESSOR_FILES for file in source.glob(pattern)}


def record_base_model(adapter: Path, base: ModelPin) -> None:
    """Write the base model's real name into an adapter's config, where PEFT put a cache folder."""
    config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
    config["base_model_name_or_path"] = base.name
    config["revision"] = base.revision if is_hub_id(base.name) else None
    for key in ("target_modules", "target_parameters"):  # PEFT has them in sets.
        config[key] = config.get(key) and sorted(config[key])
    write_json(adapter / ADAPTER_CONFIG, config)


def without_missing_code(config: Path, files: Collection[str]) -> bytes:
    """The config, without the entries of `auto_map` whose Python files are not among `files`.

    transformers saves the code that it has run. Where it ran its own classes, it still copies the
    base model's map, and loading with `trust_remote_code` then fails.
    """
    fields = json.loads(config.read_bytes())
    if not isinstance(classes := fields.pop("auto_map", None), dict):
        return config.read_bytes()
    if kept := {name: each for name, each in classes.items() if _is_there(each, files)}:
        fields["auto_map"] = kept
    return (json.dumps(fields, indent=2) + "\n").encode()


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _is_there(reference: str | list[str | None], files: Collection[str]) -> bool:
    """`module.Class`, or `owner/repo--module.Class`; for a tokenizer, a slow and a fast one."""
    names = [reference] if isinstance(reference, str) else filter(None, reference)
    return all("--" in name or f"{name.rpartition('.')[0]}.py" in files for name in names)


def _kept(recipe: Recipe) -> dict[str, Any]:
    kept = recipe.model_dump(mode="json", include=_KEPT)
    return {section: settings for section, settings in kept.items() if settings != {}}
