"""The grade step."""

import logging
from functools import partial

from sft_core.data.problems import PROBLEMS
from sft_core.data.source import Source
from sft_core.evaluation.solving import most_held_out
from sft_core.grading.choice import grader_of
from sft_core.grading.grader import OUTCOMES, StoringGrader
from sft_core.pipeline.data_checks import warn_of_rejections
from sft_core.pipeline.lazy_steps import without_storing
from sft_core.pipeline.plan import Planner, explained_as
from sft_core.pipeline.step import WORKER_RETRIES, Context, RunContext, step
from sft_core.pipeline.steps.download import (
    checking_rejections,
    find_overlap,
    problem_tables,
    read_rows,
)
from sft_core.pipeline.steps.sample import Sampled, solvers_of, teach
from sft_core.reports import markdown
from sft_core.sampling import critiques, report
from sft_core.sampling.grading import grade_samples_work, row_files
from sft_core.sampling.rows import RowShape
from sft_core.sampling.solver import Solver, finder_for, stored_samples
from sft_core.sampling.stats import GradeStats
from sft_core.store import NOTHING, UNBUILT, Output
from sft_core.store.champions import read_champions

log = logging.getLogger(__name__)

SAMPLES_REPORT = "samples.md"


class Graded(Sampled):
    """The same with the graded samples, whose rows are now in `data` and counted in `overlap`."""

    graded: dict[str, Output]
    """For each source that has `sample`."""
    critiques: Output | None = None
    """The teachers' critiques that agree with their rows' labels."""


@step(WORKER_RETRIES, needs=["sample"])
def grade(run: Context, inputs: Sampled) -> Graded:
    """Grade each sample, and read the result as the source's rows. Check each critique."""
    result = _with_solutions(run, inputs) if inputs.to_solve else Graded(**dict(inputs), graded={})
    has_rows = result.data.rows != UNBUILT
    if not (taught := teach(run, result) if inputs.to_solve and has_rows else inputs.taught):
        return result
    do = explained_as("the critiques are to be checked against the labels", run.do)
    return result.but(critiques=do(critiques.critiques_work(run.recipe, *taught)))


def _with_solutions(run: Context, inputs: Sampled) -> Graded:
    graded: dict[str, Output] = {}
    do = explained_as("the samples, the problems, the grader or its settings changed", run.do)

    def solved(source: Source) -> Source:
        if not (settings := run.recipe.data.sampling.get(name := source.name)):
            return source
        problems, shape = inputs.to_solve[name].part(PROBLEMS), RowShape.of(settings)
        samples, grader = inputs.samples[name], grader_of(run.home, run.recipe.data, name)
        graded[name] = do(grade_samples_work(problems, samples, settings.samples, grader, shape))
        return shape.source(source, row_files(graded[name]))

    data, overlap = inputs.data.but(source=inputs.data.source.each(solved)), None
    if all(map(row_files, graded.values())):  # Or the balance step refuses, and says why.
        reason = "the graded rows are to be read again"
        data = read_rows(explained_as(reason, checking_rejections(run)), data.source)
        overlap = find_overlap(explained_as(reason, run.do), data, inputs.sets, inputs.problems)
    return Graded.model_validate(dict(inputs, data=data, overlap=overlap, graded=graded))


grade.applies(lambda recipe: bool(recipe.data.generating))


@grade.checks
def _report(run: RunContext, result: Graded, _inputs: Sampled) -> None:
    graded = {run.recipe.data.sample_key(name): each for name, each in result.graded.items()}
    for key, output in graded.items():
        log.info("%s", report.outcomes_in_words(stats := GradeStats.of(output)))
        for sentence in report.agreement_in_words(stats):
            log.info("%s", sentence)
        for warning in report.warnings_about(key, stats):
            log.warning("%s", warning)
    for each in run.done:
        warn_of_rejections(each.output)
    sections, file = report.samples_report(graded), run.folder / SAMPLES_REPORT
    if result.critiques:
        log.info("%s", (kept := critiques.CritiqueStats.of(result.critiques)).in_words())
        for warning in critiques.warnings_about(kept):
            log.warning("%s", warning)
        sections.append(critiques.critiques_report(result.critiques))
    if not sections:
        run.note(status="cached")  # Every row has come with a critique.
        return
    file.write_text(markdown.render(sections), "utf-8")
    log.info("The report on the samples: %s", file)
    run.show("samples-report", "Outcomes, pass rates, lengths and examples", sections)
    sources = {name: GradeStats.of(output) for name, output in result.graded.items()}
    totals = {"samples": sum(each.samples for each in sources.values())}
    totals |= {name: sum(each.count(name) for each in sources.values()) for name in OUTCOMES}
    figures = totals | {"sources": {name: it.as_figures() for name, it in sources.items()}}
    of_critiques = {"critiques": result.critiques.figures} if result.critiques else {}
    run.note(figures=(figures if sources else {}) | of_critiques)


@grade.plans
def _plan(planner: Planner, inputs: Sampled) -> Graded:
    """Count the grades that are not stored, and the requests that a judge would get."""
    result, recipe, home = grade.work(planner, inputs), planner.recipe, planner.home
    graders = {name: grader_of(home, recipe.data, name) for name in recipe.data.sampling}
    storing = {name: it for name, it in graders.items() if isinstance(it, StoringGrader)}
    if not storing:
        return result
    missing = dict.fromkeys(storing, 0)
    judged = [name for name, grader in storing.items() if grader.kind == "judge"]
    models = 1 + max(1, len(read_champions(home, planner.resolved.track).references))
    with without_storing(home) as do:
        for name, problems in problem_tables(recipe, inputs.pins, do).items():
            samples = recipe.data.sampling[name].samples
            if name in storing and result.graded[name] is NOTHING:
                solvers = list(
                    solvers_of(home, recipe, inputs.pins, recipe.data.sample_key(name), do)
                )
                missing[name] = _missing_grades(storing[name], problems, solvers, samples)
            if name in judged and name in recipe.data.sources_to_solve:
                held_out = most_held_out(recipe, problems.folder / PROBLEMS)
                planner.requests_of_the_gate += models * held_out * samples
    if total := sum(missing.values()):
        planner.note("run", f"up to {total:,} grades are missing")
    planner.count("grade", missing_grades=total)
    if judged:
        planner.count("grade", requests=sum(missing[name] for name in judged))
    return result


def _missing_grades(
    grader: StoringGrader, problems: Output, solvers: list[Solver], samples: int
) -> int:
    """Each sample that is yet to be made counts for one."""
    stored = partial(stored_samples, problems.folder, solvers)
    unmade = sum(samples - len(each) for _, own in stored() for each in own.values())
    with grader.open(stored_only=True):
        return unmade + grader.count_missing(finder_for(solvers).attempts(stored()))
