"""The tasks that come before training."""

import logging
from functools import partial

from sft_core.config.steps import STEPS
from sft_core.data.ledger import check_rejected
from sft_core.data.tables import HOLDOUT
from sft_core.evaluation.limits import check_names
from sft_core.evaluation.readable import check_sets
from sft_core.evaluation.sample_size import warn_of_few_groups
from sft_core.pipeline import pins, preflight
from sft_core.pipeline import works as steps
from sft_core.pipeline.dry_run import download as fetch_inputs
from sft_core.pipeline.pins import Pins
from sft_core.pipeline.works import Downloaded
from sft_core.release.hub import open_repository
from sft_core.store.outputs import Output, Work
from sft_core.text.report import data_report
from sft_core.text.tokenize import check_tokenized
from tasks.artifacts import show
from tasks.run import Run
from tasks.step import NETWORK, step

log = logging.getLogger("sft_core.pipeline.works")


@step(retry_after=NETWORK)
def pin(run: Run) -> Pins:
    """Resolve the data and the model to exact versions, and check what would fail hours later."""
    recipe = run.recipe
    if run.reaches("train"):
        preflight.check_machine(recipe)
    if saved := pins.saved_pins(run.home, run.pins_file, recipe, run.move):
        saved.store(run.home, run.pins_file)
        run.note(status="cached")
        return saved
    pinned = pins.pin_all(run.home, run.resolved)
    if pinned.start:
        run.claim(pinned.start.model.revision)  # If it is the champion, that is its id.
    if run.reaches("train"):
        preflight.check_room(run.home, recipe, pinned.model, run.do_ahead)
    publish = recipe.publish
    if run.reaches("publish") and publish.repo_id:
        open_repository(run.home, publish.repo_id, publish.private, publish.license)
    pinned.store(run.home, run.pins_file)
    return pinned


@step(retry_after=NETWORK)
def download(run: Run, pinned: Pins) -> Downloaded:
    """Read the rows, then fetch the tokenizer and, last, the weights."""
    return fetch_inputs(run.recipe, pinned, partial(_heard, run), run.reaches("train"))


@step()
def balance(run: Run, inputs: Downloaded) -> Output:
    """Drop repeats, split by group, and undersample."""
    examples = _checked(run, steps.balance(run.recipe, inputs.rows, inputs.files))
    warn_of_few_groups(run.recipe, examples.folder / HOLDOUT)
    check_names(run.recipe, labelled="none" not in examples.figures["by_label"]["holdout"])
    return examples


@step()
def template(run: Run, inputs: Downloaded, examples: Output) -> Output:
    """Render each row as the model will see it."""
    return _checked(
        run, steps.template(run.recipe, examples.part("rows"), inputs.tokenizer, inputs.files)
    )


@step()
def tokenize(run: Run, inputs: Downloaded, text: Output) -> Output:
    """Turn the text into ids and trained spans."""
    tokens = _checked(
        run, steps.tokenize(run.recipe, text.part("rows"), inputs.tokenizer, inputs.files)
    )
    show(
        "data-report",
        "What became of the rows",
        data_report(_data_outputs(run), inputs.tokenizer.path),
    )
    check_tokenized(tokens.figures)
    if inputs.sets and run.reaches("validate"):
        check_sets(run.home, run.resolved.track, run.recipe, inputs, run.do_ahead)
    return tokens


def _heard(run: Run, work: Work) -> Output:
    output = run.do(work)
    if rejected := output.figures.get("rejected"):
        log.warning(
            "%s set aside %d rows: %s", work.step, rejected, output.folder / "rejected.jsonl"
        )
    return output


def _checked(run: Run, work: Work) -> Output:
    output = _heard(run, work)
    for later in STEPS[STEPS.index(work.step) + 1 :]:  # Of an earlier pass through the steps.
        run.latest.pop(later, None)
    check_rejected(_data_outputs(run), run.recipe.data.max_rejected)
    return output


def _data_outputs(run: Run) -> list[Output]:
    return [run.latest[name] for name in STEPS[:4] if name in run.latest]
