"""The publish step. It reconciles: whatever an earlier attempt did, it does only what is left."""

import logging
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from sft_core.errors import Failure
from sft_core.recipe import Resolved
from sft_core.release.card import model_card
from sft_core.release.export import export
from sft_core.release.hub import open_repository, upload
from sft_core.steps import Downloaded
from sft_core.store.champions import (
    Champion,
    Champions,
    champion_folder,
    champions_file,
    read_champions,
)
from sft_core.store.contents import is_whole, seal
from sft_core.store.home import Home
from sft_core.store.outputs import Output
from sft_core.store.runs import Published
from sft_core.validation.validate import Validation

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Release:
    folder: Path
    published: Published | None
    changed: bool


def publish(
    home: Home,
    resolved: Resolved,
    run_id: str,
    inputs: Downloaded,
    trained: Output,
    validation: Validation,
) -> Release:
    recipe, line = resolved.recipe, resolved.line
    folder = champion_folder(home, line, validation.candidate)
    with home.lock(f"champion-{line}", f"publishing {line}"):
        champions = read_champions(home, line)
        before = champions.current
        reigning = before if before and before.id == validation.candidate else None
        if not reigning and (before and before.id) != validation.against:
            raise Failure(
                "Another model became the champion while this one was being validated. "
                "Run again to compare the two; nothing will be trained."
            )

        champion = reigning
        if champion is None or not is_whole(folder, champion.files):
            shutil.rmtree(folder, ignore_errors=True)
            export(folder, trained, inputs.tokenizer, inputs.weights, inputs.base)
            card = model_card(recipe, inputs.base, validation)
            (folder / "model/README.md").write_text(card, encoding="utf-8")
            champion = reigning or Champion(
                id=validation.candidate,
                run=run_id,
                promoted=datetime.now(UTC),
                recipe=recipe,
                base=inputs.base,
                base_digest=inputs.weights.digest,
                files={},
                metrics=validation.metrics,
                decision=validation.decision,
            )
            champion = champion.but(files=seal(folder))

        if repo_id := recipe.publish.repo_id:
            repository = open_repository(home, repo_id, recipe.publish.private)
            published = upload(repository, folder / "model", champion.id, f"Promote run {run_id}")
            log.info("%s holds this model, at commit %s", published.repo_id, published.commit)
            champion = champion.but(published=published)

        # Last, so that a failed upload leaves the champion as it was.
        if champion != before:
            earlier = champions.history[:-1] if reigning else champions.history
            Champions(history=(*earlier, champion)).save(champions_file(home, line))
    return Release(folder / "model", champion.published if repo_id else None, champion != before)
