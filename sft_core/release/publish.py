"""Promoting a model to champion (the model in use), and rolling back to the one before.

Both are safe to retry: they do only what an earlier attempt left undone. The upload comes first
and the local list of champions last, so after a failure what is published may be ahead until
the retry.
"""

import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from sft_core.base.digests import digest_of, stamp
from sft_core.base.errors import BadInput, Failure
from sft_core.base.frozen import Frozen
from sft_core.base.locations import write_atomically
from sft_core.config.settings import PublishSettings, Recipe
from sft_core.evaluation.evaluate import EvalData
from sft_core.evaluation.gate import becomes_anchor
from sft_core.evaluation.scoring import Evaluator
from sft_core.evaluation.validation import Validation
from sft_core.model.files import with_base
from sft_core.model.folder import CARD
from sft_core.release import hub
from sft_core.release.card import model_card
from sft_core.release.export import FORMS, Files, Form, content_of, export_validated
from sft_core.release.gguf.exporter import GgufExporter, GgufRefused, lacks_ggufs
from sft_core.release.shelf import Shelf
from sft_core.store import Do, Home
from sft_core.store.champions import Champion, Champions, champion_folder, locked_champions
from sft_core.store.exports import Ggufs
from sft_core.store.models import Model
from sft_core.store.outputs import Contents, is_intact, list_contents
from sft_core.store.runs import Published
from sft_core.store.trust import TRUST_FILE, Trust

log = logging.getLogger(__name__)

_RENEWAL = "Calibrate the model again"


class ChampionMoved(Failure):
    """The validation was against a champion that has since been replaced."""


class Release(Frozen):
    line: str  # The track.
    tag: str
    run: str
    """The run that trained the champion."""
    folder: Path
    published: Published | None
    changed: bool


class Places(NamedTuple):
    """Where a recipe publishes."""

    repository: hub.Repository | None
    shelf: Shelf | None

    def check_are_free_for(self, home: Home, track: str) -> None:
        if self.repository:
            hub.check_is_free_for(home, self.repository, track)
        if self.shelf:
            self.shelf.check_is_free_for(track)


def open_places(home: Home, own: PublishSettings) -> Places:
    """Raises if one of them holds somebody else's model."""
    shelf = Shelf(home, own.to) if own.to else None
    if not own.repo_id:
        return Places(None, shelf)
    return Places(hub.open_repository(home, own.repo_id, own.private, own.license), shelf)


