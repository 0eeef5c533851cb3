"""Runs one step as a Prefect task, with its retries and its final state.

Prefect's cache is off: the store (sft's cache of step outputs) is the only one. So the UI shows
`Cached` only if the outputs really exist, and losing Prefect's database loses no work.
"""

import logging
import time
from functools import wraps
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import TaskRun
from prefect.states import Completed, Failed, State

from sft_core.base.errors import Failure, Transient, Unavailable, explained
from sft_core.operations.progress import showing_progress
from sft_core.pipeline.pins import LONG_LIST
from sft_core.pipeline.step import NETWORK_RETRIES, RunContext, Step
from sft_core.store import Figures
from sft_core.store.runs import StepRecord

log = logging.getLogger("sft_core.steps")

_STATE_NAMES = {"ran": "Completed", "cached": "Cached", "skipped": "Skipped"}


def run_as_task(
    run: RunContext, step: Step[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[StepRecord, Any]:
    """Returns the step's entry for the run record, and its result or, if it failed, its error."""
    run.done, run.notes, started = [], {}, time.monotonic()
    state, result = _with_retries(run, step, *args, **kwargs)
    entry = _record_of(run, step.name).but(seconds=round(time.monotonic() - started, 2))
    return entry.but(status="failed") if state.is_failed() else entry, result


def _with_retries(
    run: RunContext, step: Step[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[State, Any]:
    """Run the step, and return the task's final state with the step's result or exception.

    Only a `Transient` error is retried. If a remote host is `Unavailable`, any step gets as many
    retries as `NETWORK_RETRIES` has, even if the step itself asks for fewer.
    """
    delays = [*step.retry_after, *NETWORK_RETRIES[len(step.retry_after) :]]
    results: list[Any] = []

    def is_retryable(_task: object, task_run: TaskRun, state: State) -> bool:
        kind = Transient if task_run.run_count <= len(step.retry_after) else Unavailable
        return isinstance(state.data, kind)

    @task(
        name=step.name,
        task_run_name=step.name,
        retries=len(delays),
        retry_delay_seconds=delays,
        retry_condition_fn=is_retryable,
        cache_policy=NO_CACHE,
        persist_result=False,
    )
    @wraps(step.work)
    def attempt(run: RunContext, *args: Any, **kwargs: Any) -> State:
        results.clear()
        try:
            with showing_progress(run.home, run.id):
                result = step.work(run, *args, **kwargs)
                if step.check:
                    step.check(run, result, *args, **kwargs)
        except (Failure, OSError) as error:
            if not isinstance(failure := explained(error), Failure):
                raise
            level = logging.WARNING if isinstance(failure, Transient) else logging.ERROR
            log.log(level, "%s", failure)
            results.append(failure)
            # Returned and not raised, since Prefect would print a traceback for an exception.
            return Failed(message=str(failure), data=failure)
        results.append(result)
        return Completed(name=_STATE_NAMES[_record_of(run, step.name).status], data=result)

    state = attempt(run, *args, **kwargs, return_state=True)
    return state, results[0] if results else state.result(raise_on_failure=False)


def _summarized(figures: Figures) -> Figures:
    """Shorten a long list of files, as records are kept forever. The manifest lists them all."""
    if not isinstance(files := figures.get("files"), list) or len(files) <= LONG_LIST:
        return figures
    return figures | {"files": files[:LONG_LIST], "more_files": len(files) - LONG_LIST}


def _record_of(run: RunContext, name: str) -> StepRecord:
    """The step's record. It counts as cached if it asked for work and the store had all of it."""
    outputs = [each.output for each in run.done]
    cached = outputs and all(each.cached for each in outputs)
    record = StepRecord(name=name, status="cached" if cached else "ran")
    if outputs:
        record = record.but(output=outputs[0].folder, figures=_summarized(outputs[0].figures))
    return record.but(**run.notes)
