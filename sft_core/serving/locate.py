"""Finding the model that a user names, and making sure that it stays that model while it is in use.

`Locator` keeps `sft gc` away from its files, and `Fingerprint` notices if they are written to.
"""

import glob
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple, Self

from sft_core.base.digests import file_digest, stamp
from sft_core.base.errors import BadInput, Failure
from sft_core.base.locations import is_hub_id, is_url, made_absolute
from sft_core.config.recipe import Request, Resolved, built_in_names, resolve, start_folder
from sft_core.config.settings import Recipe
from sft_core.evaluation.validation import VALIDATION, ReferenceLosses, Validation
from sft_core.host.child import call_in_child
from sft_core.host.processes import scratch_folder
from sft_core.model.files import base_model, untrained
from sft_core.model.spec import ModelSpec
from sft_core.objectives import form_of
from sft_core.pipeline.model_refs import ModelRef, ModelResolver
from sft_core.pipeline.tracks import resolve_in
from sft_core.release.export import REFERENCE_LOSSES
from sft_core.store import Home, Output, Work
from sft_core.store.champions import champions_file, read_champions
from sft_core.store.exports import INDEX_FILE
from sft_core.store.home import GC_LOCK
from sft_core.store.models import Model
from sft_core.store.runs import find_run
from sft_core.store.trust import TRUST_FILE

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
    """`request.recipe` is a recipe, or the folder, URL or repository of an export. For those,
    `recipe` may name the one that trained it."""

    def __init__(
        self,
        request: Request,
        tag: str | None = None,
        run: str | None = None,
        recipe: str | None = None,
        base: bool = False,
    ) -> None:
        """With `base`, it gives that model as it was before its training, with the same prompts."""
        self._is_base = base
        self._request, self._start = request, start_folder()
        self._ref = ModelRef.from_options(run, tag)
        self._home, self._resolved, source = Home.default(), None, request.recipe
        location = made_absolute(source, self._start)
        is_folder = is_url(location) or (Path(location).is_dir() and source not in built_in_names())
        is_repository = is_hub_id(location) and "/" in source and not source.endswith(_YAML)
        self._is_export = is_folder or is_repository
        if self._is_export and run:
            raise BadInput(f"{source} holds one model, so it takes no run.")
        if tag and is_folder and not (is_url(location) or Path(location, INDEX_FILE).exists()):
            raise BadInput(f"{source} holds one model, so it takes no tag.")
        if recipe and not self._is_export:
            raise BadInput(f"{source} is no folder or repository, so it takes no second recipe.")
        if not self._is_export:
            self._resolved = resolve_in(self._home, request)
        elif recipe:
            self._resolved = resolve(request.but(recipe=recipe))

    def of_base(self) -> Self:
        (other := copy(self))._is_base = True
        return other

    def version(self) -> str | None:
        """A text that changes when `open` may give another model. None if it never will."""
        if self._is_export or self._ref.kind != "champion" or not self._resolved:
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
                revision = self._ref.name or None  # A tag.
                yield self._exported(self._request, revision, held)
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
        if not losses and self._ref.kind == "run":
            run = self._home.runs / find_run(self._home, self._ref.name).id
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
        resolver, ref = ModelResolver(self._home, resolved), self._ref
        if folder := resolver.withdrawn(ref):
            log.warning("%s was withdrawn by a rollback", ref.name)
            found = self._exported(self._request.but(recipe=str(folder)), None, held)
            return found._replace(tag=found.tag if self._is_base else ref.name, home=writable)
        if self._is_base:
            return Located("base", self._base_of(resolver, writable), resolved.recipe, writable)
        named = resolver.load(ref, partial(self._do, writable))
        return Located(named.tag, named.model, resolved.recipe, writable)

    def _base_of(self, resolver: ModelResolver, writable: Home) -> Model:
        resolved, do = resolver.resolved, partial(self._do, writable)
        if self._ref.kind != "champion" or read_champions(self._home, resolved.track).current:
            return untrained(resolver.load(self._ref, do).model, do, resolved.recipe.model)
        # Nothing has been trained, so only the recipe's rows can tell what kind of model it is.
        from sft_core.pipeline.lazy_steps import LazySteps  # Its libraries change os.environ.

        steps = LazySteps(writable, resolved, partial(Work.do, home=writable), until="balance")
        form = form_of(resolved.recipe, steps["balance"])
        return base_model(resolved.recipe, steps["pin"].model, do).but(form=form)

    def _exported(self, request: Request, revision: str | None, held: ExitStack) -> Located:
        scratch = Home(held.enter_context(scratch_folder()))
        arguments = request, self._start, revision, self._resolved and self._resolved.recipe
        tag, model, now = call_in_child("sft_core.serving.exports:fetch", *arguments, scratch)
        self._keep(model.folder.resolve(), held)
        home = self._home if self._home.root.is_dir() and not self._is_read_only else scratch
        if self._is_base:
            if not model.is_adapter:
                raise BadInput(f"{request.recipe} holds a whole model, and not its base.")
            return Located("base", model.untrained(), now, home)
        return Located(tag or model.id[:8], model, now, home)

    def _keep(self, part: Path, held: ExitStack) -> None:
        if part.is_relative_to(self._home.root) and not self._is_read_only:
            held.enter_context(self._home.using(part.parent))

    def _do(self, writable: Home, work: Work) -> Output:
        """Fetching a base model configures the Hub's client, which is not ours to do here."""
        return work.find(self._home) or call_in_child("sft_core.store:Work.do", work, writable)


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
            if path.suffix in _READ_BY_A_MODEL and path.name != TRUST_FILE and path.is_file()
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
