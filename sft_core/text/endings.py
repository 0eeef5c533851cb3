"""Where generation stops: at the end token that was trained, and at the base model's own."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from sft_core.text.chat_template import ChatTemplate
from sft_core.text.profile import Profile

GENERATION_CONFIG = "generation_config.json"


def end_ids(tokenizer: Path) -> list[int]:
    profile = Profile.read(tokenizer)
    ends = [profile.named_tokens["eos_token"]]
    if profile.chat_template:
        ends.insert(0, ChatTemplate(profile, "the model").end_token)
    ids = list(map(Tokenizer.from_file(str(tokenizer / "tokenizer.json")).token_to_id, ends))
    own = _own_config(tokenizer).get("eos_token_id")
    ids += own if isinstance(own, list) else [own]
    return [each for each in dict.fromkeys(ids) if each is not None]


def generation_config(tokenizer: Path) -> dict[str, Any]:
    config = _own_config(tokenizer)
    config.pop("_from_model_config", None)  # With it, transformers prefers the model's config.
    return config | {"eos_token_id": end_ids(tokenizer)}


def _own_config(tokenizer: Path) -> dict[str, Any]:
    file = tokenizer / GENERATION_CONFIG
    return json.loads(file.read_bytes()) if file.exists() else {}
