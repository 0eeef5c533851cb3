"""The kinds of model, and which of them a recipe, a model or a table has.

Nothing outside this package asks which kind it is dealing with: it finds the `Objective` here, and
calls that. A new kind is one module, and an entry in `OBJECTIVES`.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

import pandas as pd

from sft_core.base.errors import BadInput, did_you_mean
from sft_core.config.settings import DataSettings, Recipe
from sft_core.data.example import Example
from sft_core.data.steps import StepReading
from sft_core.data.tables import HOLDOUT, TRAINING, read_rows
from sft_core.objectives import chat, classifier, critic, preference, solver, steps, verifier
from sft_core.objectives.base import GateMetric, Objective
from sft_core.objectives.ready_made import frame_of
from sft_core.store import Output
from sft_core.store.models import ModelRecord, RowForm
from sft_core.store.runs import Metrics

OBJECTIVES: tuple[Objective, ...] = (
    verifier.Verifier(),
    classifier.Classifier(),
    solver.ProblemSolver(),
    chat.Chat(),
    preference.SolvingPreference(),
    preference.Preference(),
    steps.Steps(),
    steps.WholeSolutions(),
    critic.Critic(),
)
"""The first that fits is taken, unless the recipe names another. Between them, the first four fit
any rows but pairs, so one that is listed after them is only ever chosen by its name."""

_MOST_ROWS = 1000
# Bytes, for its verdict and for whatever a chat template adds.
_AROUND_A_CRITIQUE = 64


def objective_of(model: ModelRecord) -> Objective:
    return objective_for(model.recipe, model.form)


def objective_for(recipe: Recipe, form: RowForm) -> Objective:
    """The one that the recipe names, or else that of a model which it trains on such rows."""
    named = recipe.objective
    applying = (each for each in _in_order(named) if each.applies_to(recipe))
    return next(each for each in applying if each.name == named or each.takes(form))


def checked_objective(recipe: Recipe, form: RowForm) -> Objective:
    """The same, for a training, whose rows must suit it."""
    if not (named := objective_for(recipe, form)).takes(form):
        other = objective_for(recipe.but(objective=None), form)
        raise BadInput(
            f"objective: {named.name} needs {named.needs}, and these rows would train a "
            f"{other.name} model. Change the data, or the objective."
        )
    return named


def objective_for_example(named: str | None, example: Example) -> Objective:
    """The one that renders a row. A mix may have rows that the `named` one does not take."""
    return _taking(named, example.kind, example.label is not None or example.kind == "graded")


def objective_for_table(named: str | None, *tables: pd.DataFrame) -> Objective:
    """The one that measures these scores, or the first that measures one of several tables. A
    named set or a source may have other rows than the model's own."""
    return next(each for each in _in_order(named) if any(map(each.measures, tables)))


def objective_for_metrics(gated: str, metrics: Metrics) -> Objective:
    """The one that measured a slice. `gated` is the metric of the decision on all the rows."""
    in_order = sorted(OBJECTIVES, key=lambda each: each.gate.name != gated)
    return next(each for each in in_order if each.gate.name in metrics)


def gate_metric(name: str) -> GateMetric:
    """The metric that a stored decision names."""
    return next(each.gate for each in OBJECTIVES if each.gate.name == name)


def form_of(recipe: Recipe, examples: Output) -> RowForm:
    """The form of the balance step's rows, which their model keeps. In a mix, graded solutions
    stand for the model's task, or else any rows with a label."""
    form = _form_of(examples.folder / HOLDOUT, recipe.data.prompt_template)
    if not any(each.has_critiques for each in _named(recipe)):
        return form
    return form.but(critique_bytes=_critique_bytes(examples.folder / TRAINING))


@lru_cache(maxsize=1)
def _critique_bytes(training: Path) -> int:
    """Rounded up to a power of two, so that it seldom changes as the data grows."""
    longest = max(len(row.example.critique.encode()) for row in read_rows(training))
    return 1 << (longest + _AROUND_A_CRITIQUE).bit_length()


@lru_cache(maxsize=1)  # Three steps of a run ask, and a stored output never changes.
def _form_of(held_out: Path, prompt_template: str | None) -> RowForm:
    bodies: dict[int, list[str]] = defaultdict(list)
    for row in read_rows(held_out):
        if len(bodies[row.member]) < _MOST_ROWS:
            bodies[row.member].append(row.body)
    sources = [list(map(Example.model_validate_json, each)) for each in bodies.values()]
    examples = min(sources, key=lambda each: (each[0].kind != "graded", each[0].label is None))
    first = examples[0]
    verdicts = tuple(first.choices) if first.kind != "statement" else ()
    form = RowForm(kind=first.kind, labelled=first.label is not None, verdicts=verdicts)
    form = form.but(paired=bool(first.rejected), in_steps=bool(first.steps))
    return form.but(frame=frame_of(examples, prompt_template)) if verdicts else form


def expected_form(recipe: Recipe) -> RowForm:
    """The likeliest form of rows that are not at hand, from the settings alone."""
    if reads_pairs(recipe):
        return RowForm(kind="pair", labelled=False, paired=True)
    if recipe.data.verdict or step_reading(recipe, recipe.data):
        return RowForm()
    has_choices = recipe.data.train_on == "choice"
    return RowForm(kind="statement" if has_choices else "pair", labelled=has_choices)


def reads_pairs(recipe: Recipe) -> bool:
    return any(each.has_pairs for each in _named(recipe))


def judges_steps(recipe: Recipe) -> bool:
    return any(each.judges_steps for each in _named(recipe))


def step_reading(recipe: Recipe, data: DataSettings) -> StepReading | None:
    """How the rows of `data`, a source of this recipe, are read if they may come as steps."""
    for each in _named(recipe):
        if each.judges_steps or each.has_critiques:
            return StepReading(
                separator=data.step_separator,
                first_step=data.first_step,
                labels="each" if each.judges_steps else "any",
                critiques=each.has_critiques,
            )
    return None


def check_recipe(recipe: Recipe) -> None:
    """Refuse an objective that does not exist, or that the other settings cannot suit."""
    if recipe.objective:
        next(_in_order(recipe.objective)).check(recipe)


def _named(recipe: Recipe) -> Iterator[Objective]:
    return (each for each in OBJECTIVES if each.name == recipe.objective)


def _check_name(named: str | None) -> None:
    if named and named not in (names := {each.name for each in OBJECTIVES}):
        raise BadInput(f"objective: {named} is not an objective. {did_you_mean(named, names)}")


@cache
def _taking(named: str | None, kind: str, labelled: bool) -> Objective:
    form = RowForm(kind=kind, labelled=labelled)
    return next(each for each in _in_order(named) if each.takes(form))


def _in_order(named: str | None) -> Iterator[Objective]:
    _check_name(named)
    return iter(sorted(OBJECTIVES, key=lambda each: each.name != named))
