"""What a run would do and why, from the store alone: nothing is stored."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import computed_field

from sft_core.base.frozen import Frozen
from sft_core.config.recipe import Resolved, known_keys
from sft_core.config.setting_changes import changed_keys, in_words
from sft_core.config.steps import STEPS
from sft_core.evaluation.evaluator import Evaluator
from sft_core.evaluation.validate import validate
from sft_core.memory.forecast import Forecast
from sft_core.pipeline import pins
from sft_core.pipeline import works as steps
from sft_core.pipeline.dry_run import Prepared
from sft_core.pipeline.upgrading import upgrade_effect
from sft_core.store.champions import read_champions
from sft_core.store.home import Home
from sft_core.store.outputs import NOTHING, UNBUILT, KeyParts, Output, Work
from sft_core.store.runs import RunKeys, all_runs, summarized
from sft_core.training.memory_plan import planned_memory

Status = Literal["cached", "run", "depends", "skipped"]

_INPUT_NAMES = {
    "holdout": "the held-out rows",
    "adapter": "the model",
    "start": "the model of train.init_from",
}
_KEY_NAMES = {
    "sources.content": "the data",
    "sources.names": "the names of the data's files",
    "prompt_variables": "the columns of data.prompt_template",
    "kept_columns": "validation.slice_by",
}


class PlannedStep(Frozen):
    name: str
    status: Status
    """`depends`: it runs only if a step before it turns out something new."""
    reasons: tuple[str, ...] = ()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cached(self) -> bool:
        return self.status == "cached"


class Plan(Frozen):
    recipe: str
    steps: tuple[PlannedStep, ...]
    memory: Forecast | None
    """None where training is cached, or the model cannot be built without its weights."""


class _Missing(Exception):
    pass


class _Planner:
    def __init__(self, home: Home, resolved: Resolved) -> None:
        self._home, self._last = home, _last_keys(home, resolved)
        self.steps: dict[str, PlannedStep] = {}

    def find(self, work: Work) -> Output:
        step = work.step if work.step in STEPS else "download"
        found = None if UNBUILT in work.inputs.values() else work.find(self._home)
        if found:
            self.note(step, "cached")
        elif reasons := list(self._reasons(work)):
            self.note(step, "run", *reasons)
        else:
            self.note(step, "depends", "runs if the steps before it give something new")
        return found or NOTHING

    def find_for_validation(self, work: Work) -> Output:
        """What it would do next depends on this output, so the plan can see no further."""
        if found := work.find(self._home):
            return found
        reasons = list(self._reasons(work)) if work.step in ("score", "solve") else []
        self.note("validate", "run", *reasons or ["there are rows that a model has not scored"])
        raise _Missing

    def note(self, step: str, status: Status, *reasons: str) -> None:
        earlier = self.steps.get(step, PlannedStep(name=step, status=status))
        self.steps[step] = PlannedStep(
            name=step,
            status=status if earlier.cached else earlier.status,
            reasons=tuple(dict.fromkeys((*earlier.reasons, *reasons))),
        )

    def _reasons(self, work: Work) -> Iterator[str]:
        now, last = summarized(work.key_parts), self._last.get(work.step)
        if last is None:
            yield "it has not run before"
            return
        if now == last:
            yield "its output is missing or damaged"
        if now.version != last.version:
            yield "its code or a library changed"
        for key, old, new in changed_keys(last.settings, now.settings):
            yield _changed(work.step, key, old, new)
        for name, digest in now.inputs.items():
            if digest and digest != last.inputs.get(name):
                yield f"{_INPUT_NAMES.get(name, f'the {name}')} changed"


def plan(home: Home, resolved: Resolved) -> Plan:
    recipe, planner = resolved.recipe, _Planner(home, resolved)
    prepared = Prepared(recipe, pins.pin_all(home, resolved), planner.find)
    planned = _steps(home, resolved, planner, prepared)
    memory = None
    if not planner.steps["train"].cached:
        rows = None if prepared.tokens is NOTHING else prepared.tokens.folder / "train"
        memory = planned_memory(home, recipe, prepared.inputs.pins.model, rows)
    return Plan(recipe=recipe.name, steps=tuple(planned), memory=memory)


def _steps(
    home: Home, resolved: Resolved, planner: _Planner, prepared: Prepared
) -> list[PlannedStep]:
    recipe = resolved.recipe
    trained = planner.find(steps.train(home, recipe, prepared.inputs, prepared.tokens))
    if trained is NOTHING and (effect := upgrade_effect(home, resolved, prepared.inputs.pins)):
        planner.steps["train"] = PlannedStep(name="train", status=effect[0], reasons=effect[1:])
    try:
        if not all(step.cached for step in planner.steps.values()):
            status: Status = "run" if planner.steps["train"].status == "run" else "depends"
            planner.note("validate", status, "scores the model, if it is new")
            raise _Missing
        assessor = Evaluator(home, recipe, prepared.inputs, planner.find_for_validation)
        decision = validate(assessor, resolved.track, prepared.examples, trained)[0].decision
    except _Missing:
        planner.note("publish", "depends", "runs if the gate promotes the model")
        return list(planner.steps.values())

    planner.note("validate", "cached")
    champion, wanted = read_champions(home, resolved.track).current, recipe.publish
    uploaded = champion and champion.published and champion.recipe.publish
    if decision.verdict == "promoted":
        planner.note("publish", "run", decision.reason)
    elif decision.promoted and wanted.repo_id and uploaded != wanted:
        planner.note("publish", "run", f"the champion is not yet in {wanted.repo_id} in this form")
    else:
        planner.note("publish", "skipped", decision.reason)
    return list(planner.steps.values())


def _last_keys(home: Home, resolved: Resolved) -> dict[str, KeyParts]:
    """For each kind of work, its key in the last run of this line, or else of this recipe."""
    runs = [run for run in all_runs(home) if run.recipe == resolved.recipe.name]
    keys: dict[str, KeyParts] = {}
    for run in sorted(runs, key=lambda run: run.line != resolved.track):
        keys = RunKeys.of(home, run.id).keys | keys
    return {step: summarized(key) for step, key in keys.items()}


def _changed(step: str, key: str, old: Any, new: Any) -> str:
    if key in _KEY_NAMES:
        return f"{_KEY_NAMES[key]} changed"
    section = {"train": "train", "score": "validation", "tokenizer": "model", "weights": "model"}
    full = f"{'model' if key.startswith('template_options') else section.get(step, 'data')}.{key}"
    is_key = any(
        full == known or full.startswith(f"{known}.") for known in known_keys() if "." in known
    )
    return in_words(full if is_key else key, old, new)
