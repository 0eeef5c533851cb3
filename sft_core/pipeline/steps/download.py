"""The download step."""

from sft_core.data.balance import check_mix
from sft_core.data.columns import COLUMNS
from sft_core.data.download import download_work, named_set_work
from sft_core.data.ledger import check_rejected, file_names
from sft_core.data.overlap import FOUND, overlap_work
from sft_core.data.problems import problems_work
from sft_core.data.source import Source, Table
from sft_core.data.tables import HOLDOUT
from sft_core.evaluation.assessment import Suite
from sft_core.evaluation.limits import REASONING
from sft_core.model.files import tokenizer_work, weights_work
from sft_core.pipeline.pins import Pins
from sft_core.pipeline.rejections import warn_of_rejections
from sft_core.pipeline.step import NETWORK_RETRIES, Context, Run, step
from sft_core.store import NOTHING, UNBUILT, Output, Part, Work
from sft_core.training.start import start_work


class Downloaded(Table):
    """The training data's rows, and everything else that the later steps read."""

    pins: Pins
    tokenizer: Part = UNBUILT
    weights: Part = UNBUILT
    start: Part | None = None
    """The model of `train.init_from`."""
    sets: dict[str, Table] = {}
    problems: Output | None = None
    overlap: Output | None = None
    """Which rows ask what the sets or the problems ask."""

    def table(self, rows: Part) -> Table:
        """What a later step has made of the rows."""
        return Table(source=self.source, rows=rows, files=self.files)

    @property
    def overlapping_questions(self) -> Part | None:
        return self.overlap.part(FOUND) if self.overlap else None

    def suite(self, examples: Output) -> Suite:
        held_out, columns = self.table(examples.part(HOLDOUT)), self.rows.path.parent / COLUMNS
        return Suite(held_out, columns, self.sets, self.problems, self.weights)


@step(NETWORK_RETRIES, needs=["pin"])
def download(run: Context, pinned: Pins) -> Downloaded:
    """Read the rows first and fetch the weights last, so that bad data costs no large download."""
    recipe, source = run.recipe, pinned.data_source(run.recipe)

    def read(work: Work) -> Output:
        if (output := run.do(work)) is not NOTHING:
            check_rejected([output], recipe.data.max_rejected)
        return output

    def named_set(source: Source) -> Table:
        rows = read(download_work(source))
        distinct = run.do(named_set_work(source, rows.part("rows")))
        return Table(source=source, rows=distinct.part(HOLDOUT), files=file_names(rows))

    rows, problems = read(download_work(source)), pinned.problem_source(recipe)
    inputs = Downloaded(
        source=source,
        rows=rows.part("rows"),
        files=file_names(rows),
        pins=pinned,
        sets={name: named_set(each) for name, each in pinned.set_sources(recipe).items()},
        problems=read(problems_work(problems)) if problems else None,
    )
    measured = {name: table.rows for name, table in inputs.sets.items()}
    if inputs.problems:
        measured[REASONING] = inputs.problems.part("questions.json")
    if measured:
        inputs = inputs.but(overlap=run.do(overlap_work(inputs, measured)))
    if recipe.data.sources:
        check_mix(recipe.data, inputs, inputs.overlapping_questions)

    tokenizer = run.do(tokenizer_work(recipe.model, pinned.model, pinned.chat_template))
    inputs, start = inputs.but(tokenizer=tokenizer.part("tokenizer")), pinned.start
    if not run.reaches("train"):
        return inputs
    return inputs.but(
        start=start and run.do(start_work(start.model)).part("start"),
        weights=run.do(weights_work(pinned.model)).part("weights"),
    )


@download.checks
def _check(run: Run, _inputs: Downloaded, pinned: Pins) -> None:
    for output in run.done:
        warn_of_rejections(output)
