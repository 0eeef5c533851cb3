"""`validation.reasoning`: does the model solve problems in fewer tokens, and as accurately?"""

from sft_core.base.digests import source_version
from sft_core.base.frozen import Frozen
from sft_core.config.settings import Recipe
from sft_core.inference import grading, solving
from sft_core.inference.generation import Sampling
from sft_core.inference.merging import merged
from sft_core.model.spec import numerics_for, runtime_for
from sft_core.store.home import Home
from sft_core.store.models import Model
from sft_core.store.outputs import Do, Output, Work
from sft_core.store.runs import Metrics


def measure_reasoning(
    home: Home, recipe: Recipe, problems: Output, model: Model, base: Model, do: Do
) -> Metrics:
    ours, theirs = (_figures(home, recipe, problems, each, do) for each in (model, base))
    return {
        **ours,
        **{f"base_{name}": value for name, value in theirs.items()},
        "accuracy_gain": ours["accuracy"] - theirs["accuracy"],
        "token_ratio": ours["mean_tokens"] / max(theirs["mean_tokens"], 1),
    }


def _figures(home: Home, recipe: Recipe, problems: Output, model: Model, do: Do) -> Metrics:
    reasoning, recipe = recipe.validation.reasoning, model.under(recipe)
    assert reasoning
    served = bool(reasoning.serve or reasoning.endpoint)
    settings = solving.SolveSettings.taken_from(
        reasoning,
        model=numerics_for(recipe),
        sampling=Sampling.taken_from(reasoning),
        served=served,
        template_options=recipe.model.template_options or None,
    )
    parts = {"weights": merged(home, recipe, model, do)} if served else model.parts
    inputs = {"questions": problems.part("questions.json"), "tokenizer": model.tokenizer, **parts}
    how = {"runtime": runtime_for(home, recipe), "reasoning": reasoning}
    version = solving.SERVED_VERSION if served else solving.VERSION
    solutions = do(Work("solve", version, solving.solve, settings, inputs, how))

    code = source_version(("inference/grad*.py",), ("math-verify",))
    inputs = {
        "solutions": solutions.part(solving.SOLUTIONS),
        "answers": problems.part("answers.json"),
    }
    return do(Work("grade", code, grading.grade, Frozen(), inputs)).figures
