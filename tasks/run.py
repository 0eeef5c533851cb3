"""One attempt at one flow run: its settings, its record, and the state in which it ends."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from prefect.exceptions import FailedRun
from prefect.runtime import flow_run
from prefect.states import Completed, Failed, State

from sft_core.errors import Failure
from sft_core.recipe import Request, Resolved, resolve
from sft_core.settings import Recipe
from sft_core.steps import NAMES
from sft_core.store.home import Home
from sft_core.store.outputs import Output, Work
from sft_core.store.runs import RunKeys, RunRecord, StepRecord


class Stop(Exception):
    """The step that `until` names is done."""


class Run:
    def __init__(self, request: Request, until: str | None) -> None:
        self.home, self.request, self.until = Home.default(), request, until
        self.id = str(flow_run.id)
        self.folder = self.home.runs / self.id
        self.outputs: dict[str, Output] = {}
        """The first output of each kind of work."""
        self.record = RunRecord(
            id=self.id, recipe=Path(request.recipe).stem, started=datetime.now(UTC)
        )
        self.step = StepRecord(name="", status="cached")
        """The step under way."""

    @cached_property
    def resolved(self) -> Resolved:
        resolved = resolve(self.request)
        settings = resolved.recipe.model_dump(mode="json")
        self.update(recipe=resolved.recipe.name, line=resolved.line, settings=settings)
        return resolved

    @property
    def recipe(self) -> Recipe:
        return self.resolved.recipe

    @property
    def pins_file(self) -> Path:
        return self.folder / "pins.json"

    def reaches(self, step: str) -> bool:
        return NAMES.index(step) <= NAMES.index(self.until or NAMES[-1])

    def do(self, work: Work) -> Output:
        """Do a piece of the current step's work, unless the store holds it."""
        output = work.do(self.home)
        if self.outputs.setdefault(work.step, output) is output:
            keys = {step: each.manifest.key for step, each in self.outputs.items()}
            RunKeys(keys=keys).save(self.folder / "keys.json")
        if not self.step.output:
            self.note(output=output.folder, figures=output.figures)
        if not output.cached:
            self.note(status="ran")
        return output

    def note(self, **fields: Any) -> None:
        self.step = self.step.but(**fields)

    def update(self, **fields: Any) -> None:
        self.record = self.record.but(**fields)
        self.record.store(self.home)

    @contextmanager
    def recorded(self) -> Iterator[None]:
        """However the block ends, the record says so. A `Failure` becomes the flow's state."""
        self.update()
        try:
            yield
        except Stop:
            pass
        except BaseException as error:
            known = isinstance(error, Failure)
            message = str(error) if known else f"{type(error).__name__}: {error}"
            self._end("failed", getattr(error, "exit_status", 1), message)
            if not known:
                raise
            return
        refused = self.record.gate and not self.record.gate.promoted
        self._end(*(("not-promoted", 3) if refused else ("completed", 0)))

    @property
    def state(self) -> State:
        reason = self.record.gate.reason if self.record.gate else f"Stopped after {self.until}."
        if self.record.state == "failed":
            logging.getLogger("prefect.flow_runs").addFilter(_is_not_our_failure)
            return Failed(message=self.record.error)
        if self.record.state == "not-promoted":
            return Completed(name="NotPromoted", message=reason)
        return Completed(message=reason)

    def _end(self, state: str, exit_status: int, error: str | None = None) -> None:
        done = self.record.steps
        skipped = [StepRecord(name=name, status="skipped") for name in NAMES[len(done) :]]
        self.update(
            state=state,
            exit_status=exit_status,
            error=error,
            ended=datetime.now(UTC),
            steps=(*done, *skipped),
        )


def _is_not_our_failure(record: logging.LogRecord) -> bool:
    """A served run's engine raises the Failed state that we return, and logs its own traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], FailedRun))
