"""The grade step."""

import logging

from sft_core.config.settings import Recipe
from sft_core.data.problems import PROBLEMS
from sft_core.data.source import Source
from sft_core.grading.grader import OUTCOMES
from sft_core.pipeline.data_checks import warn_of_rejections
from sft_core.pipeline.plan import Planner
from sft_core.pipeline.step import WORKER_RETRIES, Context, RunContext, step
from sft_core.pipeline.steps.download import Downloaded, with_overlap, with_rows
from sft_core.sampling import report
from sft_core.sampling.grading import grade_samples_work, row_files
from sft_core.sampling.solutions import RowShape
from sft_core.store import NOTHING, Do, Output, Work

log = logging.getLogger(__name__)

SAMPLES_REPORT = "samples.md"


@step(WORKER_RETRIES, needs=["sample"])
def grade(run: Context, inputs: Downloaded) -> Downloaded:
    """Label each sample by its final answer, and read the result as the source's rows."""
    return _graded(run.recipe, run.do, inputs)


grade.applies(lambda recipe: bool(recipe.data.sampling))


def _graded(recipe: Recipe, do: Do, inputs: Downloaded) -> Downloaded:
    graded: dict[str, Output] = {}

    def solved(source: Source) -> Source:
        if not (settings := recipe.data.sampling.get(name := source.name)):
            return source
        problems, shape = inputs.to_solve[name].part(PROBLEMS), RowShape.of(settings)
        work = grade_samples_work(problems, inputs.samples[name], settings.samples, shape)
        graded[name] = do(work)
        return shape.source(source, row_files(graded[name]))

    inputs = inputs.but(source=inputs.source.each(solved), graded=graded)
    if not all(map(row_files, graded.values())):  # The balance step refuses to go on, and says why.
        return inputs
    return with_overlap(do, with_rows(recipe, do, inputs))


@grade.checks
def _report(run: RunContext, result: Downloaded, _inputs: Downloaded) -> None:
    graded = {run.recipe.data.sample_key(name): each for name, each in result.graded.items()}
    for key, output in graded.items():
        log.info("%s", report.outcomes_in_words(output.figures))
        for warning in report.warnings_about(key, output.figures):
            log.warning("%s", warning)
    for output in run.done:
        warn_of_rejections(output)
    (file := run.folder / SAMPLES_REPORT).write_text(text := report.samples_report(graded), "utf-8")
    log.info("The report on the samples: %s", file)
    run.show("samples-report", "Outcomes, pass rates, lengths and examples", text)
    sources = {name: output.figures for name, output in result.graded.items()}
    totals = {name: sum(each[name] for each in sources.values()) for name in ("samples", *OUTCOMES)}
    run.note(figures=totals | {"sources": sources})


@grade.plans
def _plan(planner: Planner, inputs: Downloaded) -> Downloaded:
    missing: list[str] = []

    def find(work: Work) -> Output:
        if not (found := work.find(planner.home)):
            missing.append(work.step)
        return found or NOTHING

    result = _graded(planner.recipe, find, inputs)
    if not missing:
        planner.note("cached")
        return result
    planner.has_missing_work = True
    if "grade" in missing:
        planner.note("run", "the samples, the answers, its settings or its code changed")
    else:
        planner.note("run", "the graded rows are to be read again")
    return result
