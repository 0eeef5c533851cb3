"""The publish step."""

import logging
from functools import partial

from sft_core.evaluation.validation import Validation
from sft_core.pipeline.plan import Planner
from sft_core.pipeline.step import NETWORK_RETRIES, RunContext, step
from sft_core.pipeline.steps.download import Downloaded
from sft_core.pipeline.steps.validate import validate
from sft_core.release.export import Form
from sft_core.release.gguf.exporter import lacks_ggufs
from sft_core.release.publish import ChampionMoved, Publisher
from sft_core.store import Output
from sft_core.store.champions import Champion, read_champions
from sft_core.store.runs import PROMOTED_REPORT, REPORT

log = logging.getLogger(__name__)


@step(NETWORK_RETRIES, needs=["grade", "balance", "train", "validate"])
def publish(
    run: RunContext, inputs: Downloaded, examples: Output, trained: Output, validation: Validation
) -> None:
    """Export and upload a promoted model, and then make it the champion."""
    run.note(status="skipped", output=None, figures={})
    held_out = partial(inputs.suite, run.recipe, examples)
    publisher = Publisher(run.home, run.resolved.track, run.recipe, run.do, held_out)
    if trust := validation.champions_trust:
        publisher.renew(trust, upload=not validation.decision.promoted)
        log.info("The champion is now calibrated for this recipe's settings")
    while validation.decision.promoted:
        try:
            release = publisher.promote(run.id, validation)
        except ChampionMoved as moved:
            log.info("%s Validating it again.", moved)
            validation = validate.work(run, inputs, examples, trained)
        else:
            run.note(status="ran" if release.changed or trust else "skipped", output=release.folder)
            run.update(published=release.published)
            if validation.decision.verdict == "unchanged":
                _restore_promotion(run)
            else:
                if (page := run.folder / PROMOTED_REPORT).exists():
                    page.replace(run.folder / REPORT)
                log.info("The champion of %s is now %s", release.line, release.tag)
            return


def _restore_promotion(run: RunContext) -> None:
    """An earlier attempt promoted the model, and then failed or died. That stays on record."""
    champion = read_champions(run.home, run.resolved.track).current
    if champion and champion.run == run.id:
        run.note(status="ran")
        run.update(gate=champion.decision, reference=champion.reference)


@publish.plans
def _plan(planner: Planner, *_: object) -> None:
    champion = read_champions(planner.home, planner.resolved.track).current
    uploaded = champion and champion.published and champion.recipe.publish
    wanted, validation = planner.recipe.publish, planner["validate"]
    decision = validation and validation.decision
    if not decision:
        planner.note("depends", "runs if the gate promotes the model")
    elif decision.verdict == "promoted":
        planner.note("run", decision.reason)
    elif decision.promoted and wanted.places and uploaded != wanted:
        planner.note(
            "run", f"the champion is not yet in {' and '.join(wanted.places)} in this form"
        )
    elif decision.promoted and champion and (lack := _lacking_form(planner, champion)):
        planner.note("run", f"the champion is not yet {lack}")
    elif validation.champions_trust:
        planner.note("run", "the champion is not yet calibrated for these settings")
    else:
        planner.note("skipped", decision.reason)


def _lacking_form(planner: Planner, champion: Champion) -> str | None:
    form = Form(planner.home, planner.resolved.track, champion, planner.recipe, planner.do)
    if form.is_merged and not planner.recipe.publish.places and not form.folder.exists():
        return "merged"
    return "in these GGUF files" if lacks_ggufs(form.gguf_folder.parent, planner.recipe) else None
