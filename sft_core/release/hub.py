"""Making a Hub repository hold one model, in a single commit, or none if it already does."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelCardData
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.repocard import ModelCard, metadata_load
from yaml import YAMLError

from sft_core.base.errors import BadInput, Failure, file_listing
from sft_core.model.folder import ADAPTER_CONFIG, CARD, METADATA_FILE
from sft_core.release.card import kept_metadata
from sft_core.remote import hub
from sft_core.remote.hub import writing
from sft_core.store import Home
from sft_core.store.champions import (
    Champion,
    is_known_model,
    note_upload,
    read_champions,
    tracks_with_champions,
)
from sft_core.store.exports import GGUF_FILE, GGUF_FOLDER, Ggufs
from sft_core.store.trust import TRUST_FILE, Trust

# Such a file, left over from an earlier model, would change how the new one loads. Any other stays,
# as someone may have added it: a GGUF, say, or a folder with an ONNX export.
_MODEL_FILE = re.compile(
    r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|((adapter|generation|tokenizer)_)?config\.json|trust\.json"
    r"|(chat_template|additional_chat_templates/.+)\.jinja"
)
# All that a repository may hold, and still count as empty.
_BOILERPLATE = re.compile(r"\.git\w+|README\.md|(LICEN[CS]E|NOTICE)(\.\w+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Repository:
    repo_id: str
    head: str | None
    files: list[str]
    model: str | None
    """The id of the model in it, if it is one of ours."""
    metadata: dict[str, Any]
    """The YAML header of its model card."""
    is_renamed: bool
    """Whether its adapter's layers were given the names that the base model's class has."""
    trust: Trust | None
    ggufs: Ggufs | None

    @property
    def own_ggufs(self) -> set[str]:
        names = (*self.ggufs.files, GGUF_FILE) if self.ggufs else ()
        return {f"{GGUF_FOLDER}/{name}" for name in names}

    def commit_holding(
        self, model_id: str, as_adapter: bool, license: str | None, renamed: bool = False
    ) -> str | None:
        is_in_form = as_adapter == (ADAPTER_CONFIG in self.files) and self.is_renamed >= renamed
        holds = self.model == model_id and is_in_form
        return self.head if holds and license in (None, self.metadata.get("license")) else None


def open_repository(
    home: Home, repo_id: str, private: bool, license: str | None = None
) -> Repository:
    """Create it if need be, and check that we may write to it and overwrite nobody's files."""
    api = HfApi()
    with writing(repo_id):
        url = api.create_repo(repo_id, private=private, exist_ok=True)
        repo_id = repo_id if "/" in repo_id else url.repo_id
        try:
            api.auth_check(repo_id, write=True)
        except HfHubHTTPError as error:
            if error.response.status_code != 404:  # A mirror may not have this route.
                raise
        info = api.model_info(repo_id, revision="main")
        files = [file.rfilename for file in info.siblings or ()]
        metadata, card, trust, ggufs = (
            Path(api.hf_hub_download(repo_id, name, revision=info.sha)) if name in files else None
            for name in (METADATA_FILE, CARD, TRUST_FILE, f"{GGUF_FOLDER}/{GGUF_FILE}")
        )
    model, renamed = _field_of(metadata, "model"), bool(_field_of(metadata, "trained"))
    notes = Trust.at(trust) if trust else None, Ggufs.at(ggufs) if ggufs else None
    repository = Repository(repo_id, info.sha, files, model, _header_of(card), renamed, *notes)
    is_ours = is_known_model(home, repository.model)
    if not is_ours:
        _check_is_empty(home, repository)
    # One that we made private, and that its owner has opened since, is meant to be public.
    holders = _champions_in(home, repository).values()
    was_opened = is_ours and all(each.recipe.publish.private for each in holders)
    if private and info.private is False and not was_opened:
        raise BadInput(
            f"publish.private is true, but {repo_id} is public. Make it private on the Hub, or "
            "set publish.private=false to publish for all to see."
        )
    if license not in (None, repository.metadata.get("license")):
        _check_license(repository, license)
    return repository


