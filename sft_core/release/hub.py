"""Bringing a Hub repository to hold one model, in one commit or none."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError

from sft_core import hub_faults
from sft_core.errors import BadInput
from sft_core.release.export import ADAPTER_CONFIG, MARKER
from sft_core.store.home import Home

_WEIGHTS = (".safetensors", ".bin", ".gguf", ".safetensors.index.json")
# Left over from an earlier model, one of these would change how the new one loads.
_DECISIVE = (*_WEIGHTS, "config.json", ".jinja")


@dataclass(frozen=True)
class Repository:
    repo_id: str
    head: str | None
    files: list[str]
    model: str | None
    """The id of the model in it, if it is one of ours."""

    def commit_holding(self, model_id: str, as_adapter: bool) -> str | None:
        holds = self.model == model_id and as_adapter == (ADAPTER_CONFIG in self.files)
        return self.head if holds else None


def open_repository(home: Home, repo_id: str, private: bool) -> Repository:
    """Create it if need be, and make sure that we may write to it and would overwrite no one."""
    api = HfApi()
    with hub_faults.writing(repo_id):
        url = api.create_repo(repo_id, private=private, exist_ok=True)
        repo_id = repo_id if "/" in repo_id else url.repo_id
        try:
            api.auth_check(repo_id, write=True)
        except HfHubHTTPError as error:
            if error.response.status_code != 404:  # A mirror may not have this route.
                raise
        info = api.model_info(repo_id, revision="main")
        files = [file.rfilename for file in info.siblings or ()]
        model = None
        if MARKER in files:
            marker = api.hf_hub_download(repo_id, MARKER, revision=info.sha)
            model = json.loads(Path(marker).read_bytes())["model"]
    known = (*home.root.glob("uploaded/*"), *home.champions("").glob("*/*"))
    ours = model in {path.name for path in known}
    if not ours and any(file.endswith(_WEIGHTS) for file in files):
        raise BadInput(
            f"publish.repo_id: {repo_id} holds a model that was not published from {home.root}, "
            "and it will not be overwritten. Name another repository, or empty this one."
        )
    return Repository(repo_id, info.sha, files, model)


def upload(
    home: Home, repository: Repository, files: Mapping[str, Path], model_id: str, message: str
) -> str:
    # Noted first, and never swept, so that whatever happens next the model is known as ours.
    (home.root / "uploaded").mkdir(exist_ok=True)
    (home.root / "uploaded" / model_id).touch()
    stale = [name for name in repository.files if name.endswith(_DECISIVE) and name not in files]
    with hub_faults.writing(repository.repo_id):
        commit = HfApi().create_commit(
            repository.repo_id,
            [
                *(CommitOperationAdd(name, path) for name, path in sorted(files.items())),
                *map(CommitOperationDelete, stale),
            ],
            commit_message=message,
            parent_commit=repository.head,
        )
    return commit.oid


def tag(repo_id: str, commit: str, name: str, move: bool) -> None:
    """With `move`, a tag that is on an earlier form of the same model comes along."""
    api = HfApi()
    with hub_faults.writing(repo_id):
        with suppress(RevisionNotFoundError):
            if move and api.model_info(repo_id, revision=name).sha != commit:
                api.delete_tag(repo_id, tag=name)
        api.create_tag(repo_id, tag=name, revision=commit, exist_ok=True)
