"""Making a trained model's folder one that transformers and PEFT load as it is."""

import json
import shutil
from pathlib import Path

from sft_core.base.locations import is_hub_id
from sft_core.store.models import ModelPin
from sft_core.text.endings import generation_config
from sft_core.text.profile import GENERATION_CONFIG, PROFILE

ADAPTER_CONFIG = "adapter_config.json"
MARKER = "sft.json"
"""In an exported folder, the file that holds the model's id."""


def add_tokenizer(folder: Path, tokenizer: Path) -> None:
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(PROFILE))
    write_json(folder / GENERATION_CONFIG, generation_config(tokenizer))


def record_base_model(adapter: Path, base: ModelPin) -> None:
    """Write the base model's real name into an adapter's config, where PEFT put a cache folder."""
    config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
    config["base_model_name_or_path"] = base.name
    config["revision"] = base.revision if is_hub_id(base.name) else None
    config["target_modules"] = sorted(config["target_modules"])
    write_json(adapter / ADAPTER_CONFIG, config)


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
