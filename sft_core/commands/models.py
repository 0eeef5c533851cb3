"""The commands that take a trained model: `sft eval`, `promote` and `rollback`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from sft_core.base.errors import BadInput
from sft_core.base.frozen import Frozen
from sft_core.base.locations import moved
from sft_core.config.recipe import Request, start_folder
from sft_core.config.settings import PublishSettings
from sft_core.evaluation.assessment import assess, base_of
from sft_core.evaluation.comparison import ALREADY, compare
from sft_core.evaluation.evaluator import Evaluator
from sft_core.evaluation.gate import judge
from sft_core.loaded.locating import chosen_model, validation_of
from sft_core.model.files import is_gone
from sft_core.pipeline import pins
from sft_core.pipeline.direct_run import DirectRun
from sft_core.pipeline.resolving import resolve_in
from sft_core.release.publish import Publisher, Release
from sft_core.store import Do, Home, Work
from sft_core.store.home import GC_LOCK
from sft_core.store.models import Model
from sft_core.store.runs import Against, Decision, Metrics, Slice, find_run


class Evaluation(Frozen):
    recipe: str
    model: Path
    against: Against
    metrics: Metrics
    reference: Metrics
    slices: tuple[Slice, ...]
    gate: Decision
    """What the gate would say of that comparison. Nothing is promoted."""


def evaluate(request: Request, run: str | None) -> Evaluation:
    """Score a model on today's held-out rows. The champion is compared with its base model, and a
    run's model with the champion, as the validate step would."""
    with _without_gc() as (home, do):
        resolved = resolve_in(home, request)
        recipe, model = resolved.recipe, chosen_model(home, resolved, run, do)
        steps = DirectRun(home, resolved, do, pin=pins.pin_all(home, resolved).but(start=None))
        evaluator, suite = Evaluator(home, recipe, do), steps["grade"].suite(steps["balance"])
        pinned = run and pins.Pins.stored(home, home.runs / find_run(home, run).id / pins.PINS)
        outcome = compare(evaluator, suite, resolved.track, model, pinned.start if pinned else None)
        found, decision = outcome.assessment, outcome.decision.as_pending()
        if not found:
            base: dict[Against, Model] = {"base model": base_of(evaluator, suite, model)}
            found = assess(evaluator, suite, model, base, outcome.champions.history)
            beside = judge(recipe.gate, *found.judged, found.metrics, found.capped)
            reason = f"{ALREADY} Beside its base, {beside.reason.partition(': ')[2]}"
            decision = (decision if run else beside).but(reason=reason)
    return Evaluation(
        recipe=recipe.name,
        model=model.folder,
        against=next(iter(found.reference_scores)),
        metrics=found.metrics,
        reference=found.reference_metrics,
        slices=found.slices,
        gate=decision,
    )


def promote(run: str, repo_id: str | None) -> Release:
    """Make a run's model the champion, whatever the gate said."""
    with _without_gc() as (home, do):
        record = find_run(home, run)
        validation = validation_of(home, record)
        recipe, decision = validation.candidate.recipe, validation.decision.as_pending()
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
        publisher = Publisher(home, record.line or recipe.name, recipe, do)
        release = publisher.promote(record.id, validation)
    if release.published and record.state != "running":
        record.but(published=release.published).store(home)
    return release


def roll_back(request: Request) -> Release:
    with _without_gc() as (home, do):
        resolved = resolve_in(home, request)
        return Publisher(home, resolved.track, resolved.recipe, do).roll_back()


@contextmanager
def _without_gc() -> Iterator[tuple[Home, Do]]:
    """No run record lists what these commands use, so `sft gc` is held off instead."""
    home = Home.default()
    with home.lock(GC_LOCK, shared=True):
        yield home, partial(Work.do, home=home)
