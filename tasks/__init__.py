"""The steps as Prefect tasks. `tasks.balance(run, inputs)` runs the step of that name.

Each is declared in `sft_core/pipeline/steps/NAME.py`. Calling it goes to `Run.perform` (run.py),
which has `run_as_task` (step_task.py) call the step's function. That hands its `Work` to `run.do`.
"""

from typing import Any

from sft_core.config.steps import ALL_STEPS
from sft_core.pipeline.step import Step, built_in_step


def __getattr__(name: str) -> Step[..., Any]:
    if name not in ("pin", *ALL_STEPS):
        raise AttributeError(f"There is no step {name!r}. The steps are {ALL_STEPS}.")
    return built_in_step(name)
