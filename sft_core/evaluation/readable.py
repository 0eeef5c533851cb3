"""The tokens that a model is scored on, and the check before training that each set has some."""

from sft_core.base.errors import BadInput, file_listing
from sft_core.config.settings import Recipe
from sft_core.evaluation.readings import Readings
from sft_core.model import champions as contenders
from sft_core.pipeline import works as steps
from sft_core.pipeline.works import Downloaded, HeldOut
from sft_core.store.champions import held_champions
from sft_core.store.home import Home
from sft_core.store.outputs import Do, Part


class Unreadable(Exception):
    """A model can read none of the rows. The message has the reasons."""


def tokens_to_score(recipe: Recipe, tokenizer: Part, rows: HeldOut, do: Do) -> Part:
    text = do(steps.template(recipe, rows.rows, tokenizer, rows.files, to_score=True))
    tokens = do(steps.tokenize(recipe, text.part("rows"), tokenizer, rows.files))
    if tokens.figures.get("holdout"):
        return tokens.part("holdout")
    reasons = [*text.figures["reasons"], *tokens.figures["reasons"]]
    if tokens.figures.get("too_long"):
        reasons.append(f"longer than {tokens.figures['limit']:,} tokens (data.max_length)")
    raise Unreadable(", ".join(reasons) or "there are no rows")


def check_sets(home: Home, track: str, recipe: Recipe, inputs: Downloaded, do: Do) -> None:
    """Each set is scored by tonight's model and by the champion, so both must be able to read it.
    Validation finds these tokens in the store."""

    def check(who: str, name: str, own: Recipe, tokenizer: Part, rows: HeldOut) -> None:
        try:
            tokens_to_score(own, tokenizer, rows, do)
        except Unreadable as reasons:
            raise BadInput(
                f"validation.sets.{name}: {who} cannot read any row of "
                f"{file_listing(rows.files)}: {reasons}. Mend the set or leave it out, and retry."
            ) from None

    for name, rows in inputs.sets.items():
        check("the model", name, recipe, inputs.tokenizer, rows)
    with held_champions(home, track) as champions:
        if not champions.current:
            return
        champion = contenders.load_champion(home, track, champions.current, do, inputs.weights)
        for name, rows in inputs.sets.items():
            table = Readings(recipe, inputs.pins, rows, do, name).table_for(champion)
            own = champion.under(recipe)
            check("the champion", name, own, champion.tokenizer, rows.but(rows=table))
