"""Making a trained model's folder one that transformers and PEFT load as it is."""

import json
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from sft_core.base.locations import is_hub_id
from sft_core.model.files import fetch_files
from sft_core.store.models import ModelPin
from sft_core.text.profile import GENERATION_CONFIG, PROFILE
from sft_core.text.turns import generation_config

ADAPTER_CONFIG = "adapter_config.json"
CONFIGS = ("config.json", "tokenizer_config.json")
"""The files that may have an `auto_map`, which names the code that `trust_remote_code` runs."""
_PROCESSOR_FILES = ("*processor_config.json", "audio_tokenizer_config.json")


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


def _is_there(reference: str | list[str | None], files: Collection[str]) -> bool:
    """`module.Class`, or `owner/repo--module.Class`; for a tokenizer, a slow and a fast one."""
    names = [reference] if isinstance(reference, str) else filter(None, reference)
    return all("--" in name or f"{name.rpartition('.')[0]}.py" in files for name in names)


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
