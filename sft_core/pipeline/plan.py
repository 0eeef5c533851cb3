"""`sft plan`: which steps would run and why, found by looking in the store. It stores nothing."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import computed_field

from sft_core.base.frozen import Frozen
from sft_core.config.layers import changed_keys, in_words
from sft_core.config.recipe import Resolved, known_keys
from sft_core.config.settings.data import NamedSource
from sft_core.config.settings.types import omitted_if
from sft_core.config.steps import ALL_STEPS
from sft_core.evaluation.validation import Validation
from sft_core.inference.jobs import ScoreSettings
from sft_core.memory.forecast import Forecast
from sft_core.objectives import checked_objective, expected_form, form_of, objective_for
from sft_core.pipeline.cost import TrainingCost
from sft_core.pipeline.lazy_steps import LazySteps
from sft_core.pipeline.pins import Pins
from sft_core.pipeline.step import Step, built_in_step
from sft_core.pipeline.tracks import earlier_runs
from sft_core.store import NOTHING, UNBUILT, Do, Home, Output, Work
from sft_core.store.outputs import KeyParts
from sft_core.store.runs import RunKeys, summarized
from sft_core.training.job import planned_memory

Status = Literal["cached", "run", "depends", "skipped"]
_Count = Annotated[int | None, omitted_if(None)]

_SECTIONS = {"train": "train", "score": "validation", "tokenizer": "model", "weights": "model"}
"""For each kind of work, the recipe's section that its settings come from, if not `data`."""
_INPUT_NAMES = {
    "holdout": "the held-out rows",
    "overlap": "the overlap with what the model is measured on",
    "adapter": "the model",
    "start": "the model of train.init_from",
}
_FILE_KEY_NAMES = {"sources.content": "{}", "sources.names": "the names of {}'s files"}
_KEY_NAMES = {
    "prompt_variables": "the columns of data.prompt_template",
    "kept_columns": "validation.slice_by",
    "sheet": "data.config",
    "order": "the list of data.sources",
    "shares": "a weight or max_rows of data.sources",
    "junk_template": "the prompts of data.junk",
    "sampled": "keep or per_problem",
    "lora_extras": "whether the experts and embeddings in lora.modules are trained",
    "is_mix": "data.sources",
    "pairs": "whether rejected answers are read",
}


class PlannedStep(Frozen):
    name: str
    status: Status
    """`depends`: it runs only if a step before it gives a different output."""
    reasons: tuple[str, ...] = ()
    missing_samples: _Count = None
    """For the sample step, how many it would make."""
    missing_grades: _Count = None
    """For the grade step, with a grader that stores its grades: the most that it would make."""
    requests: _Count = None
    """For a step that asks an endpoint or a judge: the most that it would send, retries aside."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cached(self) -> bool:
        return self.status == "cached"


class Plan(Frozen):
    recipe: str
    objective: str
    objective_from: Literal["rows", "settings"]
    """Until the rows have been read, the objective is the one that the settings suggest."""
    steps: tuple[PlannedStep, ...]
    memory: Forecast | None
    """None where training is cached, or the model cannot be built without its weights."""
    cost: TrainingCost | None
    """None until the rows are tokenized, if that is too much work for a plan."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def requests(self) -> int | None:
        """Of all the steps. None for a recipe that has no endpoint and no judge."""
        counts = [each.requests for each in self.steps if each.requests is not None]
        return sum(counts) if counts else None


def plan(home: Home, resolved: Resolved) -> Plan:
    planner, memory, recipe = Planner(home, resolved), None, resolved.recipe
    for name in ALL_STEPS:
        if isinstance(result := planner[name], Validation) and result.falls_back:
            planner.fall_back()
    if planner.requests_of_the_gate:
        is_cached = planner.steps["validate"].cached
        planner.count("validate", requests=0 if is_cached else planner.requests_of_the_gate)
    if not planner.steps["train"].cached:
        rows = None if planner["tokenize"] is NOTHING else planner["tokenize"].folder / "train"
        memory = planned_memory(home, recipe, planner["pin"].model, rows)
    examples = planner["balance"]
    if examples is NOTHING:
        objective = objective_for(recipe, expected_form(recipe))
    else:
        objective = checked_objective(recipe, form_of(recipe, examples))
    return Plan(
        recipe=recipe.name,
        objective=objective.name,
        objective_from="settings" if examples is NOTHING else "rows",
        steps=tuple(planner.steps.values()),
        memory=memory,
        cost=planner.cost,
    )


def explained_as(reason: str, do: Do) -> Do:
    """`do`, for work whose key would say nothing to a user. The plan gives this reason instead."""
    return lambda work: do(replace(work, when_missing=reason))


class Unscored(Exception):
    """Validation needs scores that are not in the store, so the plan can see no further."""


