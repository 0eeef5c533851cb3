"""What makes a function a step: its Prefect task, retries, states, log and place in the record.

The store is the only cache. A task whose work was all found there ends in a state named `Cached`,
so the UI cannot call cached what has been deleted, and a lost Prefect database loses no work.
"""

import errno
import logging
import time
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed, Failed, State

from sft_core.errors import BadInput, Failure, Transient
from sft_core.steps import NAMES
from sft_core.store.runs import StepRecord
from tasks.reporting import reporting_to_prefect
from tasks.run import Run, Stop

log = logging.getLogger("sft_core.steps")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Step = Callable[Concatenate[Run, Arguments], Result]

NETWORK = (2, 10, 30, 120)
WORKER = (5, 30)

_STATE_NAMES = {"ran": "Completed", "cached": "Cached", "skipped": "Skipped"}


def step(
    retry_after: Sequence[int] = (2,),
) -> Callable[[Step[Arguments, Result]], Step[Arguments, Result]]:
    """Only a `Transient` fault is retried, after each of these numbers of seconds in turn."""

    def decorate(function: Step[Arguments, Result]) -> Step[Arguments, Result]:
        name = function.__name__
        results: dict[Run, Any] = {}

        @task(
            name=name,
            task_run_name=name,
            retries=len(retry_after),
            retry_delay_seconds=list(retry_after),
            retry_condition_fn=lambda _task, _run, state: isinstance(state.data, Transient),
            cache_policy=NO_CACHE,
            persist_result=False,
        )
        @wraps(function)
        def attempt(run: Run, *args: Any, **kwargs: Any) -> State:
            started = time.monotonic()
            with reporting_to_prefect():
                try:
                    result = results[run] = _explained(function, run, *args, **kwargs)
                except Failure as failure:
                    log.log(
                        logging.WARNING if isinstance(failure, Transient) else logging.ERROR,
                        "%s",
                        failure,
                    )
                    results[run] = failure
                    # A state, since Prefect would print a traceback for an exception.
                    return Failed(message=str(failure), data=failure)
                log.info("%s: %s (%.1f s)", name, run.step.status, time.monotonic() - started)
            return Completed(name=_STATE_NAMES[run.step.status], data=result)

        @wraps(function)
        def call(run: Run, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            run.step, started = StepRecord(name=name, status="cached"), time.monotonic()
            state = attempt(run, *args, **kwargs, return_state=True)
            result: Any = (
                results.pop(run) if run in results else state.result(raise_on_failure=False)
            )
            if state.is_failed():
                run.note(status="failed")
            run.note(seconds=round(time.monotonic() - started, 2))
            if name in NAMES:
                run.update(steps=(*run.record.steps, run.step))
            if isinstance(result, BadInput) and "train" not in [s.name for s in run.record.steps]:
                run.pins_file.unlink(missing_ok=True)  # A retry should see the mended data.
            if state.is_failed():
                raise result
            if name == run.until:
                raise Stop
            return result

        return call

    return decorate


def _explained(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    try:
        return function(*args, **kwargs)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
            raise Failure(f"{error}. Mend that and retry; finished steps are kept.") from None
        raise
