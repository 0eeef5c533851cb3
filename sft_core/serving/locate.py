"""Finding the model that a user names, and making sure that it stays that model while it is in use.

`Locator` keeps `sft gc` away from its files, and `Fingerprint` notices if they are written to.
"""

import glob
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from sft_core.base.digests import file_digest, stamp
from sft_core.base.errors import BadInput, Failure, listing
from sft_core.base.locations import is_hub_id, made_absolute
from sft_core.config.recipe import Request, Resolved, built_in_names, resolve, start_folder
from sft_core.config.settings import ModelSettings, Recipe
from sft_core.evaluation.validation import VALIDATION, ReferenceLosses, Validation
from sft_core.host.child import call_in_child
from sft_core.host.processes import scratch_folder
from sft_core.model.champions import load_champion, with_base
from sft_core.model.spec import ModelSpec
from sft_core.pipeline.resolving import resolve_in
from sft_core.release.export import REFERENCE_LOSSES
from sft_core.store import Do, Home, Output, Work
from sft_core.store.champions import (
    Champion,
    champion_folder,
    champions_file,
    read_champions,
    tracks_with_champions,
)
from sft_core.store.home import GC_LOCK
from sft_core.store.models import Model
from sft_core.store.runs import RunRecord, find_run

log = logging.getLogger(__name__)

_YAML = (".yaml", ".yml")
_READ_BY_A_MODEL = (".safetensors", ".bin", ".json", ".jinja", ".py")


class Located(NamedTuple):
    tag: str
    model: Model
    now: Recipe
    """The recipe as it stands today, which may differ from the one that trained the model."""
    home: Home


class Locator:
    """`request.recipe` is a recipe, an exported folder or a repository. For the last two, `recipe`
    may name the one that trained it."""

    def __init__(
        self,
        request: Request,
        tag: str | None = None,
        run: str | None = None,
        recipe: str | None = None,
    ) -> None:
        self._request, self._tag, self._run, self._start = request, tag, run, start_folder()
        self._home, self._resolved, source = Home.default(), None, request.recipe
        location = made_absolute(source, self._start)
        is_folder = Path(location).is_dir() and source not in built_in_names()
        is_repository = is_hub_id(location) and "/" in source and not source.endswith(_YAML)
        self._is_export = is_folder or is_repository
        if tag and run:
            raise BadInput("A tag and a run each name a model. Give one of them.")
        if self._is_export and (run or (tag and not is_repository)):
            raise BadInput(f"{source} holds one model, so it takes no {'run' if run else 'tag'}.")
        if recipe and not self._is_export:
            raise BadInput(f"{source} is no folder or repository, so it takes no second recipe.")
        if not self._is_export:
            self._resolved = resolve_in(self._home, request)
        elif recipe:
            self._resolved = resolve(request.but(recipe=recipe))

    def version(self) -> str | None:
        """A text that changes when `open` may give another model. None if it never will."""
        if self._is_export or self._tag or self._run or not self._resolved:
            return None
        file = champions_file(self._home, self._resolved.track)
        try:
            return stamp(file)
        except OSError:
            return ""

    @contextmanager
    def open(self) -> Iterator[Located]:
        with ExitStack() as held:
            if self._is_export:
                yield self._exported(self._request, self._tag, held)
                return
            assert self._resolved
            if self._is_read_only:
                scratch = Home(held.enter_context(scratch_folder()))
                yield self._stored(self._resolved, held, scratch)
                return
            with self._home.lock(GC_LOCK, shared=True):
                located = self._stored(self._resolved, held, self._home)
                for part in (located.model.tokenizer, *located.model.parts.values()):
                    self._keep(part.path, held)
            yield located

    def held_out(self, model: Model) -> list[list[int]]:
        """The ids of the few held-out rows that SFT_HOME keeps with this model, if it has it."""
        files = self._home.champions("").glob(f"*/{glob.escape(model.id)}/{REFERENCE_LOSSES}")
        losses = next(map(ReferenceLosses.at, files), None)
        if not losses and self._run:
            run = self._home.runs / find_run(self._home, self._run).id
            losses = Validation.load(run / VALIDATION).witnesses
        return [row.ids[-1] for row in losses.rows] if losses else []

    @cached_property
    def _is_read_only(self) -> bool:
        """Then nothing is locked in it, and what has to be built goes to a scratch folder."""
        folders = [each for each in (self._home.root, self._home.root / "locks") if each.exists()]
        if not all(os.access(folder, os.W_OK) for folder in folders):
            return True
        try:
            with self._home.lock_if_free(GC_LOCK, shared=True) if folders else nullcontext():
                return False
        except Failure:
            return True

    def _stored(self, resolved: Resolved, held: ExitStack, writable: Home) -> Located:
        home, track, do = self._home, resolved.track, partial(self._do, writable)
        if self._run:
            model = chosen_model(home, resolved, self._run, do)
            return Located(
                f"run-{find_run(home, self._run).id[:8]}", model, resolved.recipe, writable
            )
        if self._tag and (folder := _withdrawn(home, track, self._tag)):
            log.warning("%s was withdrawn by a rollback", self._tag)
            found = self._exported(self._request.but(recipe=str(folder)), None, held)
            return found._replace(tag=self._tag, home=writable)
        champion = (
            tagged_champion(home, track, self._tag) if self._tag else current_champion(home, track)
        )
        model = load_champion(home, track, champion, do, resolved.recipe.model)
        return Located(champion.tag, model, resolved.recipe, writable)

    def _exported(self, request: Request, revision: str | None, held: ExitStack) -> Located:
        scratch = Home(held.enter_context(scratch_folder()))
        arguments = request, self._start, revision, self._resolved and self._resolved.recipe
        model, now = call_in_child("sft_core.serving.exports:fetch", *arguments, scratch)
        self._keep(model.folder.resolve(), held)
        home = self._home if self._home.root.is_dir() and not self._is_read_only else scratch
        return Located(revision or model.id[:8], model, now, home)

    def _keep(self, part: Path, held: ExitStack) -> None:
        if part.is_relative_to(self._home.root) and not self._is_read_only:
            held.enter_context(self._home.using(part.parent))

    def _do(self, writable: Home, work: Work) -> Output:
        """Fetching a base model configures the Hub's client, which is not ours to do here."""
        return work.find(self._home) or call_in_child("sft_core.store:Work.do", work, writable)


