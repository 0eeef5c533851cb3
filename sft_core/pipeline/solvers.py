"""A recipe's generators as solvers: for a run, a plan or a preview."""

from collections.abc import Iterator

from sft_core.config.settings import Recipe
from sft_core.pipeline.pins import Pins
from sft_core.sampling.generators import load_generator
from sft_core.sampling.solver import Solver
from sft_core.store import Do, Home


def solvers_of(home: Home, recipe: Recipe, pins: Pins, source: str, do: Do) -> Iterator[Solver]:
    """One for each generator of that source. Each is fetched only when it is asked for."""
    section, settings = recipe.data.sample_key(source), recipe.data.sampling[source]
    for name in settings.models:
        generator = load_generator(home, recipe, settings, name, pins.generators[name], do)
        yield Solver(home, recipe, section, settings, generator)
