"""The grade step."""

import logging

from sft_core.data.problems import PROBLEMS
from sft_core.data.source import Source
from sft_core.grading.grader import OUTCOMES
from sft_core.pipeline.data_checks import warn_of_rejections
from sft_core.pipeline.plan import explained_as
from sft_core.pipeline.step import WORKER_RETRIES, Context, RunContext, step
from sft_core.pipeline.steps.download import checking_rejections, find_overlap, read_rows
from sft_core.pipeline.steps.sample import Sampled
from sft_core.reports import markdown
from sft_core.sampling import report
from sft_core.sampling.grading import RowShape, grade_samples_work, row_files
from sft_core.sampling.stats import GradeStats
from sft_core.store import Output

log = logging.getLogger(__name__)

SAMPLES_REPORT = "samples.md"


class Graded(Sampled):
    """The same with the graded samples, whose rows are now in `data` and counted in `overlap`."""

    graded: dict[str, Output]
    """For each source that has `sample`."""


@step(WORKER_RETRIES, needs=["sample"])
def grade(run: Context, inputs: Sampled) -> Graded:
    """Label each sample by its final answer, and read the result as the source's rows."""
    graded: dict[str, Output] = {}
    do = explained_as("the samples, the answers, its settings or its code changed", run.do)

    def solved(source: Source) -> Source:
        if not (settings := run.recipe.data.sampling.get(name := source.name)):
            return source
        problems, shape = inputs.to_solve[name].part(PROBLEMS), RowShape.of(settings)
        work = grade_samples_work(problems, inputs.samples[name], settings.samples, shape)
        graded[name] = do(work)
        return shape.source(source, row_files(graded[name]))

    data, overlap = inputs.data.but(source=inputs.data.source.each(solved)), None
    if all(
        map(row_files, graded.values())
    ):  # Else the balance step refuses to go on, and says why.
        reason = "the graded rows are to be read again"
        data = read_rows(explained_as(reason, checking_rejections(run)), data.source)
        overlap = find_overlap(explained_as(reason, run.do), data, inputs.sets, inputs.problems)
    return Graded.model_validate(dict(inputs, data=data, overlap=overlap, graded=graded))


grade.applies(lambda recipe: bool(recipe.data.sampling))


@grade.checks
def _report(run: RunContext, result: Graded, _inputs: Sampled) -> None:
    graded = {run.recipe.data.sample_key(name): each for name, each in result.graded.items()}
    for key, output in graded.items():
        log.info("%s", report.outcomes_in_words(stats := GradeStats.of(output)))
        for warning in report.warnings_about(key, stats):
            log.warning("%s", warning)
    for each in run.done:
        warn_of_rejections(each.output)
    sections, file = report.samples_report(graded), run.folder / SAMPLES_REPORT
    file.write_text(markdown.render(sections), "utf-8")
    log.info("The report on the samples: %s", file)
    run.show("samples-report", "Outcomes, pass rates, lengths and examples", sections)
    sources = {name: GradeStats.of(output) for name, output in result.graded.items()}
    totals = {"samples": sum(each.samples for each in sources.values())}
    totals |= {name: sum(each.count(name) for each in sources.values()) for name in OUTCOMES}
    run.note(figures=totals | {"sources": {name: it.as_figures() for name, it in sources.items()}})