class Planner(LazySteps):
    """Looks up each step's work and does none. Later steps get `NOTHING` for a missing output."""

    def __init__(self, home: Home, resolved: Resolved, pins: Pins | None = None) -> None:
        super().__init__(home, resolved, self._find, pin=pins)
        self.steps: dict[str, PlannedStep] = {}
        self.cost: TrainingCost | None = None
        self.has_missing_work = False
        self.requests_of_the_gate = 0
        """The most that a judge would get for the pass rates."""
        self._last = _last_keys(home, resolved)
        self._first: dict[str, Work] = {}

    def perform(self, step: Step[..., Any], *arguments: Any) -> Any:
        self._step = step.name
        result = step.plan(self, *arguments)
        if step.name not in self.steps:
            self.note("run", "it has no work that is cached")
        return result

    @property
    def lacks_samples(self) -> bool:
        """Or their grades. Then the rows cannot be known without the work itself."""
        return any(step.missing_samples or step.missing_grades for step in self.steps.values())

    def count(self, step: str, **counts: int) -> None:
        """Set these fields of a step's plan."""
        self.steps[step] = self.steps[step].but(**counts)

    def fall_back(self) -> None:
        """Plan the full training and its validation, in place of those of a refused increment."""
        del self.steps["train"], self.steps["validate"]
        train, validate, results = built_in_step("train"), built_in_step("validate"), self._results
        results["train"] = self.perform(train, self["grade"], self["tokenize"], self["validate"])
        results["validate"] = self.perform(validate, *(self[name] for name in validate.needs))

    def look_up(self, work: Work) -> Output:
        """A `do` that adds nothing to the plan."""
        return (UNBUILT not in work.inputs.values() and work.find(self.home)) or NOTHING

    def note(self, status: Status, *reasons: str) -> None:
        """Add to the plan of the current step, which is cached only if all of its work is."""
        earlier = self.steps.get(self._step, PlannedStep(name=self._step, status=status))
        self.steps[self._step] = earlier.but(
            status=status if earlier.cached else earlier.status,
            reasons=tuple(dict.fromkeys((*earlier.reasons, *reasons))),
        )

    def find_or_stop(self, work: Work) -> Output:
        """A `do` for validation, which reads each output and so cannot go on without it."""
        is_comparable = self._is_first(work) and isinstance(work.settings, ScoreSettings)
        if found := work.find(self.home):
            return found
        reasons = list(self._reasons(work)) if is_comparable else []
        self.note("run", *reasons or ["there are rows that a model has not scored"])
        raise Unscored

    def _is_first(self, work: Work) -> bool:
        """A run records only its first key of each kind of work, so only that can be compared."""
        return self._first.setdefault(work.step, work) is work

    def _find(self, work: Work) -> Output:
        is_comparable = self._is_first(work)
        if (found := self.look_up(work)) is not NOTHING:
            self.note("cached")
            return found
        if work.when_missing:
            self.note("run", work.when_missing)
        elif not is_comparable:
            self.note("run")
        elif reasons := list(self._reasons(work)):
            self.note("run", *reasons)
        else:
            self.note("depends", "runs if the steps before it give something new")
        self.has_missing_work = True
        return NOTHING

    def _reasons(self, work: Work) -> Iterator[str]:
        now, last = summarized(work.key_parts), self._last.get(work.step)
        if last is None:
            yield "it has not run before"
            return
        if now == last:
            yield "its output is missing or damaged"
        if now.version != last.version:
            yield "its code or a library changed"
        changes = changed_keys(last.settings, now.settings)
        if any(key == "order" for key, _, _ in changes):
            # Or each key of a new source would be listed.
            changes = [("order", None, True)]
        for key, old, new in changes:
            if new or old is not None or now.version == last.version:  # Not just an added key.
                yield setting_changed(work.step, key, old, new)
        for name, digest in now.inputs.items():
            if digest and digest != last.inputs.get(name):
                yield f"{_INPUT_NAMES.get(name, f'the {name}')} changed"


def _last_keys(home: Home, resolved: Resolved) -> dict[str, KeyParts]:
    """For each kind of work, its key in the last run of this track, or else of this recipe."""
    keys: dict[str, KeyParts] = {}
    for run in earlier_runs(home, resolved):
        keys = RunKeys.of(home, run.id).keys | keys
    return {step: summarized(key) for step, key in keys.items()}


def setting_changed(step: str, key: str, old: Any, new: Any) -> str:
    """In words, with the recipe's own name for the setting where it has one."""
    whose = "the data"
    if own := re.fullmatch(r"data\.sources\.([\w-]+)\.(.+)", key):
        if own[2].partition(".")[0] in NamedSource.model_fields:
            return in_words(key, old, new)
        key, whose = own[2], f"the source {own[1]}"
    if key.startswith("increment."):
        return "train.incremental changed"
    if key in _FILE_KEY_NAMES:
        return f"{_FILE_KEY_NAMES[key].format(whose)} changed"
    if key in _KEY_NAMES:
        return f"{_KEY_NAMES[key]} changed"
    section = "model" if key.startswith("template_options") else _SECTIONS.get(step, "data")
    full = f"{section}.{key}"
    is_key = any(f"{full}.".startswith(f"{known}.") for known in known_keys() if "." in known)
    return in_words(full if is_key else key, old, new)
