"""A model's files: pinning them to an exact version, fetching them, and making a `Model`."""

import glob
import json
import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download

from sft_core.base.digests import digest_of, file_digest, source_version, stamp
from sft_core.base.errors import BadInput, Failure, SettingKey
from sft_core.base.frozen import Frozen
from sft_core.base.locations import is_hub_id, is_local, is_url
from sft_core.config.settings import ModelSettings, Recipe
from sft_core.host.child import call_in_child
from sft_core.host.fork_server import is_forking
from sft_core.remote import hub
from sft_core.remote.storage import Storage, fetch_folder, pin_folder
from sft_core.store import UNBUILT, Do, Home, Part, Stats, Work
from sft_core.store.champions import Champion, intact_folder
from sft_core.store.models import (
    ROW_LISTS,
    WEIGHT_FILES,
    Model,
    ModelPin,
    StoredRecipe,
    reference_in,
)
from sft_core.store.outputs import part_of
from sft_core.text.profile import PROFILE, Profile

_KEY = SettingKey("model.name")
_START_KEY = "train.init_from"
_TOKENIZER_FILES = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py")
# All that transformers reads of a folder. Other subfolders, such as checkpoints, are not the model.
_LOADED = ("*", "additional_chat_templates/*")
_MODEL_FILES = ("config.json", "*.py")
_START_FILES = ("adapter_config.json", "config.json", "*.safetensors", "*.index.json", "*.py")
_WEIGHT_FORMATS = (
    ("model*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model*.bin", "pytorch_model.bin.index.json"),
)


class TokenizerSettings(Frozen):
    model: ModelPin
    chat_template: str | None
    """The template's text."""
    trust_remote_code: bool


class TokenizerStats(Stats):
    vocabulary: int
    chat_template: bool


class WeightStats(Stats):
    bytes: int


def base_model(recipe: Recipe, pin: ModelPin, do: Do, with_weights: bool = True) -> Model:
    """The recipe's model before any training."""
    template = read_chat_template(recipe.model)
    tokenizer = do(tokenizer_work(recipe.model, pin, template)).part("tokenizer")
    weights = do(weights_work(pin)).part("weights") if with_weights else UNBUILT
    return Model(
        id=weights.digest,
        recipe=StoredRecipe.of(recipe),
        base=pin,
        tokenizer=tokenizer,
        weights=weights,
        trained=None,
    )


def load_champion(
    home: Home, track: str, champion: Champion, do: Do, *known: Part | ModelSettings
) -> Model:
    return champion_in(intact_folder(home, track, champion), champion, do, *known)


def champion_in(folder: Path, champion: Champion, do: Do, *known: Part | ModelSettings) -> Model:
    model = Model(
        **champion.record(),
        tokenizer=part_of(folder, champion.files, "tokenizer"),
        weights=UNBUILT.but(digest=champion.base_digest),
        trained=part_of(folder, champion.files, "model", WEIGHT_FILES),
        reference=reference_in(folder, champion.files),
    )
    return with_base(model, do, *known) if model.is_adapter else model


def with_base(model: Model, do: Do, *known: Part | ModelSettings) -> Model:
    """The model, with the base weights that match its digest. `known` holds this run's weights or
    `model` settings. They are tried first, since the base model's folder may have moved."""
    digest, base = model.weights.digest, model.base
    for each in known:
        if isinstance(each, Part) and each.digest == digest:
            return model.but(weights=each)
        if isinstance(each, ModelSettings) and is_gone(base) and Path(each.name).is_dir():
            weights = do(weights_work(pin := pin_model(each))).part("weights")
            if weights.digest == digest:
                return model.but(weights=weights, base=pin)
    weights = do(weights_work(base)).part("weights")
    if digest and weights.digest != digest:
        raise Failure(
            f"The base model of {model.id[:8]}, {base.name}, has been changed. Restore it, or give "
            "the recipe another name to start again."
        )
    return model.but(weights=weights)


