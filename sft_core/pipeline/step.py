"""`Step`: the one declaration of a step, from which runs, the plan and the preview all work."""

from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from importlib import import_module
from pathlib import Path
from typing import Any, Concatenate, Generic, Literal, NamedTuple, ParamSpec, Protocol, TypeVar

from sft_core.config.recipe import Resolved
from sft_core.config.settings import Recipe
from sft_core.config.steps import StepName
from sft_core.remote import policy
from sft_core.reports.sections import Section
from sft_core.store import Home, Output, Work
from sft_core.store.runs import RunRecord

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Hook = TypeVar("Hook", bound=Callable[..., Any])

NETWORK_RETRIES = policy.retry_delays()
WORKER_RETRIES = (5, 30)
"""The seconds before each retry, for a step that calls another host, or that starts a worker."""


Artifact = Literal[
    "sampling", "grading", "samples-report", "data-report", "training", "training-report",
    "validating", "validation-report", "validation-plots", "sweep-report",
]  # fmt: skip


class Done(NamedTuple):
    """A piece of work that a step has asked for, and its output."""

    work: Work
    output: Output


class Context(Protocol):
    """The first argument of a step's work. A run is one, and so is `sft plan`'s planner."""

    home: Home
    latest: dict[str, Output]  # For each kind of work, the first output of the last step to do it.

    @property
    def resolved(self) -> Resolved: ...
    @property
    def recipe(self) -> Recipe: ...
    def reaches(self, step: StepName) -> bool: ...
    def do(self, work: Work, /) -> Output: ...
    def perform(self, step: "Step[..., Any]", /, *arguments: Any) -> Any: ...


class RunContext(Context, Protocol):
    """What only a real run has. `tasks.run.Run` is the one implementation."""

    id: str
    folder: Path
    record: RunRecord
    move: tuple[Path, Path] | None  # The project's old and new folder, if it has moved.
    done: list[Done]  # The work of the current step, in order.
    notes: dict[str, Any]  # What the current step has set with `note`.

    def do_ahead(self, work: Work) -> Output: ...  # Do a later step's work now.
    def claim(self, key: str) -> None: ...  # Keep that output or champion from `sft gc`.
    def note(self, **fields: Any) -> None: ...  # Set fields of the current step's record.
    def update(self, **fields: Any) -> None: ...  # Set fields of the run's record.
    def show(self, key: Artifact, description: str, report: Sequence[Section] = ()) -> None: ...


class Step(Generic[Arguments, Result]):
    """A declared step. Calling it in a flow runs it as a Prefect task."""

    def __init__(
        self,
        work: Callable[Concatenate[Any, Arguments], Result],
        needs: Sequence[str],
        retry_after: Sequence[float],
    ) -> None:
        update_wrapper(self, work)
        self.name, self.work, self.needs, self.retry_after = work.__name__, work, needs, retry_after
        self.check: Callable[..., None] | None = None
        self.plan: Callable[..., Any] = work
        self.preview: Callable[..., Any] | None = None
        self.only_if: Callable[[Recipe], bool] | None = None

    def __call__(
        self, run: Context, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        return run.perform(self, *args, **kwargs)

    def is_part_of(self, run: Context) -> bool:
        """A step that a run has no use for is left out, and passes its first argument on."""
        return not self.only_if or self.only_if(run.recipe)

    def applies(self, only_if: Hook) -> Hook:
        """Declares `only_if(recipe)`, which says whether a run has this step at all."""
        self.only_if = only_if
        return only_if

    def checks(self, check: Hook) -> Hook:
        """Declares `check(run, result, *arguments)`, which warns, reports or raises. Every run
        calls it after the work, even if that was cached. `sft plan` does not."""
        self.check = check
        return check

    def plans(self, plan: Hook) -> Hook:
        """Declares `plan(planner, *arguments)`, which `sft plan` calls in place of the work. Only
        a step that does more than ask for cached work needs one."""
        self.plan = plan
        return plan

    def previews(self, preview: Hook) -> Hook:
        """Declares `preview(recipe, tokenizer, rows)`, which does the step's work on a stream of
        rows and stores nothing. `sft preview` chains these."""
        self.preview = preview
        return preview


def step(
    retry_after: Sequence[float] = (2,), *, needs: Sequence[str] = ()
) -> Callable[[Callable[Concatenate[Any, Arguments], Result]], Step[Arguments, Result]]:
    """Declares a function of a run as a step, under the function's name.

    `needs` names the steps whose results it takes, in the order of its arguments. A transient
    fault, such as a crashed worker, is retried after each of the seconds in `retry_after`.
    """
    return partial(Step, needs=needs, retry_after=retry_after)


def built_in_step(name: str) -> Step[..., Any]:
    """The built-in step of that name."""
    return getattr(import_module(f"sft_core.pipeline.steps.{name}"), name)
