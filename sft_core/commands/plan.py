"""`sft plan`: what a run would do and why, and the memory that it would take. It stores nothing."""

from sft_core.base.frozen import Frozen
from sft_core.config.recipe import Resolved
from sft_core.config.steps import STEPS
from sft_core.memory.forecast import Forecast
from sft_core.pipeline.planner import PlannedStep, Planner
from sft_core.store import NOTHING, Home
from sft_core.training.memory_plan import planned_memory


class Plan(Frozen):
    recipe: str
    steps: tuple[PlannedStep, ...]
    memory: Forecast | None
    """None where training is cached, or the model cannot be built without its weights."""


def plan(home: Home, resolved: Resolved) -> Plan:
    planner, memory = Planner(home, resolved), None
    results = {name: planner[name] for name in STEPS}
    if not planner.steps["train"].cached:
        rows = None if results["tokenize"] is NOTHING else results["tokenize"].folder / "train"
        memory = planned_memory(home, resolved.recipe, planner["pin"].model, rows)
    return Plan(recipe=resolved.recipe.name, steps=tuple(planner.steps.values()), memory=memory)
