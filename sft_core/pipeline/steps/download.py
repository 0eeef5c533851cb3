"""The download step."""

from collections.abc import Collection, Mapping

from sft_core.base.frozen import Frozen
from sft_core.config.settings import Recipe
from sft_core.data.balance import balance_work, check_mix
from sft_core.data.download import download_work, named_set_work
from sft_core.data.kept_columns import COLUMNS
from sft_core.data.overlap import FOUND, overlap_work
from sft_core.data.problems import PROBLEMS, QUESTION_LIST, problem_table_work, problems_work
from sft_core.data.row_stats import BalanceStats, DownloadStats, check_rejected
from sft_core.data.source import Mix, RowTable, Source
from sft_core.data.tables import HOLDOUT, TRAINING
from sft_core.evaluation.evaluate import EvalData
from sft_core.evaluation.gate import REASONING
from sft_core.evaluation.solving import SampledProblems
from sft_core.model.files import start_work, tokenizer_work, weights_work
from sft_core.pipeline.data_checks import warn_of_rejections
from sft_core.pipeline.pins import Pins
from sft_core.pipeline.plan import explained_as
from sft_core.pipeline.step import NETWORK_RETRIES, Context, RunContext, step
from sft_core.store import NOTHING, UNBUILT, Do, Output, Part, Work
from sft_core.trust.junk import with_junk

_FOR_VALIDATION = "there are rows of validation.sets or validation.reasoning to read"


class Downloaded(Frozen):
    """What the download step has read and fetched. Each later step takes it as `inputs`."""

    pins: Pins
    data: RowTable
    """The training data. If a source has `sample`, its rows are `UNBUILT` until the grade step."""
    to_solve: dict[str, Output]
    """The problems of each source that has `sample`."""
    sets: dict[str, RowTable]
    problems: Output | None
    """Those of `validation.reasoning`."""
    overlap: Output | None
    """Which rows of the data ask what the sets or the problems ask."""
    tokenizer: Part
    weights: Part
    """`UNBUILT` in a run that stops before training."""
    start: Part | None
    """The model of `train.init_from`."""

    def table(self, rows: Part) -> RowTable:
        """What a later step has made of the data's rows."""
        return self.data.but(rows=rows)

    @property
    def contaminated(self) -> Part | None:
        return self.overlap.part(FOUND) if self.overlap else None

    def suite(self, recipe: Recipe, examples: Output) -> EvalData:
        """All that a model is measured on. `examples` is the balance step's result."""
        to_solve = {
            name: self.to_solve[name].part(PROBLEMS) for name in recipe.data.sources_to_solve
        }
        return EvalData(
            held_out=self.table(examples.part(HOLDOUT)),
            columns=self.data.rows.path.parent / COLUMNS,
            is_mix=bool(recipe.data.sources),
            base_weights=self.weights,
            sets=self.sets,
            to_solve=SampledProblems(to_solve, examples.part("rows")) if to_solve else None,
            reasoning=self.problems,
            benchmarks=self.pins.benchmarks,
            training=examples.part(TRAINING),
            prior=BalanceStats.of(examples).prior,
        )


@step(NETWORK_RETRIES, needs=["pin"])
def download(run: Context, pins: Pins) -> Downloaded:
    """Read the rows first and fetch the weights last, so that bad data costs no large download."""
    recipe, source, read = run.recipe, pins.data_source(run.recipe), checking_rejections(run)
    to_solve = problem_tables(recipe, pins, explained_as("there are problems to read", read))
    data = _without_rows(read, source, to_solve) if to_solve else read_rows(read, source)
    sets = {name: _named_set(run, each) for name, each in pins.set_sources(recipe).items()}
    problems = _reasoning_problems(read, pins.problem_source(recipe))
    overlap = None if to_solve else find_overlap(run.do, data, sets, problems)
    if recipe.data.sources:
        work = balance_work(recipe, data, overlap.part(FOUND) if overlap else None)
        check_mix(run.home, with_junk(work, recipe.data))

    tokenizer = run.do(tokenizer_work(recipe.model, pins.model, pins.chat_template))
    start, weights = None, UNBUILT
    if run.reaches("train"):
        start = run.do(start_work(pins.start.model)).part("start") if pins.start else None
        weights = run.do(weights_work(pins.model)).part("weights")
    return Downloaded(
        pins=pins,
        data=data,
        to_solve=to_solve,
        sets=sets,
        problems=problems,
        overlap=overlap,
        tokenizer=tokenizer.part("tokenizer"),
        weights=weights,
        start=start,
    )


@download.checks
def _check(run: RunContext, *_: object, **__: object) -> None:
    for each in run.done:
        warn_of_rejections(each.output)


def problem_tables(recipe: Recipe, pins: Pins, do: Do) -> dict[str, Output]:
    """The problems of each source that has `sample`."""
    return {
        source.name: do(problem_table_work(source, settings))
        for source in pins.data_source(recipe).members
        if (settings := recipe.data.sampling.get(source.name))
    }


def read_rows(do: Do, source: Source | Mix) -> RowTable:
    output = do(download_work(source))
    files = DownloadStats.of(output).file_names
    return RowTable(source=source, rows=output.part("rows"), files=files)


def find_overlap(
    do: Do, data: RowTable, sets: Mapping[str, RowTable], problems: Output | None
) -> Output | None:
    """None if the model is measured on nothing but its held-out rows."""
    measured = {name: table.rows for name, table in sets.items()}
    if problems:
        measured[REASONING] = problems.part(QUESTION_LIST)
    if not measured:
        return None
    if UNBUILT in (data.rows, *measured.values()):  # In a plan, which has said what is missing.
        return NOTHING
    reason = "the overlap with what the model is measured on is to be counted"
    return explained_as(reason, do)(overlap_work(data, measured))


def checking_rejections(run: Context) -> Do:
    """`run.do` for work that reads rows. It raises at once if too many of them are set aside."""

    def do(work: Work) -> Output:
        if (output := run.do(work)) is not NOTHING:
            check_rejected([output], run.recipe.data.max_rejected)
        return output

    return do


def _without_rows(read: Do, source: Source | Mix, to_solve: Collection[str]) -> RowTable:
    """The sources that are not sampled are read all the same, so that a fault in them shows before
    the sampling. The grade step reuses their rows."""
    if others := tuple(each for each in source.members if each.name not in to_solve):
        read(download_work(Mix(members=others).each_but(kept_columns=())))
    return RowTable(source=source, rows=UNBUILT, files=())


def _named_set(run: Context, source: Source) -> RowTable:
    table = read_rows(checking_rejections(run), source)
    distinct = explained_as(_FOR_VALIDATION, run.do)(named_set_work(source, table.rows))
    return table.but(rows=distinct.part(HOLDOUT))


def _reasoning_problems(read: Do, source: Source | None) -> Output | None:
    return explained_as(_FOR_VALIDATION, read)(problems_work(source)) if source else None
