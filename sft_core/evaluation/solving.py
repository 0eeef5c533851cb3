"""Having a model solve problems, which are sampled and graded as those of a source with `sample`.

`solve_held_out` gives the pass rate that the gate judges on for `keep: right` and `keep: pairs`.
`against_base` is for `validation.reasoning`: does a model solve problems in fewer tokens than its
base, and as well?
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sft_core.base.digests import source_version
from sft_core.base.frozen import Frozen
from sft_core.config.settings import Recipe
from sft_core.config.settings.data import SampleSettings
from sft_core.config.settings.validation import END_OF_THINKING, ReasoningSettings
from sft_core.data.balance import GATE_HASHES
from sft_core.data.example import question_hash
from sft_core.data.problems import PROBLEMS, QUESTIONS, copy_problems, read_questions
from sft_core.data.questions import question_of
from sft_core.data.reasoning import Markup
from sft_core.data.split import is_for_tuning, is_held_out
from sft_core.data.tables import both_sides, read_rows
from sft_core.evaluation.exposure import were_trained_on
from sft_core.evaluation.scoring import Evaluator
from sft_core.grading.choice import grader_of
from sft_core.grading.comparer import AnswerGrader
from sft_core.sampling.grading import grade_samples_work, pass_rates, problem_results
from sft_core.sampling.solver import SAMPLES, Generator, Solver, generator_markup
from sft_core.store import Figures, Output, Part, Work
from sft_core.store.models import Model
from sft_core.store.runs import Metrics
from sft_core.text.profile import Profile

_SECTION = "validation.reasoning"


class SampledProblems(NamedTuple):
    by_source: Mapping[str, Part]
    """The problems of each of `sources_to_solve`."""
    split: Part
    """The balance step's rows, which tell which of those are held out."""


class HeldOutSettings(Frozen):
    holdout: float
    tuning: float | None
    max_rows: int | None


def solve_held_out(
    evaluator: Evaluator, problems: SampledProblems, model: Model, name: str
) -> pd.DataFrame:
    """Each held-out problem's `group` and `pass_rate`.

    The samples go into the model's own bank, where a round that it generates for will find them.
    """
    recipe, do, tables = evaluator.recipe, evaluator.do, []
    held_out = HeldOutSettings(
        holdout=recipe.data.holdout, tuning=recipe.data.tuning, max_rows=recipe.validation.max_rows
    )
    version = source_version(("evaluation/solving.py", "data/**/*.py"), ("pyarrow",))
    for source, own in problems.by_source.items():
        inputs = {"problems": own, "rows": problems.split}
        chosen = do(Work("held-out", version, _choose, held_out, inputs))
        # An endpoint has the generators. It cannot be expected to load a model of ours.
        settings = recipe.data.sampling[source].but(endpoint=None, api="completions")
        section, generator = recipe.data.sample_key(source), Generator(name=name, model=model)
        solver = Solver(evaluator.home, recipe, section, settings, generator)
        samples = {
            "": do(solver.work(evaluator.replicas, chosen.part(QUESTIONS), do)).part(SAMPLES)
        }
        grader = grader_of(evaluator.home, recipe.data, source)
        graded = do(grade_samples_work(chosen.part(PROBLEMS), samples, settings.samples, grader))
        tables.append(pass_rates(graded))
    return pd.concat(tables).groupby(level=0).first()


def most_held_out(recipe: Recipe, problems: Path) -> int:
    """About how many of these problems the gate will take, for a plan that has no rows yet."""
    is_meant = _meant_for_the_gate(
        pd.read_parquet(problems, columns=["side", "group"]), recipe.data.holdout
    )
    return int(is_meant[is_meant][: recipe.validation.max_rows].size)


def _meant_for_the_gate(problems: pd.DataFrame, holdout: float) -> pd.Series:
    is_given = problems.side == "holdout"
    return is_given if is_given.any() else is_held_out(problems.group, holdout)


def _choose(settings: HeldOutSettings, output: Path, problems: Path, rows: Path) -> Figures:
    """The held-out rows will not do, as they lack the problems that no generator solved."""
    table = pd.read_parquet(problems, columns=["side", "hash", "group"])
    training, held_out = both_sides(rows)
    trained = pd.read_parquet(training, columns=["question"]).question
    # A held-out row's own `question` may be that of another row, which asks it in other words.
    held = np.fromiter(
        (question_hash(question_of(it.body)) for it in read_rows(held_out)), "uint64"
    )
    is_meant = _meant_for_the_gate(table, settings.holdout)
    if settings.tuning:
        is_the_gates = is_meant | table.hash.isin(np.load(rows / GATE_HASHES))
        is_meant = ~is_the_gates & is_for_tuning(table.group, settings.tuning)
    chosen = table[table.hash.isin(held) | (is_meant & ~table.hash.isin(trained))]
    chosen = chosen.sort_values(["group", "hash"])[: settings.max_rows]
    copy_problems(problems, output, np.isin(table.index, chosen.index))
    return {"problems": len(chosen)}


def against_base(evaluator: Evaluator, problems: Output, model: Model, base: Model) -> Metrics:
    """On the problems that the model was not trained on. A figure that none of them can give is
    absent, so that a limit on it fails."""
    questions = [each.text for each in read_questions(problems.folder / QUESTIONS)]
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
        AnswerGrader(),
        stops_after_reasoning=stops_after_reasoning,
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
