"""For `sft plan`: whether an upgrade of sft will make a recipe train again.

An upgrade reruns the data steps, but training reruns only if they write other bytes. To find out,
they are run here in a scratch folder. No weights are fetched, and no sample is made.
"""

from typing import Any, NamedTuple

from sft_core.base.locations import is_hub_id
from sft_core.config.layers import changed_keys
from sft_core.config.settings import Recipe
from sft_core.data.download import download_work
from sft_core.data.pinning import revision_of
from sft_core.data.row_stats import RowStats
from sft_core.data.source import RowTable
from sft_core.host.hardware import precision_for
from sft_core.pipeline.lazy_steps import LazySteps, Rehearsal
from sft_core.pipeline.pins import PINS, Pins
from sft_core.pipeline.plan import PlannedStep, Planner
from sft_core.pipeline.step import built_in_step
from sft_core.store import NOTHING, UNBUILT, Home, Output
from sft_core.store.models import StoredRecipe
from sft_core.store.outputs import KeyParts
from sft_core.store.runs import RunKeys, RunRecord, all_runs
from sft_core.text.steps import template_work

CORRECTED = (
    "this version corrects what the recipe trains on{rows}; `sft preview` shows the rows, and the "
    "changelog says why"
)
_CORRECTED_PRECISION = (
    "this version corrects the precision, from {then} to the {now} in which the model was trained; "
    "model.dtype=auto keeps the former"
)

# The settings that decide the training rows. Of those that name a place, its content counts.
_ROW_SETTINGS = ("model.", "data.", "validation.sets", "validation.reasoning", "train.keep_best")
_EXCEPT = (".path", ".name", ".models", ".chat_template", ".endpoint", ".serve", ".max_rejected")
# A run's record has every setting, so these look like the user's own changes.
_FORMER_DEFAULTS = {"decontaminate": False}
# So does this change of `model.dtype`, which a built-in recipe has made.
_PRECISION_CHANGE = ("auto", "float16_on_gpu")


class _PastTraining(NamedTuple):
    """A run that got as far as the train step."""

    record: RunRecord
    keys: dict[str, KeyParts]
    pins: Pins


def upgrade_effect(planner: Planner, rehearsal: Rehearsal) -> PlannedStep | None:
    """The plan for the train step, or None if an upgrade has no bearing on it, or if more than the
    code has changed, in which case the plan already says what."""
    home, resolved, recipe = planner.home, planner.resolved, planner.recipe
    if planner.lacks_samples:
        return None
    last, pins = _last_training(home, resolved.track), planner["pin"]
    if not (last and _may_be_upgraded(last, recipe, pins) and _has_same_input(last, recipe, pins)):
        return None

    inputs = rehearsal["grade"].but(**rehearsal.starting_point)
    tokens, versions = rehearsal["tokenize"], rehearsal.versions
    lookup = LazySteps(home, resolved, planner.look_up, pin=pins, balance=rehearsal["balance"])
    is_cached = lookup.perform(built_in_step("train"), inputs, tokens) is not NOTHING

    then, planned = last.keys, planner.steps["train"]
    is_corrected = (
        any(key.version != versions.get(step, key.version) for step, key in then.items())
        and inputs.tokenizer.digest == then["template"].inputs["tokenizer"]
        and tokens.part("train").digest != then["train"].inputs["rows"]
    )
    reasons: tuple[str, ...] = (_corrected(last, tokens),) if is_corrected else ()
    reasons += _corrected_precision(last, recipe)
    if is_cached:
        return PlannedStep(name="train", status="cached", reasons=reasons)
    others = planned.reasons if planned.status == "run" else ()
    return PlannedStep(name="train", status="run", reasons=reasons + others) if reasons else None


def _last_training(home: Home, track: str) -> _PastTraining | None:
    for run in all_runs(home):
        keys = RunKeys.of(home, run.id).keys if run.line == track else {}
        if "train" in keys and (pins := Pins.stored(home, home.runs / run.id / PINS)):
            return (
                _PastTraining(run, keys, pins) if {"download", "template"} <= keys.keys() else None
            )
    return None


def _may_be_upgraded(last: _PastTraining, recipe: Recipe, pins: Pins) -> bool:
    """The grader's version shows only once there are samples to grade."""
    table = RowTable(source=pins.data_source(recipe), rows=UNBUILT, files=())
    now = download_work(table.source), template_work(recipe, table, UNBUILT)
    return "grade" in last.keys or any(it.version != last.keys[it.step].version for it in now)


def _has_same_input(last: _PastTraining, recipe: Recipe, pins: Pins) -> bool:
    """Whether the user has changed neither the data nor a setting that decides its rows."""
    then = StoredRecipe(last.record.settings or {}).settings()
    defaults = {
        key: getattr(recipe.data, key)
        for key, former in _FORMER_DEFAULTS.items()
        if key not in recipe.data.model_fields_set and getattr(then.data, key) == former
    }
    then = then.but(data=then.data.but(**defaults))
    if (then.model.dtype, recipe.model.dtype) == _PRECISION_CHANGE:
        then = then.but(model=then.model.but(dtype=recipe.model.dtype))
    changes = changed_keys(then.model_dump(mode="json"), recipe.model_dump(mode="json"))
    return _contents(last.pins) == _contents(pins) and not any(
        key.startswith(_ROW_SETTINGS) and not key.endswith(_EXCEPT) for key, _, _ in changes
    )


def _contents(pins: Pins) -> list[Any]:
    """What is pinned, as far as it stays the same when the project's folder moves."""
    files = (pins.data, *pins.sources.values(), *pins.sets.values(), pins.problems)
    generators = [
        each.champion.id if each.champion else is_hub_id(each.base.name) and each.base.revision
        for each in pins.generators.values()
    ]
    return [[list(map(revision_of, each)) for each in files], generators, pins.chat_template]


def _corrected(last: _PastTraining, tokens: Output) -> str:
    figures = next((step.figures for step in last.record.steps if step.name == "tokenize"), {})
    then, now = RowStats.model_validate(figures).train, RowStats.of(tokens).train
    return CORRECTED.format(rows=f" ({now:,} rows, from {then:,})" if then and then != now else "")


def _corrected_precision(last: _PastTraining, recipe: Recipe) -> tuple[str, ...]:
    asked = StoredRecipe(last.record.settings or {}).settings().model.dtype, recipe.model.dtype
    trained: Any = last.keys["train"].settings["model"]
    then, now = trained["dtype"], precision_for(recipe)
    is_corrected = asked == _PRECISION_CHANGE and (then, now) == ("bfloat16", "float16")
    return (_CORRECTED_PRECISION.format(then=then, now=now),) if is_corrected else ()
