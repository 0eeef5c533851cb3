"""The download step."""

from functools import partial

from sft_core.config.settings import Recipe
from sft_core.data.balance import check_mix
from sft_core.data.download import COLUMNS, download_work, named_set_work
from sft_core.data.overlap import FOUND, overlap_work
from sft_core.data.problems import PROBLEMS, QUESTION_LIST, problem_table_work, problems_work
from sft_core.data.row_stats import DownloadStats, check_rejected
from sft_core.data.source import Mix, RowTable, Source
from sft_core.data.tables import HOLDOUT
from sft_core.evaluation.assessment import EvalData
from sft_core.evaluation.limits import REASONING
from sft_core.model.files import tokenizer_work, weights_work
from sft_core.pipeline.data_checks import warn_of_rejections
from sft_core.pipeline.pins import Pins
from sft_core.pipeline.step import NETWORK_RETRIES, Context, RunContext, step
from sft_core.store import NOTHING, UNBUILT, Do, Output, Part, Work
from sft_core.training.start import start_work


class Downloaded(RowTable):
    """The training data's rows, and everything else that the later steps read.

    If a source has `sample`, there are no rows yet. The sample and grade steps fill them in.
    """

    pins: Pins
    tokenizer: Part = UNBUILT
    weights: Part = UNBUILT
    start: Part | None = None
    """The model of `train.init_from`."""
    sets: dict[str, RowTable] = {}
    problems: Output | None = None
    overlap: Output | None = None
    """Which rows ask what the sets or the problems ask."""
    to_solve: dict[str, Output] = {}
    """The problems of each source that has `sample`."""
    samples: dict[str, dict[str, Part]] = {}
    """For each of those sources, each generator's."""
    graded: dict[str, Output] = {}

    def table(self, rows: Part) -> RowTable:
        """What a later step has made of the rows."""
        return RowTable(source=self.source, rows=rows, files=self.files)

    @property
    def overlapping_questions(self) -> Part | None:
        return self.overlap.part(FOUND) if self.overlap else None

    def suite(self, examples: Output) -> EvalData:
        return EvalData(
            held_out=self.table(examples.part(HOLDOUT)),
            columns=self.rows.path.parent / COLUMNS,
            sets=self.sets,
            problems=self.problems,
            base_weights=self.weights,
            sampled={name: each.part(PROBLEMS) for name, each in self.to_solve.items()},
            split=examples.part("rows"),
            benchmarks=self.pins.benchmarks,
        )


@step(NETWORK_RETRIES, needs=["pin"])
def download(run: Context, pinned: Pins) -> Downloaded:
    """Read the rows first and fetch the weights last, so that bad data costs no large download."""
    recipe, source = run.recipe, pinned.data_source(run.recipe)

    def named_set(source: Source) -> RowTable:
        rows = _read(recipe, run.do, download_work(source))
        distinct = run.do(named_set_work(source, rows.part("rows")))
        return RowTable(
            source=source, rows=distinct.part(HOLDOUT), files=DownloadStats.of(rows).file_names
        )

    problems = pinned.problem_source(recipe)
    to_solve = problem_tables(recipe, pinned, partial(_read, recipe, run.do))
    inputs = Downloaded(source=source, rows=UNBUILT, files=(), pins=pinned, to_solve=to_solve)
    if not to_solve:
        inputs = with_rows(recipe, run.do, inputs)
    elif others := tuple(each for each in source.members if each.name not in to_solve):
        # Only so that a fault in them shows before the sampling. The grade step reuses their rows.
        _read(recipe, run.do, download_work(Mix(members=others).each_but(kept_columns=())))
    inputs = inputs.but(
        sets={name: named_set(each) for name, each in pinned.set_sources(recipe).items()},
        problems=_read(recipe, run.do, problems_work(problems)) if problems else None,
    )
    if not to_solve:
        inputs = with_overlap(run.do, inputs)
    if recipe.data.sources:
        check_mix(run.home, recipe, inputs, inputs.overlapping_questions)

    tokenizer = run.do(tokenizer_work(recipe.model, pinned.model, pinned.chat_template))
    inputs, start = inputs.but(tokenizer=tokenizer.part("tokenizer")), pinned.start
    if not run.reaches("train"):
        return inputs
    return inputs.but(
        start=start and run.do(start_work(start.model)).part("start"),
        weights=run.do(weights_work(pinned.model)).part("weights"),
    )


@download.checks
def _check(run: RunContext, _inputs: Downloaded, pinned: Pins) -> None:
    for output in run.done:
        warn_of_rejections(output)


def problem_tables(recipe: Recipe, pins: Pins, do: Do) -> dict[str, Output]:
    return {
        source.name: do(problem_table_work(source, settings.max_problems))
        for source in pins.data_source(recipe).members
        if (settings := recipe.data.sampling.get(source.name))
    }


def with_rows(recipe: Recipe, do: Do, inputs: Downloaded) -> Downloaded:
    rows = _read(recipe, do, download_work(inputs.source))
    return inputs.but(rows=rows.part("rows"), files=DownloadStats.of(rows).file_names)


def with_overlap(do: Do, inputs: Downloaded) -> Downloaded:
    measured = {name: table.rows for name, table in inputs.sets.items()}
    if inputs.problems:
        measured[REASONING] = inputs.problems.part(QUESTION_LIST)
    return inputs.but(overlap=do(overlap_work(inputs, measured))) if measured else inputs


def _read(recipe: Recipe, do: Do, work: Work) -> Output:
    if (output := do(work)) is not NOTHING:
        check_rejected([output], recipe.data.max_rejected)
    return output
