"""`publish.to`: a folder or URL with a folder for each champion, and an index that names one.

    sft-models.json       which is current, and where each tag is
    v3-1a2b3c4d-9f8e7d/   a whole model
    current               a link to that folder, on a file system that has links

A model's files are written before the index is replaced, which is one write of one small file. So
whoever follows the index finds a whole model, whenever an upload may die.
"""

import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress

from sft_core.base.digests import digest_of
from sft_core.base.errors import BadInput, listing
from sft_core.model.folder import METADATA_FILE
from sft_core.release.export import Files, content_digest, size_of
from sft_core.remote.storage import DRAFT, Storage
from sft_core.store import Home
from sft_core.store.champions import Champion, is_known_model, note_upload
from sft_core.store.exports import INDEX_FILE, ModelIndex, ModelVersion

log = logging.getLogger(__name__)

_KEY, _LINK, _PROBE = "publish.to", "current", ".sft-may-write"


class Shelf:
    def __init__(self, home: Home, location: str) -> None:
        """Raises if it holds what was not published from this home."""
        self._home, self._storage = home, Storage(_KEY, location)
        self.location, self._index = location, read_index(self._storage)
        if self._index and not is_known_model(home, self._index.tags[self._index.current].model):
            raise BadInput(
                f"{_KEY}: {location} holds {self._index.current}, which was not published from "
                f"{home.root}, and it will not be replaced. Name another place."
            )
        if self._storage.read(METADATA_FILE) is not None:
            raise BadInput(f"{_KEY}: {location} holds an exported model. Name another place.")

    def check_is_free_for(self, track: str) -> None:
        """The gate compares a model with its own track's champion, and with no other."""
        if self._index and self._index.track != track:
            raise BadInput(
                f"{_KEY}: {self.location} holds the champion of {self._index.track}, and the gate "
                "would not compare this run's model with it. Name another place."
            )

    def check_is_writable(self) -> None:
        self._storage.write(_PROBE, b"")
        with suppress(BadInput):  # Publishing needs no right to delete.
            self._storage.delete([_PROBE])

    def hold(
        self,
        track: str,
        champion: Champion,
        form: str,
        files: Callable[[], Files],
        notes: Callable[[bytes | None], dict[str, str]],
    ) -> None:
        """Make the champion the current model. `files` is called only if that `form` of it is not
        there. `notes` gets its config.json, if it has one, and gives the files that may change."""
        self.check_is_free_for(track)
        tags = self._index.tags if self._index else {}
        version = tags.get(champion.tag)
        if not (version and version.form == form and self._is_whole(version)):
            version = self._upload(champion, form, files())
        folder = self._storage.inside(version.folder)
        for name, text in notes(folder.read("config.json")).items():
            if folder.read(name) != text.encode():
                folder.write(name, text.encode())
        index = ModelIndex(track=track, current=champion.tag, tags=tags | {champion.tag: version})
        if index != self._index:
            note_upload(self._home, champion.id)
            self._storage.write(INDEX_FILE, index.model_dump_json(indent=1).encode())
            self._index = index
        self._link(version.folder)
        log.info("%s holds this model, as %s", self.location, champion.tag)

    def _is_whole(self, version: ModelVersion) -> bool:
        there = self._storage.inside(version.folder).listing()
        return version.files.items() <= {name: it.size for name, it in there.items()}.items()

    def _upload(self, champion: Champion, form: str, files: Files) -> ModelVersion:
        """Only what an earlier attempt has not. No loader takes the folder before its configs."""
        content = digest_of({name: content_digest(file) for name, file in files.items()})
        sizes = {name: size_of(file) for name, file in files.items()}
        name = f"{champion.tag}-{content[:6]}"
        folder = self._storage.inside(name)
        there = folder.listing()
        for each in sorted(files, key=lambda it: it.endswith(("config.json", METADATA_FILE))):
            if each not in there or there[each].size != sizes[each]:
                folder.write(each, files[each])
        return ModelVersion(model=champion.id, folder=name, form=form, files=sizes)

    def _link(self, folder: str) -> None:
        """For programs that know nothing of the index. Whatever else has that name stays."""
        if not (top := self._storage.path):
            return
        link, draft = top / _LINK, top / (_LINK + DRAFT)
        is_ours = link.is_symlink() and re.fullmatch(r"v\d+-\w+-\w+", str(link.readlink()))
        if is_ours or not os.path.lexists(link):
            with suppress(OSError):
                draft.unlink(missing_ok=True)
                draft.symlink_to(folder)
                draft.replace(link)


def read_index(storage: Storage) -> ModelIndex | None:
    if (content := storage.read(INDEX_FILE)) is None:
        return None
    name = f"{storage.location}/{INDEX_FILE}"
    with suppress(ValueError):
        if (index := ModelIndex.parse(content, name)).current in index.tags:
            return index
    raise BadInput(f"{name} is damaged, or is not from sft. Restore it, or name another place.")


def model_folder(storage: Storage, tag: str | None) -> tuple[str, str | None]:
    """Where the current model is, or the one with this tag, and its whole tag. A location with no
    index is itself a model's folder."""
    if not (index := read_index(storage)):
        if tag:
            raise BadInput(f"{storage.location} holds one model, so it takes no tag.")
        return storage.location, None
    if not (found := index.find(tag) if tag else index.current):
        tags = listing(list(reversed(index.tags)), most=10)
        raise BadInput(
            f"{storage.location} has no model with the tag {tag!r}. Its tags are {tags}."
        )
    return storage.inside(index.tags[found].folder).location, found
