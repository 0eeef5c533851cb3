"""The validate step."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path

from sft_core.base.digests import digest_of
from sft_core.config.settings import Recipe
from sft_core.evaluation.answering import WritingStats
from sft_core.evaluation.evaluate import Assessment, EvalData, Outcome, evaluate, face_gate
from sft_core.evaluation.gate import lacks_only_groups
from sft_core.evaluation.report import ValidationReport
from sft_core.evaluation.scoring import Evaluator
from sft_core.evaluation.validation import VALIDATION, ReferenceLosses, Validation
from sft_core.inference.jobs import ScoreStats
from sft_core.model.spec import numerics_for
from sft_core.objectives import form_of
from sft_core.pipeline.modes import mode_of
from sft_core.pipeline.plan import Planner, Status, Unscored
from sft_core.pipeline.step import WORKER_RETRIES, Context, Done, RunContext, step
from sft_core.pipeline.steps.download import Downloaded
from sft_core.reports.sections import Paragraph, Styled, Verbatim
from sft_core.sampling.solver import BankStats
from sft_core.store import Do, Output
from sft_core.store.champions import champion_folder
from sft_core.store.models import WEIGHT_FILES, Model, StoredRecipe, reference_in
from sft_core.store.runs import REPORT, Moment
from sft_core.store.trust import Trust, scoring_settings, trust_settings
from sft_core.training.launcher import lineage_of
from sft_core.trust.findings import findings

log = logging.getLogger(__name__)


@step(WORKER_RETRIES, needs=["grade", "balance", "train"])
def validate(run: RunContext, inputs: Downloaded, examples: Output, trained: Output) -> Validation:
    """Score the new model and the champion (or base model), and decide whether to promote it."""
    validation, scored = score_and_decide(run, run.do, inputs, examples, trained)
    if not run.recipe.faces_gate:  # So its record gets no decision.
        validation.save(run.folder / VALIDATION)
        run.update(metrics=validation.metrics, reference=validation.reference)
        log.info("%s", validation.decision.reason)
        return validation
    validation = validation.but(report=_write_report(run, validation, scored, trained))
    log.info("%s", validation.decision.worded_for(Moment.PASSED).reason)
    validation.save(run.folder / VALIDATION)
    run.update(
        gate=validation.decision,
        findings=findings(validation.candidate.trust),
        metrics=validation.metrics,
        reference=validation.reference,
        slices=validation.slices,
        report=validation.report,
    )
    return validation


@validate.checks
def _note_scoring(run: RunContext, *_: object, **__: object) -> None:
    """Report the step as `ran` only if a model did work, not if rows were merely tokenized."""
    done = [each for each in run.done if each.work.is_inference]
    run.note(status="ran" if any(map(_needed_a_model, done)) else "cached")
    if done:
        scored = Counter[str]()
        for work, output in (each for each in done if each.work.step == "score"):
            scored[work.how["name"].removeprefix("the ")] += _rows_scored(output)
        first = done[0].output
        run.note(output=first.folder, figures=first.figures | {"scored": dict(scored)})


def _needed_a_model(done: Done) -> bool:
    """Samples that a bank already had are only listed, and earlier scores only copied."""
    work, output = done
    if output.cached:
        return False
    if work.step == "score":
        return _rows_scored(output) > 0
    if work.step == "write":
        return WritingStats.of(output).written > 0
    return not work.bank or BankStats.of(output).sampled > 0


def _rows_scored(output: Output) -> int:
    stats = ScoreStats.of(output)
    return 0 if output.cached else stats.rows - stats.reused


@validate.plans
def _plan(
    planner: Planner, inputs: Downloaded, examples: Output, trained: Output
) -> Validation | None:
    """What it would find, if every score that it needs is in the store."""
    if planner.has_missing_work:
        status: Status = "run" if planner.steps["train"].status == "run" else "depends"
        planner.note(status, "scores the model, if it is new")
        return None
    try:
        validation, _ = score_and_decide(planner, planner.find_or_stop, inputs, examples, trained)
    except Unscored:
        return None
    planner.note("cached")
    return validation


def score_and_decide(
    run: Context, do: Do, inputs: Downloaded, examples: Output, trained: Output
) -> tuple[Validation, Assessment | None]:
    model = candidate(run.recipe, inputs, examples, trained)
    evaluator, suite = Evaluator(run.home, run.recipe, do), inputs.suite(run.recipe, examples)
    suite = replace(suite, with_answers=True) if run.recipe.faces_gate else suite.held_out_only()
    mode = mode_of(trained)
    outcome = face_gate(evaluator, suite, run.resolved.track, model, inputs.pins.start, mode.tries)
    may_do_better = not (outcome.decision.promoted or lacks_only_groups(outcome.decision))
    champion, scored = outcome.champions.current, outcome.assessment
    renewed = _new_trust(evaluator, suite, outcome, model)
    if scored:
        metrics, trust = scored.metrics, scored.trusts.get(model.id)
    else:
        assert champion  # It is this very model.
        champion = champion.but(trust=renewed or champion.trust)
        metrics, trust = champion.latest_metrics, champion.trust
    numerics = numerics_for(run.recipe)
    losses = scored and ReferenceLosses.of(numerics, scored.held_out.judged.ours, scored.tokens)
    return Validation(
        candidate=model.but(trust=trust),
        against=champion.id if champion else None,
        decision=outcome.decision,
        metrics=metrics,
        reference=scored.reference_metrics if scored else metrics,
        slices=scored.slices if scored else (),
        witnesses=losses or None,  # For the check of the export.
        champions_trust=renewed,
        falls_back=mode.has_fallback and may_do_better,
    ), scored


def _new_trust(
    evaluator: Evaluator, suite: EvalData, outcome: Outcome, model: Model
) -> Trust | None:
    """For a champion that has none, or whose calibration was for other settings of `validation`.
    Only such a change is worth scoring it for, on a night that has no other use for a GPU."""
    if not (champion := outcome.champions.current):
        return None
    trust, now, found = champion.trust, evaluator.recipe.validation, outcome.assessment
    then = (trust.settings, trust.scoring) if trust else ((None, None), {})
    has_changed = then != (trust_settings(now), scoring_settings(now))
    if has_changed and not found:
        alone = suite.held_out_only(with_trust=True)
        found = evaluate(evaluator, alone, {"champion": model}, outcome.champions.history)
    return found.trusts.get(champion.id) if found and (has_changed or not champion.trust) else None


def candidate(recipe: Recipe, inputs: Downloaded, examples: Output, trained: Output) -> Model:
    """The model that this run has trained."""
    weights = trained.part("model", WEIGHT_FILES)
    return Model(
        id=digest_of([weights.digest, inputs.weights.digest]),
        recipe=StoredRecipe.of(recipe),
        base=inputs.pins.model,
        data=inputs.pins.data_revisions,
        form=form_of(recipe, examples),
        lineage=lineage_of(trained),
        tokenizer=inputs.tokenizer,
        weights=inputs.weights,
        trained=weights,
        reference=reference_in(trained.folder, trained.manifest.files),
    )


def _write_report(
    run: RunContext, validation: Validation, scored: Assessment | None, trained: Output
) -> Path:
    if scored:
        report = ValidationReport(run.home, run.record, validation, scored, trained)
        file = report.save(run.folder)
        run.show("validation-plots", "Loss, calibration and past runs", [report.plots])
        sections = report.artifact(Moment.PUBLISHING if run.reaches("publish") else Moment.PENDING)
    else:
        file = champion_folder(run.home, run.resolved.track, validation.candidate.id) / REPORT
        reason = Styled(validation.decision.reason, bold=True)
        rest = " It was calibrated again." if validation.champions_trust else " Nothing was scored."
        sections = [Paragraph((reason, rest))]
    sections.append(Paragraph(("As one file: ", Verbatim(file))))
    run.show("validation-report", "The gate's decision", sections)
    return file