def untrained(model: Model, do: Do, *known: Part | ModelSettings) -> Model:
    """`Model.untrained`, with whatever weights it needs. `known` is as for `with_base`."""
    is_whole = model.reference and not model.is_adapter
    return (model if is_whole else with_base(model, do, *known)).untrained()


def pin_model(settings: ModelSettings) -> ModelPin:
    return pin_files(_KEY, settings.name, settings.revision, "config.json")


def pin_files(key: str, name: str, revision: str | None, config: str) -> ModelPin:
    """Pin the folder, URL or repository that the setting `key` names. It must contain `config`."""
    if is_url(name):
        version, names = pin_folder(Storage(key, name))
        if config not in names:
            raise BadInput(SettingKey(key), f": there is no {config} at {name}.")
        return ModelPin(name=name, revision=version)
    if not is_hub_id(name):
        if not (Path(name) / config).is_file():
            raise BadInput(SettingKey(key), f": {name} is not a folder with a {config}.")
        files = (file for pattern in _LOADED for file in Path(name).glob(pattern) if file.is_file())
        stamps = {str(file.relative_to(name)): stamp(file) for file in files}
        return ModelPin(name=name, revision=digest_of(stamps))
    return ModelPin(name=name, revision=_snapshot_with(key, name, revision, config).name)


def fetch_files(key: str, model: ModelPin, patterns: tuple[str, ...]) -> Path:
    if is_url(model.name):
        return fetch_folder(Storage(key, model.name), model.revision, patterns)
    if not is_hub_id(model.name):
        return Path(model.name)
    wanted: dict[str, Any] = {"allow_patterns": [*patterns], "ignore_patterns": "*.gguf"}
    with hub.reading(key, model.name):
        folder = snapshot_download(model.name, revision=model.revision, **wanted)
    return Path(folder)


def is_gone(model: ModelPin) -> bool:
    return is_local(model.name) and not Path(model.name).is_dir()


def config_files(model: ModelPin, with_code: bool) -> list[Path]:
    """config.json, which pinning has cached, and if asked the model's code, which needs the Hub."""
    if with_code or not is_hub_id(model.name):
        folder = fetch_files(_KEY, model, _MODEL_FILES).absolute()
    else:
        folder = _snapshot_with(_KEY, model.name, model.revision, "config.json")
    return [folder / "config.json", *(sorted(folder.glob("*.py")) if with_code else ())]


