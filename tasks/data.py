"""The tasks that come before training."""

import logging

from sft_core import pins, preflight, steps
from sft_core.data.ledger import check_rejected
from sft_core.data.report import data_report
from sft_core.pins import Pins
from sft_core.release.hub import open_repository
from sft_core.steps import Downloaded
from sft_core.store.outputs import UNBUILT, Output, Work
from sft_core.text.tokenize import check_tokenized
from tasks.reporting import show
from tasks.run import Run
from tasks.step import NETWORK, step

log = logging.getLogger("sft_core.steps")


@step(retry_after=NETWORK)
def pin(run: Run) -> Pins:
    """Resolve the data and the model to exact versions, and check what would fail hours later."""
    recipe = run.recipe
    if run.reaches("train"):
        preflight.check_machine(recipe)
    if saved := pins.saved_pins(run.pins_file, recipe):
        return saved
    run.note(status="ran")
    pinned = pins.pin(recipe)
    if run.reaches("train"):
        preflight.check_room(run.home, recipe, pinned.model)
    if run.reaches("publish") and recipe.publish.repo_id:
        open_repository(run.home, recipe.publish.repo_id, recipe.publish.private)
    pinned.save(run.pins_file)
    return pinned


@step(retry_after=NETWORK)
def download(run: Run, pinned: Pins) -> Downloaded:
    """Read the rows, then fetch the tokenizer and, last, the weights."""
    rows = _checked(run, steps.rows(run.recipe, pinned))
    tokenizer = run.do(steps.tokenizer(run.recipe, pinned)).part("tokenizer")
    weights = (
        run.do(steps.weights(pinned.model)).part("weights") if run.reaches("train") else UNBUILT
    )
    return Downloaded(rows.part("rows"), steps.file_names(rows), pinned.model, tokenizer, weights)


@step()
def balance(run: Run, inputs: Downloaded) -> Output:
    """Drop repeats, split by group, and undersample."""
    examples = _checked(run, steps.balance(run.recipe, inputs.rows, inputs.files))
    if (groups := examples.figures["holdout_groups"]) < run.recipe.gate.min_groups:
        log.warning("Only %d groups are held out, too few to pass gate.min_groups", groups)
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
    return tokens


def _checked(run: Run, work: Work) -> Output:
    output = run.do(work)
    if rejected := output.figures.get("rejected"):
        log.warning(
            "%s set aside %d rows: %s", work.step, rejected, output.folder / "rejected.jsonl"
        )
    check_rejected(_data_outputs(run), run.recipe.data.max_rejected)
    return output


def _data_outputs(run: Run) -> list[Output]:
    return [run.outputs[name] for name in steps.NAMES[:4] if name in run.outputs]
