"""The sample step."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from sft_core.base.errors import key_known_as
from sft_core.base.locations import is_hub_id
from sft_core.config.settings import ModelSettings, Recipe
from sft_core.config.settings.data import CHAMPION_OF, SampleSettings
from sft_core.data.problems import QUESTIONS
from sft_core.data.row_stats import ProblemStats
from sft_core.inference.replicas import Replicas
from sft_core.model.files import base_model, load_champion
from sft_core.pipeline.lazy_steps import without_storing
from sft_core.pipeline.model_refs import GeneratorPin
from sft_core.pipeline.pins import Pins
from sft_core.pipeline.plan import Planner
from sft_core.pipeline.step import WORKER_RETRIES, Context, RunContext, step
from sft_core.pipeline.steps.download import Downloaded, problem_tables
from sft_core.sampling.solver import SAMPLES, BankStats, Generator, Solver
from sft_core.store import UNBUILT, Do, Home, Part


class Sampled(Downloaded):
    """What was downloaded, and the solutions that the sample step has made."""

    samples: dict[str, dict[str, Part]]
    """For each source that has `sample`, each generator's."""


@step(WORKER_RETRIES, needs=["download"])
def sample(run: Context, inputs: Downloaded) -> Sampled:
    """Have each generator solve each problem. A sample that is stored is never made again."""
    samples: dict[str, dict[str, Part]] = {source: {} for source in inputs.to_solve}
    with Replicas() as replicas:
        for source, problems in inputs.to_solve.items():
            for solver in solvers_of(run.home, run.recipe, inputs.pins, source, run.do):
                work = solver.work(replicas, problems.part(QUESTIONS), run.do)
                samples[source][solver.generator.name] = run.do(work).part(SAMPLES)
    return Sampled.model_validate(dict(inputs, samples=samples))


sample.applies(lambda recipe: bool(recipe.data.sampling))


@sample.checks
def _count(run: RunContext, *_: Downloaded) -> None:
    """Report the step as `ran` only if a sample was made, not if stored ones were listed."""
    outputs = [output for work, output in run.done if work.bank]
    made = sum(BankStats.of(each).sampled for each in outputs if not each.cached)
    distinct = {each.folder: each for each in outputs}.values()
    totals = BankStats(samples=sum(BankStats.of(each).samples for each in distinct), sampled=made)
    status = "ran" if made else "cached"
    run.note(status=status, output=outputs[0].folder, figures=totals.as_figures())


@sample.plans
def _plan(planner: Planner, inputs: Downloaded) -> Sampled:
    """Count the missing samples. For that, problems that have changed are read now."""
    home, recipe, pins = planner.home, planner.recipe, inputs.pins
    samples: dict[str, dict[str, Part]] = {source: {} for source in inputs.to_solve}
    missing, requests, reasons = 0, 0, []
    with without_storing(home) as do:
        for source, problems in problem_tables(recipe, pins, do).items():
            questions = problems.part(QUESTIONS)
            settings = recipe.data.sampling[source]
            wanted = ProblemStats.of(problems).problems * settings.samples
            for solver in solvers_of(home, recipe, pins, source, do):
                name = solver.generator.name
                found = solver.work(Replicas(), questions, do).find(home)
                samples[source][name] = found.part(SAMPLES) if found else UNBUILT
                stored = () if found else solver.stored(questions.path)
                gaps = [gap for each in stored if (gap := settings.samples - len(each))]
                if settings.endpoint:  # The completions API takes all of a problem's at once.
                    requests += sum(gaps) if solver.is_chat else len(gaps)
                if lacking := sum(gaps):
                    reasons.append(f"{lacking:,} of {wanted:,} samples from {name} are missing")
                missing += lacking
    planner.note("run" if missing else "cached", *reasons)
    planner.count("sample", missing_samples=missing)
    if any(each.endpoint for each in recipe.data.sampling.values()):
        planner.count("sample", requests=requests)
    return Sampled.model_validate(dict(inputs, samples=samples))


def solvers_of(home: Home, recipe: Recipe, pins: Pins, source: str, do: Do) -> Iterator[Solver]:
    """One for each generator of that source. Each is fetched only when it is asked for."""
    section, settings = recipe.data.sample_key(source), recipe.data.sampling[source]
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
