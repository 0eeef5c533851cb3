"""Generators: the models that `sample.models` names, which write the solutions."""

from collections.abc import Sequence
from pathlib import Path

from sft_core.base.errors import key_known_as
from sft_core.base.frozen import Frozen
from sft_core.base.locations import is_hub_id
from sft_core.config.settings import Recipe
from sft_core.config.settings.data import CHAMPION_OF, SampleSettings
from sft_core.config.settings.model import ModelSettings
from sft_core.model.champions import load_champion
from sft_core.model.files import read_chat_template, tokenizer_work, weights_work
from sft_core.store import UNBUILT, Do, Home
from sft_core.store.champions import Champion
from sft_core.store.models import Model, ModelPin, StoredRecipe


class GeneratorPin(Frozen):
    """The exact version of a generator."""

    base: ModelPin
    champion: Champion | None = None
    track: str = ""
    """The champion's."""


class Generator(Frozen):
    name: str
    """What reports call it, and the rows' `generator` column."""
    model: Model
    served_as: str | None = None
    """Its name at `sample.endpoint`. A champion has none, and is asked for as a folder."""


def load_generator(
    home: Home, recipe: Recipe, settings: SampleSettings, name: str, pin: GeneratorPin, do: Do
) -> Generator:
    """Fetch what it takes to run the model `name`, one of `settings.models`."""
    shown = _short_name(name, settings.models)
    if pin.champion:
        champion = load_champion(home, pin.track, pin.champion, do, recipe.model)
        return Generator(name=shown, model=champion)

    own, served_as = recipe.model, pin.base.name if settings.endpoint else None
    if pin.base.name != own.name:
        dtype = "auto" if own.dtype == "float16_on_gpu" else own.dtype  # That is for one model.
        own = ModelSettings(name=name, dtype=dtype, trust_remote_code=own.trust_remote_code)
    with key_known_as("model.name", "sample.models"):
        tokenizer = do(tokenizer_work(own, pin.base, read_chat_template(own))).part("tokenizer")
        is_remote = served_as and is_hub_id(served_as)  # Its weights are of no use here.
        weights = UNBUILT if is_remote else do(weights_work(pin.base)).part("weights")
    model = Model(
        id=weights.digest,
        recipe=StoredRecipe.of(recipe.but(model=own)),
        base=pin.base,
        tokenizer=tokenizer,
        weights=weights,
        trained=None,
    )
    return Generator(name=shown, model=model, served_as=served_as)


def _short_name(name: str, among: Sequence[str]) -> str:
    """A path's last part, unless another generator's path ends alike."""

    def short(name: str) -> str:
        prefix = CHAMPION_OF if name.startswith(CHAMPION_OF) else ""
        return name if is_hub_id(name) else prefix + Path(name.removeprefix(prefix)).name

    return short(name) if list(map(short, among)).count(short(name)) == 1 else name
