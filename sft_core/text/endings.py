"""Where generation stops: at the end tokens that were trained, and at the base model's own."""

import json
from pathlib import Path
from typing import Any

from sft_core.text.profile import GENERATION_CONFIG, Profile, load_tokenizer
from sft_core.text.turns import TurnWriter


def end_ids(tokenizer: Path) -> list[int]:
    profile = Profile.read(tokenizer)
    ends = [profile.named_tokens["eos_token"], *profile.stop_tokens]
    if profile.chat_template:
        trained = TurnWriter(profile, "the model", {}).ends
        ends = [trained.of_answer, *ends, trained.of_call]
    ids = map(load_tokenizer(tokenizer).token_to_id, ends)
    return [each for each in dict.fromkeys(ids) if each is not None]


def generation_config(tokenizer: Path) -> dict[str, Any]:
    file = tokenizer / GENERATION_CONFIG
    config = json.loads(file.read_bytes()) if file.exists() else {}
    config.pop("_from_model_config", None)  # With it, transformers prefers the model's config.
    return config | {"eos_token_id": end_ids(tokenizer)}