@dataclass(frozen=True)
class Publisher:
    home: Home
    track: str
    recipe: Recipe
    do: Do
    held_out: Callable[[], EvalData] | None = None
    """The rows on which to validate the files of `publish.gguf`, for a promotion."""

    def promote(self, run_id: str, validation: Validation) -> Release:
        candidate, recipe = validation.candidate, self.recipe
        ggufs = self._new_ggufs(candidate)  # It may take an hour, in which a rollback must work.
        with locked_champions(self.home, self.track) as champions:
            before = champions.current
            if before and before.id == candidate.id:
                champion = before.but(files=self._ensure_exported(champions, validation))
            else:
                champion = self._new_champion(champions, run_id, validation)
            places = open_places(self.home, recipe.publish)
            if validation.decision.verdict != "forced":
                places.check_are_free_for(self.home, self.track)
            form, message = self._form(champion, recipe), f"Promote run {run_id}"
            is_saved = not ggufs and (any(places) or form.folder.exists())
            if ggufs:
                _save(ggufs, form.gguf_folder)
            published = self._hand_over(form, places, message, is_promotion=True)
            if published:
                champion = champion.but(published=published)
            if published and champion.recipe.publish != recipe.publish:
                champion = champion.with_section("publish", recipe.publish)
            if champion != before:
                champions.with_champion(champion).store(self.home, self.track)
        return self._outcome(form, published, changed=champion != before or not is_saved)

    def renew(self, trust: Trust, upload: bool) -> None:
        """Give a champion what a later validation has found of it. With `upload`, a repository
        that has it as this recipe would publish it gets that too."""
        with locked_champions(self.home, self.track) as champions:
            champions = champions.with_trust(trust)
            if not (champion := champions.find(trust.model)):
                return  # It was rolled back meanwhile.
            recipe, own = self.recipe, champion.recipe.publish
            is_there = champion == champions.current and champion.published
            if upload and is_there and own == recipe.publish:
                form, places = self._form(champion, recipe), open_places(self.home, own)
                published = self._hand_over(form, places, _RENEWAL, is_promotion=True)
                champions = champions.with_champion(champion.but(published=published))
            else:
                self._write_notes(champion, own, {})
            champions.store(self.home, self.track)

    def roll_back(self) -> Release:
        with locked_champions(self.home, self.track) as champions:
            if len(champions.history) < 2:
                count = "only one champion" if champions.history else "no champion"
                raise BadInput(f"{self.track} has had {count}, so there is none to go back to.")
            *older, restored, withdrawn = champions.history
            if not is_intact(self._folder(restored), restored.files):
                raise Failure(
                    f"The champion before this one is damaged, or was deleted by `sft gc` "
                    f"(keep.champions): {self._folder(restored)}"
                )
            asked = publish = self.recipe.publish
            if withdrawn.published:  # Wherever that model is, it is withdrawn.
                then = withdrawn.recipe.publish
                where = {"repo_id": asked.repo_id or then.repo_id, "to": asked.to or then.to}
                publish = (asked if asked.places else then).but(**where)
            places, message = open_places(self.home, publish), f"Roll back to {restored.tag}"
            form = self._form(restored, self.recipe.but(publish=publish))
            if publish.gguf and not form.ggufs:
                log.warning("%s has no GGUF files. `sft export` can make them.", restored.tag)
            published = self._hand_over(form, places, message, is_promotion=False)
            restored = restored.but(published=published or restored.published)
            # A model that was promoted twice may have been withdrawn, and now be restored.
            out = tuple(one for one in (*champions.rolled_back, withdrawn.id) if one != restored.id)
            champions.but(history=(*older, restored), rolled_back=out).store(self.home, self.track)
        return self._outcome(form, published, changed=True)

    def _outcome(self, form: Form, published: Published | None, changed: bool) -> Release:
        return Release(
            line=self.track,
            tag=form.champion.tag,
            run=form.champion.run,
            folder=self._folder(form.champion) / "model" if published else form.folder,
            published=published,
            changed=changed,
        )

    def _new_champion(self, champions: Champions, run_id: str, validation: Validation) -> Champion:
        candidate, decision, before = validation.candidate, validation.decision, champions.current
        moved = (before and before.id) != validation.against
        if decision.verdict != "forced" and (moved or candidate.id in champions.rolled_back):
            raise ChampionMoved("The champion changed while this model was being validated.")
        anchor = None if becomes_anchor(decision) else champions.anchor
        return Champion(
            **candidate.record(),
            run=run_id,
            promoted=datetime.now(UTC),
            number=max(champions.promotions, len(champions.history)) + 1,
            anchor=anchor.id if anchor else None,
            base_digest=candidate.weights.digest,
            files=self._ensure_exported(champions, validation),
            metrics=validation.metrics,
            reference=validation.reference,
            decision=decision,
        )

    def _ensure_exported(self, champions: Champions, validation: Validation) -> Contents:
        folder = champion_folder(self.home, self.track, validation.candidate.id)
        known = champions.find(validation.candidate.id)
        if known and is_intact(folder, known.files):
            return known.files
        # Never delete `folder` first: if the list of champions was lost, it is the only copy.
        shutil.rmtree(draft := folder.with_name(".draft"), ignore_errors=True)
        export_validated(draft, self.home, validation, self.do)
        files = list_contents(draft)
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(folder / name)
        shutil.rmtree(draft)
        return {name: each.but(stamp=stamp(folder / name)) for name, each in files.items()}

    def _form(self, champion: Champion, recipe: Recipe) -> Form:
        return Form(self.home, self.track, champion, recipe, self.do)

    def _new_ggufs(self, model: Model) -> Files:
        """Those that the recipe asks for, made and validated, unless the model has them already."""
        recipe = self.recipe
        if not lacks_ggufs(champion_folder(self.home, self.track, model.id), recipe):
            return {}
        assert self.held_out
        model = with_base(model, self.do, recipe.model) if model.is_adapter else model
        exporter = GgufExporter(Evaluator(self.home, recipe, self.do), self.held_out(), model)
        try:
            return exporter.export(recipe.publish.gguf)[1]
        except GgufRefused as refusal:
            advice = "Change publish.gguf and run again, which trains nothing again."
            raise Failure(f"{refusal} Nothing was published. {advice}") from None

    def _hand_over(
        self, form: Form, places: Places, message: str, is_promotion: bool
    ) -> Published | None:
        """Write the notes, and bring each place up to date. Without any, save the model beside the
        stored one, if it is wanted in another form."""
        champion, settings, (repository, shelf) = form.champion, form.recipe.publish, places
        on_hub = repository.metadata if repository else {}
        own_files = cache(lambda: form.files(check=is_promotion))

        def with_notes(ggufs: Ggufs | None) -> Files:
            config = content_of(own_files()["config.json"]) if not form.is_adapter else None
            notes = self._notes(champion, config, settings, on_hub, ggufs)
            return own_files() | {name: text.encode() for name, text in notes.items()}

        self._write_notes(champion, settings, on_hub)
        if not (repository or shelf):
            if not form.folder.exists():
                _save(with_notes(None), form.folder)
            return None

        published, ggufs = Published(tag=champion.tag), form.ggufs
        if shelf:
            how = digest_of([form.is_adapter, bool(form.renamed), ggufs and ggufs.model_dump()])
            unlisted = settings.but(repo_id=None)
            notes = partial(self._notes, champion, publish=unlisted, on_hub={}, ggufs=ggufs)
            shelf.hold(self.track, champion, how, lambda: own_files() | form.gguf_files(), notes)
            published = published.but(to=shelf.location)
        if not repository:
            return published

        # An earlier attempt may have made the commit, and died before the Hub answered.
        commit = repository.commit_holding(
            champion.id, form.is_adapter, settings.license, bool(form.renamed)
        )
        if not commit or (repository.trust, repository.ggufs) != (champion.trust, ggufs):
            files = with_notes(ggufs) | form.gguf_files()
            commit = hub.upload(self.home, repository, files, champion.id, message)
        published = published.but(repo_id=repository.repo_id, commit=commit)
        if published != champion.published:
            hub.tag(repository.repo_id, commit, champion.tag, move=is_promotion)
        log.info("%s holds this model, as %s, at %s", repository.repo_id, champion.tag, commit)
        return published

    def _notes(
        self,
        champion: Champion,
        config: bytes | None,
        publish: PublishSettings,
        on_hub: Mapping[str, Any],
        ggufs: Ggufs | None = None,
    ) -> dict[str, str]:
        """The card and the `TRUST_FILE` of a model with this config.json. They may change while it
        stays the same, so they are not among the files whose digests are kept."""
        tokenizer = self._folder(champion) / "tokenizer"
        card = model_card(champion, tokenizer, config, publish, on_hub, ggufs)
        trust = {TRUST_FILE: champion.trust.model_dump_json(indent=1)} if champion.trust else {}
        return {CARD: card, **trust}

    def _write_notes(
        self, champion: Champion, publish: PublishSettings, on_hub: Mapping[str, Any]
    ) -> None:
        """Into each form in which the champion is stored. Only `model` may be in a repository."""
        is_uploaded = not (publish.merge and champion.recipe.lora.rank)
        for folder in filter(Path.exists, (self._folder(champion) / name for name in FORMS)):
            own = publish if is_uploaded and folder.name == "model" else publish.but(repo_id=None)
            config = next(map(content_of, folder.glob("config.json")), None)
            for name, text in self._notes(champion, config, own, on_hub).items():
                write_atomically(folder / name, text)

    def _folder(self, champion: Champion) -> Path:
        return champion_folder(self.home, self.track, champion.id)


def _save(files: Files, folder: Path) -> None:
    """The folder appears whole or not at all."""
    shutil.rmtree(draft := folder.with_name(".draft"), ignore_errors=True)
    for name, file in files.items():
        (place := draft / name).parent.mkdir(parents=True, exist_ok=True)
        place.write_bytes(file) if isinstance(file, bytes) else shutil.copyfile(file, place)
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)
