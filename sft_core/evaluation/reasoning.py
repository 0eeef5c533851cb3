"""`validation.reasoning`: does a model solve problems in fewer tokens than its base, and as
accurately? It samples and grades as a source with `sample` does."""

import pandas as pd

from sft_core.config.settings.data import SampleSettings
from sft_core.config.settings.validation import END_OF_THINKING, ReasoningSettings
from sft_core.data.problems import PROBLEMS, QUESTIONS, read_questions
from sft_core.data.reasoning import Markup
from sft_core.evaluation.evaluator import Evaluator
from sft_core.evaluation.exposure import were_trained_on
from sft_core.sampling.grading import RowShape, grade_samples_work, problem_results
from sft_core.sampling.solver import SAMPLES, Generator, Solver, generator_markup
from sft_core.store import Output
from sft_core.store.models import Model
from sft_core.store.runs import Metrics
from sft_core.text.profile import Profile

_SECTION = "validation.reasoning"


def compare(evaluator: Evaluator, problems: Output, model: Model, base: Model) -> Metrics:
    """On the problems that the model was not trained on. A figure that none of them can give is
    absent, so that a limit on it fails."""
    questions = list(read_questions(problems.folder / QUESTIONS))
    is_seen = were_trained_on(evaluator.home, model, questions, evaluator.do)
    metrics: Metrics = {"overlap": int(is_seen.sum())}
    if is_seen.all():
        return metrics
    ours = _means(solve(evaluator, problems, model, "the candidate")[~is_seen])
    theirs = _means(solve(evaluator, problems, base, "the base model")[~is_seen])
    metrics = ours | {f"base_{name}": value for name, value in theirs.items()} | metrics
    if "accuracy" in ours:
        metrics["accuracy_gain"] = ours["accuracy"] - theirs["accuracy"]
    return metrics | {"token_ratio": ours["mean_tokens"] / max(theirs["mean_tokens"], 1)}


def solve(evaluator: Evaluator, problems: Output, model: Model, name: str) -> pd.DataFrame:
    """The model's results on each problem. `name` is for progress messages."""
    own, do = evaluator.recipe.validation.reasoning, evaluator.do
    assert own
    generator = Generator(name=name, model=model)
    markup = generator_markup(_SECTION, generator)
    settings = _sample_settings(own, name, markup)
    # A server's flags, such as a quantization, must be the same for both of the models.
    solver = Solver(evaluator.home, evaluator.recipe, _SECTION, settings, generator, own.serve)
    samples = do(solver.work(evaluator.replicas, problems.part(QUESTIONS), do)).part(SAMPLES)
    # A sample does not say which string stopped it, so any other may have cut the reasoning short.
    stops, ends = (
        {it.strip() for it in settings.stop},
        Profile.read(model.tokenizer.path).special_tokens,
    )
    stops_after_reasoning = markup.closing in stops and stops <= {markup.closing, *ends}
    work = grade_samples_work(
        problems.part(PROBLEMS),
        {"": samples},
        own.samples,
        RowShape(keep="all"),
        stops_after_reasoning,
    )
    return problem_results(do(work))


def _sample_settings(own: ReasoningSettings, name: str, markup: Markup) -> SampleSettings:
    shared = {key: value for key, value in own if key in SampleSettings.model_fields}
    if own.stop == (END_OF_THINKING,) and markup.closing != END_OF_THINKING.strip():
        shared["stop"] = (markup.closing,)
    return SampleSettings(models=(name,), **shared)


def _means(results: pd.DataFrame) -> Metrics:
    """Only a reference can excuse a problem, or a model would gain by answers that nobody can read.
    So both models' accuracies are over the same problems."""
    means = results[["ungradable", "mean_tokens", "cut_off"]].mean()
    readable = results.pass_rate[results.is_readable]
    return ({"accuracy": float(readable.mean())} if len(readable) else {}) | means.to_dict()
