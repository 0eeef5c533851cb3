"""The task that comes before the steps. It has no output in the store, and no line in the plan."""

from sft_core.config.recipe import Resolved
from sft_core.grading.choice import grader_of
from sft_core.model.files import config_files, tokenizer_work
from sft_core.pipeline import preflight
from sft_core.pipeline.destinations import check_is_not_data
from sft_core.pipeline.pins import PINS, Pins, pin_all, saved_pins
from sft_core.pipeline.step import NETWORK_RETRIES, RunContext, step
from sft_core.release.gguf.exporter import check_can_write, check_programs
from sft_core.release.publish import open_places
from sft_core.store import Do, Home


@step(NETWORK_RETRIES)
def pin(run: RunContext) -> Pins:
    """Resolve the data and the model to exact versions, and check what would fail hours later."""
    recipe, file = run.recipe, run.folder / PINS
    if run.reaches("train"):
        preflight.check_machine(recipe)
    for source in recipe.data.sampling if run.reaches("grade") else ():
        grader_of(run.home, recipe.data, source).check()
    if saved := saved_pins(run.home, file, recipe, run.move):
        saved.store(run.home, file)
        run.note(status="cached")
        if recipe.faces_gate:  # A sweep pins once for all its trials, and checks none.
            return saved
    pinned = saved or pin_all(run.home, run.resolved)
    if pinned.start:
        run.claim(pinned.start.model.revision)  # If it is the champion, that is its id.
    if pinned.parent:
        run.claim(pinned.parent.champion.id)
    for generator in pinned.generators.values():
        if generator.champion:
            run.claim(generator.champion.id)
    if run.reaches("train"):
        preflight.check_room(run.home, recipe, pinned.model, run.do_ahead)
    if run.reaches("publish"):
        check_publishing(run.home, run.resolved, pinned, run.do_ahead)
    pinned.store(run.home, file)
    return pinned


def check_publishing(home: Home, resolved: Resolved, pins: Pins, do: Do) -> None:
    """Check that the model can be given each form that is asked for, and written to each place."""
    recipe, publish = resolved.recipe, resolved.recipe.publish
    if publish.gguf:
        tokenizer = do(tokenizer_work(recipe.model, pins.model, pins.chat_template))
        config = config_files(pins.model, with_code=False)[0]
        check_can_write("publish.gguf", pins.model.name, config, tokenizer.part("tokenizer").path)
        check_programs(publish.gguf)
    if publish.to:
        check_is_not_data(publish.to, "publish.to", [recipe])
    places = open_places(home, publish)
    places.check_are_free_for(home, resolved.track)
    if places.shelf:
        places.shelf.check_is_writable()
