"""The sample step."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sft_core.base.errors import key_known_as
from sft_core.base.locations import is_hub_id
from sft_core.config.settings import ModelSettings, Recipe
from sft_core.config.settings.data import CHAMPION_OF, CRITIQUES, SampleSettings
from sft_core.data.problems import QUESTIONS
from sft_core.data.row_stats import ProblemStats
from sft_core.inference.replicas import Replicas
from sft_core.model.files import base_model, load_champion
from sft_core.pipeline.lazy_steps import Rehearsal, without_storing
from sft_core.pipeline.model_refs import GeneratorPin
from sft_core.pipeline.pins import Pins
from sft_core.pipeline.plan import Planner, explained_as
from sft_core.pipeline.step import WORKER_RETRIES, Context, RunContext, step
from sft_core.pipeline.steps.download import Downloaded, problem_tables
from sft_core.sampling.critiques import SOLUTIONS, ChoiceStats, choice_work
from sft_core.sampling.solver import SAMPLES, BankStats, Generator, Solver
from sft_core.store import NOTHING, UNBUILT, Do, Home, Output, Part


class Taught(NamedTuple):
    """What the teachers of `data.critiques` have written."""

    solutions: Part
    samples: dict[str, Part]
    """Each teacher's."""


class Sampled(Downloaded):
    """What was downloaded, and the solutions that the sample step has made."""

    samples: dict[str, dict[str, Part]]
    """For each source that has `sample`, each generator's."""
    taught: Taught | None = None
    """If solutions are sampled too, only the grade step can ask for their critiques."""


@step(WORKER_RETRIES, needs=["download"])
def sample(run: Context, inputs: Downloaded) -> Sampled:
    """Have each generator solve each problem. A sample that is stored is never made again."""
    samples: dict[str, dict[str, Part]] = {source: {} for source in inputs.to_solve}
    with Replicas() as replicas:
        for source, problems in inputs.to_solve.items():
            key = run.recipe.data.sample_key(source)
            samples[source] = _sampled(run, inputs.pins, key, problems, replicas)
    taught = None if inputs.to_solve else teach(run, inputs)
    return Sampled.model_validate(dict(inputs, samples=samples, taught=taught))


sample.applies(lambda recipe: bool(recipe.data.generating))


def teach(run: Context, inputs: Downloaded) -> Taught | None:
    """Have each teacher critique the training rows. None if no row needs that."""
    if not run.recipe.data.critiques:
        return None
    do = explained_as("the rows that need a critique are to be picked", run.do)
    chosen = do(choice_work(run.recipe, inputs.data, inputs.contaminated))
    if chosen is NOTHING:
        return Taught(UNBUILT, {})
    if not ChoiceStats.of(chosen).solutions:
        return None
    with Replicas() as replicas:
        samples = _sampled(run, inputs.pins, CRITIQUES, chosen, replicas)
    return Taught(chosen.part(SOLUTIONS), samples)


def _sampled(
    run: Context, pins: Pins, key: str, asked: Output, replicas: Replicas
) -> dict[str, Part]:
    solvers = solvers_of(run.home, run.recipe, pins, key, run.do)
    works = (
        (it.generator.name, it.work(replicas, asked.part(QUESTIONS), run.do)) for it in solvers
    )
    return {name: run.do(work).part(SAMPLES) for name, work in works}


@sample.checks
def _count(run: RunContext, *_: Downloaded) -> None:
    """Report the step as `ran` only if a sample was made, not if stored ones were listed."""
    if not (outputs := [output for work, output in run.done if work.bank]):
        run.note(status="cached")  # Every row has come with a critique.
        return
    made = sum(BankStats.of(each).sampled for each in outputs if not each.cached)
    distinct = {each.folder: each for each in outputs}.values()
    totals = BankStats(samples=sum(BankStats.of(each).samples for each in distinct), sampled=made)
    status = "ran" if made else "cached"
    run.note(status=status, output=outputs[0].folder, figures=totals.as_figures())