def read_chat_template(settings: ModelSettings) -> str | None:
    if settings.chat_template is None:
        return None
    try:
        return Path(settings.chat_template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BadInput(f"model.chat_template cannot be read: {error}") from None


def pretrained_tokenizer(key: str, name: str, folder: Path, trust_remote_code: bool) -> Any:
    """transformers' tokenizer of the model `name`, which the setting `key` has named."""
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise BadInput(
            SettingKey(key), f": the tokenizer of {name} does not load: {error}"
        ) from None


def context_length(folder: Path) -> int | None:
    config = json.loads((folder / "config.json").read_bytes())
    config = config.get("text_config", config)
    return config.get("max_position_embeddings") or config.get("n_positions")


def base_digest(model: ModelPin) -> str:
    """The digest that the output of `fetch_weights` would have, without building that output."""
    return digest_of({file.name: file_digest(file) for file in _weight_files(model)})


def tokenizer_work(own: ModelSettings, model: ModelPin, chat_template: str | None) -> Work:
    settings = TokenizerSettings(
        model=model, chat_template=chat_template, trust_remote_code=own.trust_remote_code
    )
    version = source_version(("model/files.py", "text/profile.py"), ("transformers", "tokenizers"))
    return Work("tokenizer", version, fetch_tokenizer, settings)


def weights_work(model: ModelPin) -> Work:
    return Work("weights", source_version(("model/files.py",), ()), fetch_weights, model)


def start_work(model: ModelPin) -> Work:
    """For the model that training continues from."""
    return Work("start", source_version(("model/files.py",), ()), fetch_start, model)


def fetch_tokenizer(settings: TokenizerSettings, output: Path) -> TokenizerStats:
    source = fetch_files(_KEY, settings.model, _TOKENIZER_FILES).absolute()
    if is_forking():  # A fork has transformers, which takes four seconds to import.
        return call_in_child(f"{__name__}:save_tokenizer", settings, source, output.absolute())
    return save_tokenizer(settings, source, output)


def save_tokenizer(settings: TokenizerSettings, source: Path, output: Path) -> TokenizerStats:
    name = settings.model.name
    tokenizer = pretrained_tokenizer(_KEY, name, source, settings.trust_remote_code)
    # With its files missing, transformers makes up a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 2:
        raise BadInput(_KEY, f": {name} has no tokenizer files.")
    if not tokenizer.is_fast or tokenizer.eos_token is None:
        raise BadInput(_KEY, f": {name} needs a tokenizer.json and an end-of-text token.")
    tokenizer.chat_template = settings.chat_template or tokenizer.chat_template

    tokenizer.save_pretrained(output / "tokenizer")
    # This goes with the tokenizer, not the weights, so a new default temperature retrains nothing.
    for file in source.glob("generation_config.json"):
        shutil.copyfile(file, output / "tokenizer" / file.name)
    Profile.of(tokenizer, context_length(source)).save(output / "tokenizer" / PROFILE)
    return TokenizerStats(vocabulary=len(tokenizer), chat_template=bool(tokenizer.chat_template))


def fetch_weights(model: ModelPin, output: Path) -> WeightStats:
    """Link to the weight files instead of copying them. Training's cache key is made from their
    content, so a commit that only edits the model's README causes no retraining."""
    files = _weight_files(model)
    (output / "weights").mkdir()
    for file in files:
        (output / "weights" / file.name).symlink_to(file.resolve())
    return WeightStats(bytes=sum(file.stat().st_size for file in files))


def fetch_start(model: ModelPin, output: Path) -> Stats:
    """Copy the model, so that a retry still has it if `sft gc` or its owner has deleted it."""
    source = fetch_files(_START_KEY, model, _START_FILES)
    if is_gone(model):
        raise BadInput(f"{_START_KEY}: {model.name} is missing.")
    if not any(source.glob("*.safetensors")):
        raise BadInput(f"{_START_KEY}: {model.name} has no weights in safetensors format.")
    (output / "start").mkdir()
    # Next to a model that sft trained are lists of the rows it has seen, which the gate needs.
    seen = (file for name in ROW_LISTS for file in source.parent.glob(name))
    for file in {*seen, *(file for pattern in _START_FILES for file in source.glob(pattern))}:
        shutil.copyfile(file, output / "start" / file.name)
    return Stats()


def _weight_files(model: ModelPin) -> set[Path]:
    if is_gone(model):
        raise BadInput(
            f"The base model's folder, {model.name}, is missing. If it has moved, put its new "
            "place in the recipe's ",
            _KEY,
            ", or leave a link to it at the old one.",
        )
    for usual, index in _WEIGHT_FORMATS:
        source = fetch_files(_KEY, model, (*_MODEL_FILES, usual, index))
        shards: tuple[str, ...] = (usual,)
        if not any(source.glob(usual)) and (source / index).exists():  # Shards of any name.
            named = set(json.loads((source / index).read_bytes())["weight_map"].values())
            fetch_files(_KEY, model, shards := tuple(map(glob.escape, named)))
        if found := {file for pattern in shards for file in source.glob(pattern)}:
            return found | {file for each in (*_MODEL_FILES, index) for file in source.glob(each)}
    raise BadInput(_KEY, f": {model.name} has no weights in safetensors or PyTorch format.")


def _snapshot_with(key: str, name: str, revision: str | None, file: str) -> Path:
    # Unlike asking for the commit, this also works without the Hub for a cached model.
    with hub.reading(key, name, cache_will_do=True):
        return Path(hf_hub_download(name, file, revision=revision)).parent
