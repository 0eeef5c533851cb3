"""The download step as a whole, and the data steps chained for callers that have no flow."""

from functools import cached_property

from sft_core.config.settings import Recipe
from sft_core.data.ledger import check_rejected
from sft_core.data.tables import HOLDOUT
from sft_core.pipeline import works as steps
from sft_core.pipeline.pins import Pins
from sft_core.pipeline.works import Downloaded, HeldOut
from sft_core.store.outputs import NOTHING, Do, Output, Work


def download(recipe: Recipe, pins: Pins, do: Do, for_model: bool) -> Downloaded:
    """The rows first and the weights last, so that bad data costs no large download."""

    def read(work: Work) -> Output:
        if (output := do(work)) is not NOTHING:
            check_rejected([output], recipe.data.max_rejected)
        return output

    rows = read(steps.rows(recipe, pins))
    inputs = Downloaded(
        pins=pins,
        rows=rows.part("rows"),
        files=steps.file_names(rows),
        tokenizer=do(steps.tokenizer(recipe, pins)).part("tokenizer"),
    )
    if not for_model:
        return inputs

    sets, reasoning = {}, recipe.validation.reasoning
    for name in pins.sets:
        own = read(steps.set_rows(recipe, pins, name))
        gathered = do(steps.gather(recipe.validation.sets[name], own.part("rows")))
        sets[name] = HeldOut(rows=gathered.part(HOLDOUT), files=steps.file_names(own))
    return inputs.but(
        sets=sets,
        problems=read(steps.problems(reasoning, pins)) if reasoning else None,
        start=do(steps.start(pins.start.model)).part("start") if pins.start else None,
        weights=do(steps.weights(pins.model)).part("weights"),
    )


class Prepared:
    """Each step is done when its output is first asked for."""

    def __init__(self, recipe: Recipe, pins: Pins, do: Do, for_model: bool = True) -> None:
        self.recipe, self._do = recipe, do
        self.inputs = download(recipe, pins, do, for_model)

    @cached_property
    def examples(self) -> Output:
        return self._do(steps.balance(self.recipe, self.inputs.rows, self.inputs.files))

    @cached_property
    def text(self) -> Output:
        rows, inputs = self.examples.part("rows"), self.inputs
        return self._do(steps.template(self.recipe, rows, inputs.tokenizer, inputs.files))

    @cached_property
    def tokens(self) -> Output:
        rows, inputs = self.text.part("rows"), self.inputs
        return self._do(steps.tokenize(self.recipe, rows, inputs.tokenizer, inputs.files))
