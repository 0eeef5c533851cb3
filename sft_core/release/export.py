"""A promoted model's folder.

model/       all that someone needs to use it, and exactly what goes to the Hub
tokenizer/   as the text steps read it, to score this model on later nights' rows
groups.npy   the groups that it was trained on
"""

import json
import shutil
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from sft_core.locations import is_hub_id
from sft_core.store.champions import ModelPin
from sft_core.store.digests import digest_of
from sft_core.store.outputs import Output, Part
from sft_core.text.chat_template import ChatTemplate
from sft_core.text.profile import PROFILE, Profile

GROUPS = "groups.npy"
MARKER = "sft.json"
WEIGHT_FILES = "*.safetensors"


def model_id(trained: Output, base: Part) -> str:
    return digest_of([trained.part("model", WEIGHT_FILES).digest, base.digest])


def export(folder: Path, trained: Output, tokenizer: Part, weights: Part, base: ModelPin) -> None:
    model = folder / "model"
    shutil.copytree(trained.folder / "model", model)
    shutil.copytree(
        tokenizer.path, model, dirs_exist_ok=True, ignore=shutil.ignore_patterns(PROFILE)
    )
    shutil.copytree(tokenizer.path, folder / "tokenizer")
    shutil.copy(trained.folder / GROUPS, folder)
    if (model / "adapter_config.json").exists():
        name_the_base(model, base)
    _write(model / "generation_config.json", _generation_config(tokenizer.path))
    _write(model / MARKER, {"format": 1, "model": model_id(trained, weights)})


def name_the_base(adapter: Path, base: ModelPin) -> None:
    """PEFT notes the folder that it loaded from, which is one of the store's."""
    config = json.loads((adapter / "adapter_config.json").read_bytes())
    config["base_model_name_or_path"] = base.name
    config["revision"] = base.revision if is_hub_id(base.name) else None
    config["target_modules"] = sorted(config["target_modules"])
    _write(adapter / "adapter_config.json", config)


def _generation_config(tokenizer: Path) -> dict[str, Any]:
    """The base model's, made to stop at the end token that was trained."""
    file = tokenizer / "generation_config.json"
    config = json.loads(file.read_bytes()) if file.exists() else {}
    profile = Profile.read(tokenizer)
    ends = [profile.named_tokens["eos_token"]]
    if profile.chat_template:
        ends.insert(0, ChatTemplate(profile, "the model").end_token)
    ids = list(map(Tokenizer.from_file(str(tokenizer / "tokenizer.json")).token_to_id, ends))
    own = config.get("eos_token_id")
    ids += own if isinstance(own, list) else [] if own is None else [own]
    config.pop("_from_model_config", None)  # With it, transformers prefers the model's config.
    return config | {"eos_token_id": list(dict.fromkeys(ids))}


def _write(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
