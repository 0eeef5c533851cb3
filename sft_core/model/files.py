"""The base model's files: pinned, then fetched as two outputs, the tokenizer and the weights."""

import json
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError

from sft_core import hub_faults
from sft_core.errors import BadInput
from sft_core.frozen import Frozen
from sft_core.locations import is_hub_id
from sft_core.settings import ModelSettings
from sft_core.store.champions import ModelPin
from sft_core.store.digests import digest_of, stamp
from sft_core.store.outputs import Figures
from sft_core.text.profile import PROFILE, Profile

_TOKENIZER_FILES = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py")
_MODEL_FILES = ("config.json", "generation_config.json", "*.py")
_WEIGHT_FORMATS = (
    ("model*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model*.bin", "pytorch_model.bin.index.json"),
)


class TokenizerSettings(Frozen):
    model: ModelPin
    chat_template: str | None
    """The template's text."""
    trust_remote_code: bool


def pin_model(settings: ModelSettings) -> ModelPin:
    name = settings.name
    if not is_hub_id(name):
        if not (Path(name) / "config.json").is_file():
            raise BadInput(f"model.name: {name} is not a folder with a config.json.")
        stamps = {file.name: stamp(file) for file in Path(name).iterdir() if file.is_file()}
        return ModelPin(name=name, revision=digest_of(stamps))
    try:
        with hub_faults.reading("model.name", name):
            # Unlike asking for the commit, this also works offline for a cached model.
            config = hf_hub_download(name, "config.json", revision=settings.revision)
    except EntryNotFoundError:
        raise BadInput(f"model.name: {name} has no config.json.") from None
    return ModelPin(name=name, revision=Path(config).parent.name)


def read_chat_template(settings: ModelSettings) -> str | None:
    if settings.chat_template is None:
        return None
    try:
        return Path(settings.chat_template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BadInput(f"model.chat_template cannot be read: {error}") from None


def fetch_tokenizer(settings: TokenizerSettings, output: Path) -> Figures:
    from transformers import AutoTokenizer

    name, source = settings.model.name, _fetch(settings.model, _TOKENIZER_FILES)
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            source, trust_remote_code=settings.trust_remote_code
        )
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise BadInput(f"model.name: the tokenizer of {name} does not load: {error}") from None
    # With its files missing, transformers makes up a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 2:
        raise BadInput(f"model.name: {name} has no tokenizer files.")
    if not tokenizer.is_fast or tokenizer.eos_token is None:
        raise BadInput(f"model.name: {name} needs a tokenizer.json and an end-of-text token.")
    tokenizer.chat_template = settings.chat_template or tokenizer.chat_template

    config = json.loads((source / "config.json").read_bytes())
    config = config.get("text_config", config)
    limit = config.get("max_position_embeddings") or config.get("n_positions")
    tokenizer.save_pretrained(output / "tokenizer")
    Profile.of(tokenizer, limit).save(output / "tokenizer" / PROFILE)
    return {"vocabulary": len(tokenizer), "chat_template": bool(tokenizer.chat_template)}


def fetch_weights(model: ModelPin, output: Path) -> Figures:
    """Link to the weights where they lie. The links' digests are what training is keyed by, so a
    commit that only edits the model's README trains nothing."""
    if is_hub_id(model.name):
        with hub_faults.reading("model.name", model.name):
            info = HfApi().model_info(model.name, revision=model.revision)
        present = [file.rfilename for file in info.siblings or ()]
    else:
        present = [file.name for file in Path(model.name).iterdir()]
    formats = [each for each in _WEIGHT_FORMATS if any(fnmatch(name, each[0]) for name in present)]
    if not formats:
        raise BadInput(f"model.name: {model.name} has no weights in safetensors or PyTorch format.")
    patterns = (*_MODEL_FILES, *formats[0])
    names = [
        name for name in present if "/" not in name and any(fnmatch(name, p) for p in patterns)
    ]
    source = _fetch(model, tuple(names))
    (output / "weights").mkdir()
    for name in names:
        (output / "weights" / name).symlink_to((source / name).resolve())
    return {"bytes": sum((source / name).stat().st_size for name in names)}


def _fetch(model: ModelPin, patterns: tuple[str, ...]) -> Path:
    if not is_hub_id(model.name):
        return Path(model.name)
    with hub_faults.reading("model.name", model.name):
        return Path(
            snapshot_download(model.name, revision=model.revision, allow_patterns=list(patterns))
        )
