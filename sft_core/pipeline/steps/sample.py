"""The sample step."""

from collections.abc import Iterator

from sft_core.config.settings import Recipe
from sft_core.data.problems import QUESTIONS
from sft_core.data.row_stats import ProblemStats
from sft_core.inference.replicas import Replicas
from sft_core.pipeline.direct_run import without_storing
from sft_core.pipeline.pins import Pins
from sft_core.pipeline.plan import Planner
from sft_core.pipeline.step import WORKER_RETRIES, Context, RunContext, step
from sft_core.pipeline.steps.download import Downloaded, problem_tables
from sft_core.sampling.generators import load_generator
from sft_core.sampling.solver import SAMPLES, Solver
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
    outputs = [each for each in run.done if each.manifest.key.step == "sample"]
    made = sum(each.figures["sampled"] for each in outputs if not each.cached)
    figures = {"samples": sum({it.folder: it.figures["samples"] for it in outputs}.values())}
    status = "ran" if made else "cached"
    run.note(status=status, output=outputs[0].folder, figures=figures | {"sampled": made})


@sample.plans
def _plan(planner: Planner, inputs: Downloaded) -> Sampled:
    """Count the missing samples. For that, problems that have changed are read now."""
    home, recipe, pins = planner.home, planner.recipe, inputs.pins
    samples: dict[str, dict[str, Part]] = {source: {} for source in inputs.to_solve}
    missing, reasons = 0, []
    with without_storing(home) as do:
        for source, problems in problem_tables(recipe, pins, do).items():
            questions = problems.part(QUESTIONS)
            wanted = ProblemStats.of(problems).problems * recipe.data.sampling[source].samples
            for solver in solvers_of(home, recipe, pins, source, do):
                name = solver.generator.name
                found = solver.work(Replicas(), questions, do).find(home)
                samples[source][name] = found.part(SAMPLES) if found else UNBUILT
                lacking = 0 if found else wanted - sum(map(len, solver.stored(questions.path)))
                if lacking:
                    reasons.append(f"{lacking:,} of {wanted:,} samples from {name} are missing")
                missing += lacking
    planner.note("run" if missing else "cached", *reasons)
    planner.steps["sample"] = planner.steps["sample"].but(missing_samples=missing)
    return Sampled.model_validate(dict(inputs, samples=samples))


def solvers_of(home: Home, recipe: Recipe, pins: Pins, source: str, do: Do) -> Iterator[Solver]:
    """One for each generator of that source. Each is fetched only when it is asked for."""
    section, settings = recipe.data.sample_key(source), recipe.data.sampling[source]
    for name in settings.models:
        generator = load_generator(home, recipe, settings, name, pins.generators[name], do)
        yield Solver(home, recipe, section, settings, generator)
