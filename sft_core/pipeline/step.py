"""`Step`: the one declaration of a step, from which runs, the plan and the preview all work."""

from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from importlib import import_module
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from sft_core.remote import policy

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Hook = TypeVar("Hook", bound=Callable[..., Any])

NETWORK = policy.pauses()
WORKER = (5, 30)
"""The seconds before each retry, for a step that calls another host, or that starts a worker."""


class Step(Generic[Arguments, Result]):
    """Calling it in a flow runs it as a Prefect task."""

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

    def __call__(self, run: Any, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return run.perform(self, *args, **kwargs)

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
        rows and stores nothing. `sft preview` and `sft predict` chain these."""
        self.preview = preview
        return preview


def step(
    retry_after: Sequence[float] = (2,), *, needs: Sequence[str] = ()
) -> Callable[[Callable[Concatenate[Any, Arguments], Result]], Step[Arguments, Result]]:
    """Declares a function of a run as a step, under the function's name.

    `needs` names the steps whose results it takes, in the order of its arguments. A fault that may
    pass, such as a crashed worker, is retried after each of the seconds in `retry_after`.
    """
    return partial(Step, needs=needs, retry_after=retry_after)


def declared(name: str) -> Step[..., Any]:
    """The built-in step of that name."""
    return getattr(import_module(f"sft_core.pipeline.steps.{name}"), name)