def check_is_free_for(home: Home, repository: Repository, track: str) -> None:
    """The gate compares a model with its own track's champion, and with no other."""
    holders = _champions_in(home, repository)
    for other, champion in holders.items():
        if track not in holders and other == champion.recipe.name:  # Not a side run's.
            raise BadInput(
                f"publish.repo_id: {repository.repo_id} holds {champion.tag}, the champion of "
                f"{other}, and the gate would not compare this run's model with it. Name another "
                "repository. Or run without one, and replace that model by hand: "
                f"sft promote RUN --repo-id {repository.repo_id}"
            )


def upload(
    home: Home,
    repository: Repository,
    files: Mapping[str, Path | bytes],
    model_id: str,
    message: str,
) -> str:
    others = [name for name in repository.files if name not in repository.own_ggufs]
    if theirs := [name for name in others if name.startswith(f"{GGUF_FOLDER}/") and name in files]:
        raise BadInput(
            f"publish.gguf: {repository.repo_id} has files that sft did not write "
            f"({file_listing(theirs)}), and they will not be replaced. Move them."
        )
    note_upload(home, model_id)
    own = (name for name in repository.files if _MODEL_FILE.fullmatch(name) or name not in others)
    stale = [name for name in own if name not in files]
    with writing(repository.repo_id), hub.uploading(repository.repo_id):
        commit = HfApi().create_commit(
            repository.repo_id,
            [
                *(CommitOperationAdd(name, files[name]) for name in sorted(files)),
                *map(CommitOperationDelete, stale),
            ],
            commit_message=message,
            parent_commit=repository.head,
        )
    return commit.oid


def tag(repo_id: str, commit: str, name: str, move: bool) -> None:
    """With `move`, the tag is taken off any earlier upload of the same model."""
    api = HfApi()
    with writing(repo_id):
        with suppress(RevisionNotFoundError):
            if move and api.model_info(repo_id, revision=name).sha != commit:
                api.delete_tag(repo_id, tag=name)
        api.create_tag(repo_id, tag=name, revision=commit, exist_ok=True)


def _champions_in(home: Home, repository: Repository) -> dict[str, Champion]:
    """By track, the champions that were published to the repository, and that it still holds."""
    found = {}
    for track in tracks_with_champions(home):
        with suppress(Failure):  # A damaged list stops only its own track.
            champion = read_champions(home, track).current
            published = champion and champion.id == repository.model and champion.published
            if champion and published and published.repo_id == repository.repo_id:
                found[track] = champion
    return found


def _check_is_empty(home: Home, repository: Repository) -> None:
    if theirs := [name for name in repository.files if not _BOILERPLATE.fullmatch(name)]:
        raise BadInput(
            f"publish.repo_id: {repository.repo_id} holds files that were not published from "
            f"{home.root} ({file_listing(theirs)}), and it will not be overwritten. Name another "
            "repository, or empty this one."
        )


def _check_license(repository: Repository, license: str | None) -> None:
    metadata = ModelCardData(**kept_metadata(repository.metadata, license))
    with writing(repository.repo_id):
        try:
            ModelCard(f"---\n{metadata.to_yaml()}\n---\n").validate()
        except ValueError as error:
            raise BadInput(f"publish.license: the Hub refuses {license!r}: {error}") from None


def _field_of(metadata: Path | None, name: str) -> str | None:
    with suppress(ValueError, LookupError, TypeError):  # Someone else's file of that name.
        return str(json.loads(metadata.read_bytes())[name]) if metadata else None
    return None


def _header_of(card: Path | None) -> dict[str, Any]:
    with suppress(ValueError, YAMLError):
        return (card and metadata_load(card)) or {}
    return {}
