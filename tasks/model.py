"""The tasks that make, judge and release the model."""

import logging

from sft_core.base import markdown
from sft_core.evaluation.evaluator import Evaluator
from sft_core.evaluation.report.headline import as_promoted
from sft_core.evaluation.validate import VALIDATION, Validation
from sft_core.evaluation.validate import validate as validate_model
from sft_core.pipeline import works as steps
from sft_core.pipeline.works import Downloaded
from sft_core.release.publish import ChampionMoved, Publisher, Release
from sft_core.store.champions import champion_folder
from sft_core.store.outputs import Output
from sft_core.store.runs import REPORT
from sft_core.training.report import training_report
from tasks.artifacts import report_link, show, show_progress
from tasks.run import Run
from tasks.step import NETWORK, WORKER, step

log = logging.getLogger("sft_core.pipeline.works")


@step(retry_after=WORKER)
def train(run: Run, inputs: Downloaded, tokens: Output) -> Output:
    """Train under DeepSpeed, from the last whole checkpoint if there is one."""
    trained = run.do(steps.train(run.home, run.recipe, inputs, tokens))
    run.update(model=trained.folder / "model")
    show_progress(1, f"Trained for {trained.figures['steps']:,} steps")
    show("training-report", "Parameters, speed and loss", training_report(trained))
    return trained


@step(retry_after=WORKER)
def validate(run: Run, inputs: Downloaded, examples: Output, trained: Output) -> Validation:
    """Score the candidate and its references on the same rows, and ask the gate."""
    validation = _judged(run, inputs, examples, trained)
    scored = [each for each in run.done if each.manifest.key.step in ("score", "solve")]
    run.note(status="cached" if all(each.cached for each in scored) else "ran")
    if scored:
        run.note(output=scored[0].folder, figures=scored[0].figures)
    return validation


@step(retry_after=NETWORK)
def publish(
    run: Run, inputs: Downloaded, examples: Output, trained: Output, validation: Validation
) -> None:
    """Upload a promoted model in one commit, and then make it the champion."""
    run.note(status="skipped", output=None, figures={})
    publisher = Publisher(run.home, run.resolved.track, run.recipe, run.do)
    while validation.decision.promoted:
        try:
            release = publisher.promote(run.id, validation)
        except ChampionMoved as moved:
            log.info("%s Validating it again.", moved)
            validation = _judged(run, inputs, examples, trained)
        else:
            run.note(status="ran" if release.changed else "skipped", output=release.folder)
            run.update(published=release.published)
            if validation.decision.verdict != "unchanged":
                _announce(run, release)
            return


def _announce(run: Run, release: Release) -> None:
    if (file := run.folder / REPORT).exists():
        file.write_text(as_promoted(file.read_text(encoding="utf-8")), encoding="utf-8")
    log.info("The champion of %s is now %s", release.line, release.tag)


def _judged(run: Run, inputs: Downloaded, examples: Output, trained: Output) -> Validation:
    line, assessor = run.resolved.track, Evaluator(run.home, run.recipe, inputs, run.do)
    validation, found = validate_model(assessor, line, examples, trained)
    if found:
        from sft_core.evaluation.report.page import gather  # matplotlib takes a second to load.

        file, report = run.folder / REPORT, gather(run.home, run.record, validation, found, trained)
        file.write_text(report.html(), encoding="utf-8")
        show("validation-plots", "Loss, calibration and past runs", report.plots_in_markdown())
        text = report.markdown(goes_on=run.reaches("publish"))
    else:
        file = champion_folder(run.home, line, validation.candidate.id) / REPORT
        text = f"**{validation.decision.reason}** Nothing was scored."
    opening = f"[Open the full report]({link})\n\n" if (link := report_link()) else ""
    show(
        "validation-report",
        "The gate's decision",
        f"{opening}{text}\n\nAs one file: {markdown.code(str(file))}",
    )
    log.info("%s", validation.decision.as_pending().reason)

    validation = validation.but(report=file)
    validation.save(run.folder / VALIDATION)
    shared = ("metrics", "reference", "slices", "report")
    run.update(gate=validation.decision, **{name: getattr(validation, name) for name in shared})
    return validation
