"""What makes a function a step: its Prefect task, retries, states, log and place in the record.

The store is the only cache. A task whose work was all found there ends in a state named `Cached`,
so the UI cannot call cached what has been deleted, and a lost Prefect database loses no work.
"""

import logging
import time
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import TaskRun
from prefect.states import Completed, Failed, State

from sft_core.base.errors import BadInput, Failure, Transient, Unavailable, explained
from sft_core.operations.progress import showing_progress
from sft_core.remote import policy
from sft_core.store.long_lists import LONG
from sft_core.store.outputs import Figures
from sft_core.store.runs import StepRecord
from tasks.run import Run, Stop

log = logging.getLogger("sft_core.pipeline.works")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Step = Callable[Concatenate[Run, Arguments], Result]

NETWORK = policy.pauses()
WORKER = (5, 30)

_STATE_NAMES = {"ran": "Completed", "cached": "Cached", "skipped": "Skipped"}


def step(
    retry_after: Sequence[float] = (2,),
) -> Callable[[Step[Arguments, Result]], Step[Arguments, Result]]:
    """Only a `Transient` fault is retried, after each of these numbers of seconds in turn. In any
    step, a remote host that is `Unavailable` gets the rest of the pauses of `NETWORK` too."""
    pauses = [*retry_after, *NETWORK[len(retry_after) :]]

    def is_retryable(_task: object, task_run: TaskRun, state: State) -> bool:
        kind = Transient if task_run.run_count <= len(retry_after) else Unavailable
        return isinstance(state.data, kind)

    def decorate(function: Step[Arguments, Result]) -> Step[Arguments, Result]:
        name = function.__name__
        results: dict[Run, Any] = {}

        @task(
            name=name,
            task_run_name=name,
            retries=len(pauses),
            retry_delay_seconds=pauses,
            retry_condition_fn=is_retryable,
            cache_policy=NO_CACHE,
            persist_result=False,
        )
        @wraps(function)
        def attempt(run: Run, *args: Any, **kwargs: Any) -> State:
            results.pop(run, None)
            try:
                with showing_progress(run.home, run.id):
                    result = results[run] = function(run, *args, **kwargs)
            except (Failure, OSError) as error:
                if not isinstance(failure := explained(error), Failure):
                    raise
                level = logging.WARNING if isinstance(failure, Transient) else logging.ERROR
                log.log(level, "%s", failure)
                results[run] = failure
                # A state, since Prefect would print a traceback for an exception.
                return Failed(message=str(failure), data=failure)
            return Completed(name=_STATE_NAMES[_record_of(run, name).status], data=result)

        @wraps(function)
        def call(run: Run, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if run.refusal:
                raise run.refusal
            run.done, run.notes, started = [], {}, time.monotonic()
            run.update(step=name)
            state = attempt(run, *args, **kwargs, return_state=True)
            result: Any = (
                results.pop(run) if run in results else state.result(raise_on_failure=False)
            )
            done = _record_of(run, name).but(seconds=round(time.monotonic() - started, 2))
            done = done.but(status="failed") if state.is_failed() else done
            run.update(step=None, steps=(*run.record.steps, *([done] if name != "pin" else [])))
            if isinstance(result, BadInput) and "train" not in [s.name for s in run.record.steps]:
                run.pins_file.unlink(missing_ok=True)  # A retry should see the mended data.
            if state.is_failed():
                raise result
            log.info("%s: %s (%.1f s)", name, done.status, done.seconds)
            if name == run.until:
                raise Stop
            return result

        return call

    return decorate


def _summarized(figures: Figures) -> Figures:
    """Records are kept for good. The step's manifest lists every file."""
    if not isinstance(files := figures.get("files"), list) or len(files) <= LONG:
        return figures
    return figures | {"files": files[:LONG], "more_files": len(files) - LONG}


def _record_of(run: Run, name: str) -> StepRecord:
    """A step is cached if it asked for work, and found all of it in the store."""
    cached = run.done and all(output.cached for output in run.done)
    record = StepRecord(name=name, status="cached" if cached else "ran")
    if run.done:
        record = record.but(output=run.done[0].folder, figures=_summarized(run.done[0].figures))
    return record.but(**run.notes)
