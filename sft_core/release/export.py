"""A promoted model's folder.

model/          all that someone needs to use it
tokenizer/      as the text steps read it, to score this model on later nights' rows
groups.npy      the groups that it was trained on
rows.npy        the rows
witnesses.json  a few rows, with the losses that validation found for them
report.html     the evidence on which it was promoted
"""

import json
import shutil
from pathlib import Path

from sft_core.base.locations import is_hub_id
from sft_core.release.remote_code import CONFIGS, without_missing_code
from sft_core.store.models import GROUPS, ROW_IDS, Model, ModelPin
from sft_core.text.endings import generation_config
from sft_core.text.profile import GENERATION_CONFIG, PROFILE

MARKER = "sft.json"
CARD = "README.md"
ADAPTER_CONFIG = "adapter_config.json"


def export(folder: Path, model: Model) -> None:
    shutil.copytree(model.folder, folder / "model")
    add_tokenizer(folder / "model", model.tokenizer.path)
    shutil.copytree(model.tokenizer.path, folder / "tokenizer")
    for file in (model.folder.parent / GROUPS, *model.folder.parent.glob(ROW_IDS)):
        shutil.copy(file, folder)
    if model.is_adapter:
        name_the_base(folder / "model", model.base)
    files = {file.name: file for file in (folder / "model").iterdir()}
    for name in files.keys() & CONFIGS:
        files[name].write_bytes(without_missing_code(files[name], files))
    _write(folder / "model" / MARKER, {"format": 1, "model": model.id})


def add_tokenizer(folder: Path, tokenizer: Path) -> None:
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(PROFILE))
    _write(folder / GENERATION_CONFIG, generation_config(tokenizer))


def name_the_base(adapter: Path, base: ModelPin) -> None:
    """PEFT notes the folder that it loaded from, which is one of the store's."""
    config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
    config["base_model_name_or_path"] = base.name
    config["revision"] = base.revision if is_hub_id(base.name) else None
    config["target_modules"] = sorted(config["target_modules"])
    _write(adapter / ADAPTER_CONFIG, config)


def _write(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
