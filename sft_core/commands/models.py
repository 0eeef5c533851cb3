"""The commands that move a champion by hand: `sft promote` and `sft rollback`."""

from functools import partial

from sft_core.base.errors import BadInput
from sft_core.base.locations import moved
from sft_core.config.recipe import Request, Resolved, start_folder
from sft_core.config.settings import PublishSettings
from sft_core.model.files import is_gone
from sft_core.pipeline.lazy_steps import held_out_of
from sft_core.pipeline.model_refs import validation_of
from sft_core.pipeline.tracks import resolve_in
from sft_core.release.publish import Publisher, Release
from sft_core.store.gc import without_gc
from sft_core.store.runs import Moment, find_run


def promote(run: str, repo_id: str | None) -> Release:
    """Make a run's model the champion, whatever the gate said."""
    with without_gc() as (home, do):
        record = find_run(home, run)
        if record.is_trial:
            raise BadInput(
                f"Run {record.id[:8]} is a sweep's trial, which left some training rows out and "
                "never faced the gate. Train its settings with `sft run`, as the sweep's end shows."
            )
        validation = validation_of(home, record)
        recipe = validation.candidate.recipe
        decision = validation.decision.worded_for(Moment.PENDING)
        if is_gone(validation.candidate.base) and record.folder:  # The project may have moved.
            name = moved(recipe.model.name, record.folder, start_folder())
            recipe = recipe.but(model=recipe.model.but(name=name))
        if repo_id:
            try:
                publish = PublishSettings.model_validate(dict(recipe.publish, repo_id=repo_id))
            except ValueError:
                raise BadInput(f"--repo-id should be OWNER/NAME, not {repo_id!r}.") from None
            recipe = recipe.but(publish=publish)
        reason = f"Promoted by hand. The gate said: {decision.reason}"
        forced = decision.but(promoted=True, verdict="forced", reason=reason)
        validation = validation.but(decision=forced)
        own = Resolved(recipe=recipe, demo=False, track=record.line or recipe.name)
        held_out = partial(held_out_of, home, own, do, validation.candidate, record.id)
        publisher = Publisher(home, own.track, recipe, do, held_out)
        release = publisher.promote(record.id, validation)
    if release.published and record.state != "running":
        record.but(published=release.published).store(home)
    return release


def roll_back(request: Request) -> Release:
    with without_gc() as (home, do):
        resolved = resolve_in(home, request)
        return Publisher(home, resolved.track, resolved.recipe, do).roll_back()
