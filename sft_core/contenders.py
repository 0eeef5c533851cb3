"""Where a `Model` comes from: tonight's training, or a champion's folder."""

from sft_core import steps
from sft_core.data.example import Example
from sft_core.data.tables import HOLDOUT, read_blocks
from sft_core.errors import Failure
from sft_core.settings import Recipe
from sft_core.store.champions import Champion, champion_folder
from sft_core.store.contents import is_whole
from sft_core.store.digests import digest_of
from sft_core.store.home import Home
from sft_core.store.models import WEIGHT_FILES, Form, Model
from sft_core.store.outputs import UNBUILT, Do, Output, Part, part_of


def candidate(recipe: Recipe, inputs: steps.Downloaded, examples: Output, trained: Output) -> Model:
    weights = trained.part("model", WEIGHT_FILES)
    example = Example.model_validate_json(next(read_blocks(examples.folder / HOLDOUT))[0].body)
    verdicts = tuple(example.choices) if example.kind != "statement" else ()
    return Model(
        id=digest_of([weights.digest, inputs.weights.digest]),
        recipe=recipe,
        base=inputs.pins.model,
        data=inputs.pins.data_revisions,
        form=Form(kind=example.kind, labelled=example.label is not None, verdicts=verdicts),
        lineage=steps.lineage_of(trained),
        tokenizer=inputs.tokenizer,
        weights=inputs.weights,
        trained=weights,
    )


def crowned(home: Home, line: str, champion: Champion, do: Do, base: Part = UNBUILT) -> Model:
    """`base` is some base model's weights that are at hand, and may well be the champion's."""
    folder = champion_folder(home, line, champion.id)
    start_again = f"Restore it, or move {folder.parent} away to start again from the base model."
    if not is_whole(folder, champion.files):
        raise Failure(f"The champion in {folder} is damaged or missing. {start_again}")
    if champion.recipe.lora.rank and base.digest != champion.base_digest:
        base = do(steps.weights(champion.base)).part("weights")
        if base.digest != champion.base_digest:
            raise Failure(
                f"The champion's base model, {champion.base.name}, has been changed. {start_again}"
            )
    return Model.taken_from(
        champion,
        tokenizer=part_of(folder, champion.files, "tokenizer"),
        weights=base,
        trained=part_of(folder, champion.files, "model", WEIGHT_FILES),
    )