@sample.plans
def _plan(planner: Planner, inputs: Downloaded) -> Sampled:
    """Count the missing samples. For that, problems and rows that have changed are read now."""
    recipe, pins, missing = planner.recipe, inputs.pins, _Missing(planner, inputs.pins)
    with without_storing(planner.home) as do:
        samples = {
            source: missing.add(
                recipe.data.sample_key(source), it, ProblemStats.of(it).problems, do
            )
            for source, it in problem_tables(recipe, pins, do).items()
        }
        taught = None if inputs.to_solve else _plan_critiques(planner, inputs, missing, do)
    planner.note("run" if missing.samples else "cached", *missing.reasons)
    planner.count("sample", missing_samples=missing.samples)
    if any(each.endpoint for each in recipe.data.generating.values()):
        planner.count("sample", requests=missing.requests)
    return Sampled.model_validate(dict(inputs, samples=samples, taught=taught))


def _plan_critiques(
    planner: Planner, inputs: Downloaded, missing: "_Missing", do: Do
) -> Taught | None:
    with Rehearsal(planner.home, planner.resolved, inputs.pins) as rehearsal:
        read: Downloaded = rehearsal["download"]
        chosen = do(choice_work(planner.recipe, read.data, read.contaminated))
    if not (count := ChoiceStats.of(chosen).solutions):
        return None
    return Taught(chosen.part(SOLUTIONS), missing.add(CRITIQUES, chosen, count, do))


class _Missing:
    """The samples that no bank has yet."""

    def __init__(self, planner: Planner, pins: Pins) -> None:
        self._home, self._recipe, self._pins = planner.home, planner.recipe, pins
        self.samples, self.requests, self.reasons = 0, 0, list[str]()

    def add(self, key: str, asked: Output, count: int, do: Do) -> dict[str, Part]:
        """Those of one section, for that many questions. Returns what is listed already."""
        settings, questions, parts = self._recipe.data.generating[key], asked.part(QUESTIONS), {}
        for solver in solvers_of(self._home, self._recipe, self._pins, key, do):
            name, wanted = solver.generator.name, count * settings.samples
            found = solver.work(Replicas(), questions, do).find(self._home)
            parts[name] = found.part(SAMPLES) if found else UNBUILT
            stored = () if found else solver.stored(questions.path)
            gaps = [gap for each in stored if (gap := settings.samples - len(each))]
            if settings.endpoint:  # The completions API takes all of a problem's at once.
                self.requests += sum(gaps) if solver.is_chat else len(gaps)
            if lacking := sum(gaps):
                self.reasons.append(f"{lacking:,} of {wanted:,} samples from {name} are missing")
            self.samples += lacking
        return parts


def solvers_of(home: Home, recipe: Recipe, pins: Pins, section: str, do: Do) -> Iterator[Solver]:
    """One for each generator of that section. Each is fetched only when it is asked for."""
    settings = recipe.data.generating[section]
    for name in settings.models:
        if settings.is_remote(name):
            generator = Generator(
                name=_short_name(name, settings.models), model=None, served_as=name
            )
        else:
            generator = _load_generator(home, recipe, settings, name, pins.generators[name], do)
        yield Solver(home, recipe, section, settings, generator)


def _load_generator(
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
    is_remote = served_as and is_hub_id(served_as)  # Its weights are of no use here.
    with key_known_as("model.name", "sample.models"):
        model = base_model(recipe.but(model=own), pin.base, do, with_weights=not is_remote)
    return Generator(name=shown, model=model, served_as=served_as)


def _short_name(name: str, among: Sequence[str]) -> str:
    """A path's last part, unless another generator's path ends alike."""

    def short(name: str) -> str:
        prefix = CHAMPION_OF if name.startswith(CHAMPION_OF) else ""
        return name if is_hub_id(name) else prefix + Path(name.removeprefix(prefix)).name

    return short(name) if list(map(short, among)).count(short(name)) == 1 else name
