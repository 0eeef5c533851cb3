"""A model from a repository, a folder or a URL, which needs no SFT_HOME.

`fetch` runs in a child process, since it configures the Hub's client and imports transformers.
"""

import json
import logging
import shutil
from pathlib import Path

from sft_core import legacy
from sft_core.base.digests import digest_of
from sft_core.base.errors import BadInput
from sft_core.base.locations import is_hub_id, is_local, made_absolute
from sft_core.config.layers import merge
from sft_core.config.recipe import Request, with_options
from sft_core.config.settings import Recipe
from sft_core.model.files import context_length, fetch_files, is_gone, pin_files, weights_work
from sft_core.model.folder import (
    ADAPTER_CONFIG,
    CARD,
    METADATA_FILE,
    ExportMetadata,
    weights_digest,
)
from sft_core.release.shelf import model_folder
from sft_core.remote.storage import Storage
from sft_core.store import Home, Part
from sft_core.store.exports import GGUF_FILE
from sft_core.store.models import Model, ModelPin, StoredRecipe
from sft_core.store.trust import TRUST_FILE, Trust
from sft_core.text.profile import GENERATION_CONFIG, PROFILE, Profile

log = logging.getLogger(__name__)

_KEY = "source"


def fetch(
    request: Request, start: Path, revision: str | None, recipe: Recipe | None, scratch: Home
) -> tuple[str | None, Model, Recipe]:
    """The model that `request.recipe` names, after its tag if it has one, and the settings to use
    it with: `recipe` if there is one, or else the export's own. Relative paths are from `start`."""
    location = made_absolute(request.recipe, start)
    if not is_hub_id(location):
        location, revision = model_folder(storage := Storage(_KEY, location), revision)
        if storage.read(GGUF_FILE) is not None:
            raise BadInput(f"{location} holds GGUF files, which are for llama.cpp and Ollama.")
    pin = pin_files(_KEY, location, revision, METADATA_FILE)
    if not is_local(location):
        log.info("Fetching %s at %s", location, pin.revision[:8])
    folder = fetch_files(_KEY, pin, ("*",))
    try:
        metadata = ExportMetadata.load(folder / METADATA_FILE)
        stored = metadata.settings()
    except (ValueError, TypeError):
        raise BadInput(
            f"The {METADATA_FILE} of {location} is damaged, or is not from sft."
        ) from None

    if stored:
        stored = merge(stored, {"model": {"name": location}, "data": {"path": location}})
        now = recipe or with_options(stored, request, start)
        exported = with_options(stored, Request(recipe=location), start)
        settings = now.model.but(template_options=exported.model.template_options)
        own = now.but(objective=exported.objective, model=settings, data=exported.data)
    elif recipe:
        own = now = recipe
    else:
        raise BadInput(
            f"{location} was exported by an earlier sft, without its prompt template. Name the "
            "recipe that trained it: sft.load(…, recipe=RECIPE), or --recipe RECIPE."
        )

    if metadata.weights and metadata.weights != weights_digest(folder.iterdir()):
        raise BadInput(
            f"The weights in {location} are not those of {metadata.model[:8]}, which its "
            f"{METADATA_FILE} names. A file is damaged, or is another model's. "
            "Copy the export again."
        )
    weights = trained = Part(path=folder, digest="")
    if (folder / ADAPTER_CONFIG).exists():
        pin = _base_of(folder, now, is_named=bool(request.model))
        weights = weights_work(pin).do(scratch).part("weights")
        _check_identity(metadata, folder, weights, pin)
        own = own.but(lora=own.lora.but(rank=own.lora.rank or 1))
    else:
        # A merged model is saved unquantized.
        own = own.but(lora=own.lora.but(rank=0), model=own.model.but(quantize=None))
    model = Model(
        id=metadata.model,
        recipe=StoredRecipe.of(own),
        base=pin,
        form=metadata.form or legacy.likely_form(own, folder / CARD),
        trust=_trust_in(folder, metadata, location),
        tokenizer=_tokenizer(folder, weights.path, own, scratch.root / "tokenizer"),
        weights=weights,
        trained=trained,
    )
    return revision, model, now


def _trust_in(folder: Path, metadata: ExportMetadata, location: str) -> Trust | None:
    if not (file := folder / TRUST_FILE).exists():
        return None
    if not (trust := Trust.at(file)) or trust.model != metadata.model:
        raise BadInput(
            f"The {TRUST_FILE} of {location} is damaged, or is another model's. Copy it again."
        )
    return trust


def _base_of(adapter: Path, now: Recipe, is_named: bool) -> ModelPin:
    config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
    name, revision = config["base_model_name_or_path"], config.get("revision")
    is_missing = is_gone(ModelPin(name=name, revision=""))
    if is_named or (is_missing and (Path(now.model.name) / "config.json").exists()):
        name, revision = now.model.name, now.model.revision
    elif is_missing:
        raise BadInput(
            f"This adapter's base model was the folder {name}, which is not on this machine. Say "
            "where it is: sft.load(…, model=FOLDER), or --model FOLDER."
        )
    return pin_files("model.name", name, revision, "config.json")


def _check_identity(metadata: ExportMetadata, adapter: Path, weights: Part, base: ModelPin) -> None:
    trained = metadata.trained or weights_digest(adapter.iterdir())
    if digest_of([trained, weights.digest]) != metadata.model:
        raise BadInput(
            f"This adapter on {base.name} is not the model that was validated, "
            f"{metadata.model[:8]}. Either that is another base model than it was trained on, or a "
            "file is damaged."
        )


def _tokenizer(export: Path, weights: Path, recipe: Recipe, folder: Path) -> Part:
    """The export's tokenizer, as the text steps read one."""
    from transformers import AutoTokenizer

    folder.mkdir()
    try:
        for name in ("tokenizer.json", GENERATION_CONFIG):
            shutil.copyfile(export / name, folder / name)
        trust = recipe.model.trust_remote_code
        tokenizer = AutoTokenizer.from_pretrained(export, trust_remote_code=trust)
        Profile.of(tokenizer, context_length(weights)).save(folder / PROFILE)
    except (FileNotFoundError, ValueError) as error:
        raise BadInput(f"The exported model is incomplete, or does not load: {error}") from None
    return Part(path=folder, digest="")