def chosen_model(home: Home, resolved: Resolved, run: str | None, do: Do) -> Model:
    """That run's model, or else the champion."""
    if run:
        return model_of_run(home, find_run(home, run), do, resolved.recipe.model)
    champion = current_champion(home, resolved.track)
    return load_champion(home, resolved.track, champion, do, resolved.recipe.model)


def model_of_run(home: Home, record: RunRecord, do: Do, *known: ModelSettings) -> Model:
    """A promoted model outlasts its run's outputs, in its champion's folder."""
    try:
        model = validation_of(home, record).candidate
    except Failure:
        if not (champion := kept_champion(home, record)):
            raise
        return load_champion(home, record.line or record.recipe, champion, do, *known)
    return with_base(model, do, *known) if model.is_adapter else model


def kept_champion(home: Home, record: RunRecord) -> Champion | None:
    """The champion that has this run's model, if its folder is still there."""
    track = record.line or record.recipe
    validation = Validation.at(home.runs / record.id / VALIDATION)
    champion = validation and read_champions(home, track).find(validation.candidate.id)
    return champion if champion and champion_folder(home, track, champion.id).exists() else None


def current_champion(home: Home, track: str) -> Champion:
    if champion := read_champions(home, track).current:
        return champion
    tracks = tracks_with_champions(home)
    others = f" There are champions for {', '.join(tracks)}." if tracks else ""
    raise BadInput(
        f"{track} has no champion.{others} Give the --demo, --model and --data that it "
        "was trained with, or name a run with --run."
    )


def validation_of(home: Home, record: RunRecord) -> Validation:
    if not (file := home.runs / record.id / VALIDATION).exists():
        if record.state == "running":
            raise BadInput(f"Run {record.id[:8]} is still going, and has not validated a model.")
        raise BadInput(f"Run {record.id[:8]} did not get as far as validating a model.")
    validation = Validation.load(file)
    model = validation.candidate.relocated(home)
    for part in (model.tokenizer, model.trained):
        if part and not Output.at(part.path.parent):
            missing = "missing. `sft gc` keeps only keep.runs runs"
            fate = "damaged" if part.path.exists() else missing
            raise Failure(f"The model of run {record.id[:8]}, in {part.path}, is {fate}.")
    report = validation.report and home.relocated(validation.report)
    return validation.but(candidate=model, report=report)


def tagged_champion(home: Home, track: str, tag: str) -> Champion:
    current_champion(home, track)
    history = read_champions(home, track).history[::-1]
    for champion in history:
        if tag in (champion.tag, f"v{champion.number}"):
            if not champion_folder(home, track, champion.id).exists():
                hint = f" It is also in {champion.published.repo_id}." if champion.published else ""
                raise BadInput(f"{champion.tag} was deleted by `sft gc` (keep.champions).{hint}")
            return champion
    tags = listing([each.tag for each in history], most=10)
    raise BadInput(f"{track} has no model with the tag {tag!r}. Its tags are {tags}.")


def _withdrawn(home: Home, track: str, tag: str) -> Path | None:
    """A job that has pinned a model must still get it after a rollback, which drops its record."""
    champions, short_id = read_champions(home, track), tag.partition("-")[2]
    if tag in (each.tag for each in champions.history):
        return None
    ids = (each for each in champions.rolled_back if each[:8] == short_id)
    folders = (champion_folder(home, track, each) / "model" for each in ids)
    return next(filter(Path.exists, folders), None)


class _File(NamedTuple):
    path: Path
    inode: int
    digest: str


class Fingerprint:
    """The digests of a loaded model's files.

    A base model's weights are links to the user's own files. A process that is started again reads
    them anew, and one that is running may have them mapped into its memory.
    """

    def __init__(self, tag: str, spec: ModelSpec) -> None:
        folders = dict.fromkeys(filter(None, (spec.weights, spec.adapter, spec.tokenizer)))
        paths = (path for folder in folders for path in sorted(folder.iterdir()))
        self._tag = tag
        self._files = [
            _File(path, path.stat().st_ino, _digest(path))
            for path in paths
            if path.suffix in _READ_BY_A_MODEL and path.is_file()
        ]

    def check(self, is_running: bool) -> None:
        """A running process keeps a file that was deleted, or replaced by another."""
        for file in self._files:
            try:
                is_replaced = file.path.stat().st_ino != file.inode
                is_same = (is_running and is_replaced) or _digest(file.path) == file.digest
            except OSError:
                is_same = is_running
            if not is_same:
                raise Failure(
                    f"{file.path.resolve()} has changed since {self._tag} was loaded, so its "
                    "scores would change too. Restore the file, or load the model again."
                )


def _digest(path: Path) -> str:
    """Only a file that has been touched is read again."""
    return _digest_at(path.resolve(), stamp(path))


@lru_cache(maxsize=4096)
def _digest_at(path: Path, _stamp: str) -> str:
    return file_digest(path)
