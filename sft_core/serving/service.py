"""`ModelService`: a model that stays on its devices, and can give way to the next champion."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from typing import TYPE_CHECKING, Literal, NamedTuple

from pydantic import TypeAdapter

from sft_core.base.errors import BadInput, Failure, excerpt
from sft_core.config.settings import TrainSettings
from sft_core.config.settings.types import Devices
from sft_core.host.child import ChildDied
from sft_core.host.devices import reserved
from sft_core.host.hardware import gpus
from sft_core.host.watchdog import LOADING_MINUTES
from sft_core.inference.replicas import ModelJob, Replica, Replicas
from sft_core.model.spec import ModelSpec
from sft_core.objectives import objective_of
from sft_core.serving.batching import Batcher, Order, Pace
from sft_core.serving.locate import Fingerprint, Located, Locator
from sft_core.serving.queries import (
    Answers,
    Asked,
    PredictorSpec,
    Query,
    QueryReader,
    answering_recipe,
    bisect_failures,
)
from sft_core.serving.rewards import Rewarder
from sft_core.store.trust import scoring_settings
from sft_core.trust.findings import junk_warning

if TYPE_CHECKING:
    from sft_core.inference.engine import Engine
    from sft_core.serving.predictor import Predictor

log = logging.getLogger(__name__)

# About eight passes through the model, at four characters to a token.
_ON_A_GPU, _ON_A_CPU = Pace(rows=1024, characters=1 << 19), Pace(rows=128, characters=1 << 16)
_QUIET_SECONDS, _LONGEST_SECONDS = 0.01, 0.1
_SECONDS_BETWEEN_STARTS = 3
_OTHER_SCORES = (
    "%s was calibrated under another validation.aggregate, votes or critique_tokens, so it gives "
    "no `calibrated` or `accept`. A run with these settings calibrates it again."
)

Use = Literal["command", "library", "server"]
"""Who holds the model. A command takes its turn on the devices, as a run does. A server does so for
GPUs alone, or no night could train on a CPU host. A library call uses the caller's devices."""


@dataclass(frozen=True)
class Served:
    """One model, and the ways of putting rows to it."""

    located: Located
    load: PredictorSpec
    files: Fingerprint
    reader: QueryReader

    @property
    def tag(self) -> str:
        return self.located.tag

    @cached_property
    def rewarder(self) -> Rewarder:
        return Rewarder(self.located, self.reader.source)


class ModelService(ExitStack):
    """After `load`, any thread may `submit`, but not during `follow`."""

    def __init__(
        self,
        locator: Locator,
        use: Use,
        devices: Sequence[int] | None = None,
        on_batch: Callable[[Answers], None] | None = None,
    ) -> None:
        super().__init__()
        self._locator, self._use, self._devices, self._on_batch = locator, use, devices, on_batch
        self._version, self._process = locator.version(), os.getpid()
        self.behind: str | None = None
        """Why the current champion is not the model that is loaded, if it is not."""
        self.fault: str | None = None
        """Why no model works, if none does."""
        self._failed = 0.0
        self._listeners: dict[int, Callable[[str], object]] = {}
        self._streams = count()
        self._files = self.enter_context(ExitStack())
        with ExitStack() as files:
            self.served = self._served(files.enter_context(locator.open()))
            self._files.enter_context(files.pop_all())

    def load(self, max_replicas: int | None = None) -> None:
        """Until this is called, the model is only found: it takes no device."""
        is_modest = self._use == "library" and self._devices is None
        self._max_replicas = 1 if is_modest else max_replicas
        runtime = self.served.load.spec.runtime
        [node] = runtime.nodes
        if self._use == "command" or (self._use == "server" and runtime.cuda):
            [node] = self.enter_context(
                reserved(runtime.home, [node], for_server=self._use == "server")
            )
        if self._use == "server" and runtime.cuda:
            log.info("Until this server stops, no run can use the GPUs %s", list(node.slots))
        self._node, self._replicas = node, self.enter_context(Replicas(node))
        self._batcher = self._start(self.served)
        self.callback(lambda: self._batcher.close())

    @property
    def replicas(self) -> int:
        return len(self._replicas.members)

    def submit(self, rows: Sequence[Asked]) -> Order:
        if os.getpid() != self._process:
            raise Failure("This model was loaded before the process forked. Load it afterwards.")
        return self._batcher.submit(rows)

    @contextmanager
    def listening(self, on_text: Callable[[str], object]) -> Iterator[int]:
        """Yields a `stream` for a query. As its response grows, another thread calls `on_text` with
        all of it so far. After the block, the model stops writing it."""
        self._listeners[stream := next(self._streams)] = on_text
        try:
            yield stream
        finally:
            del self._listeners[stream]

    def beside(self, other: Locator) -> tuple["ModelService", Served]:
        """A second model for as long as this one is loaded, and the service to `switch_to` it. On
        the same base weights that is this service, and else one on the last of its devices."""
        with ExitStack() as files:
            served = self._served(files.enter_context(other.open()))
            if served.load.spec.load_key == self.served.load.spec.load_key:
                self.enter_context(files.pop_all())
                return self, served
        devices = self._node.slots[-1:] if served.load.spec.runtime.cuda else None
        second = self.enter_context(ModelService(other, "library", devices))
        second.load()
        return second, second.served

    def switch_to(self, served: Served) -> None:
        if served is not self.served:
            self._restart(served)
            if self.fault:
                raise Failure(self.fault)
            self.served = served

    def follow(self) -> None:
        """If another model has become the champion, finish the rows in hand, and load it. If it
        does not load, the model in use stays until the champion changes again. Raises if there is
        no working model."""
        if self.fault and time.monotonic() - self._failed > _SECONDS_BETWEEN_STARTS:
            self._version = None  # The champion may have failed for the same passing reason.
            self._restart(self.served)
        if (version := self._locator.version()) != self._version:
            self._version, self.behind = version, None
            try:
                self._take_champion()
            except (Failure, OSError) as error:
                self.behind = str(error)
                log.warning("The champion does not load, so %s stays: %s", self.served.tag, error)
                if self.fault:
                    self._restart(self.served)
        if self.fault:
            raise Failure(self.fault)

    def _take_champion(self) -> None:
        with ExitStack() as files:
            served = self._served(files.enter_context(self._locator.open()))
            is_same_model = served.tag == self.served.tag
            if is_same_model and served.load.calibration == self.served.load.calibration:
                return
            how = "calibrated again" if is_same_model else f"in place of {self.served.tag}"
            self.switch_to(served)
            log.info("Now serving %s, %s", served.tag, how)
            self._files.close()
            self._files.enter_context(files.pop_all())

    def _restart(self, served: Served) -> None:
        self._batcher.drain()
        self._batcher.close()
        try:
            self._batcher, self.fault = self._start(served), None
        except (Failure, OSError) as error:
            self.fault, self._failed = str(error), time.monotonic()

    def _served(self, located: Located) -> Served:
        model, recipe = located.model, answering_recipe(located.model, located.now)
        recipe = recipe.but(train=self._with_devices(recipe.train))
        spec = ModelSpec.of(located.home, recipe, model)
        # A command has its devices to itself, and a CPU's memory cannot be held.
        reserves = spec.runtime.cuda and self._use != "command"
        prompts = objective_of(model).ready_made(model.form, model.recipe.data)
        held_out = self._locator.held_out(model) if prompts and not prompts.frame else []
        longest, calibration = located.now.data.max_length, model.calibration
        if model.trust and model.trust.scoring != scoring_settings(recipe.validation):
            log.warning(_OTHER_SCORES, located.tag)
            calibration = None
        load = PredictorSpec(spec, recipe, model.form, held_out, longest, reserves, calibration)
        files = Fingerprint(located.tag, spec)
        return Served(located, load, files, QueryReader(recipe, model.form))

    def _with_devices(self, train: TrainSettings) -> TrainSettings:
        devices, rank = self._devices, os.environ.get("LOCAL_RANK")
        if self._use == "library" and devices is None and rank and gpus():
            devices = [gpus()[int(rank) % len(gpus())].index]  # Each rank keeps to its own.
        if devices is not None:
            return train.but(devices=_checked(devices), processes=None)
        return train.but(processes=None) if self._use == "library" else train

    def _start(self, served: Served) -> Batcher:
        if self._use != "command" and (warning := junk_warning(served.located.model.trust)):
            log.warning("%s: %s", served.tag, warning)
        job = _StartPredictor(model=served.load.spec, load=served.load)
        try:
            with _unchanged(served.files):
                self._replicas.run(job, self._max_replicas)
        except Failure:
            self._replicas.close()
            raise
        pace = _ON_A_GPU if served.load.spec.runtime.cuda else _ON_A_CPU
        if self._use == "server":
            pace = pace._replace(quiet_seconds=_QUIET_SECONDS, longest_seconds=_LONGEST_SECONDS)
        members = self._replicas.members
        replicas = [_RestartingReplica(each, job, served.files, self._pass_on) for each in members]
        return Batcher([partial(self._answer, each) for each in replicas], pace)

    def _pass_on(self, texts: dict[int, str]) -> set[int]:
        """Returns the streams to which nobody listens any more."""
        listeners = {stream: self._listeners.get(stream) for stream in texts}
        for stream, listener in listeners.items():
            if listener:
                listener(texts[stream])
        return {stream for stream, listener in listeners.items() if not listener}

    def _answer(self, replica: "_RestartingReplica", batch: list[Query]) -> Answers:
        try:
            answers = replica.answer(batch)
        except Failure as failure:
            self.fault, self._failed = str(failure), time.monotonic()
            raise
        if self._on_batch:
            self._on_batch(answers)
        return answers


class _StartPredictor(ModelJob):
    """Runs in a replica, and leaves a `Predictor` with its engine."""

    load: PredictorSpec

    @property
    def stall_minutes(self) -> float | None:
        minutes = self.model.runtime.stall_minutes
        return minutes and max(minutes, LOADING_MINUTES)

    def run(self, engine: "Engine") -> None:
        from sft_core.serving.predictor import Predictor  # It imports torch.

        engine.prepared = Predictor(engine, self.load)


class _AnswerBatch(NamedTuple):
    """Runs in a replica, and calls `Predictor.answer` there."""

    batch: Sequence[Query]

    def run(self, engine: "Engine") -> Answers:
        predictor: Predictor = engine.prepared
        return predictor.answer(self.batch)


class _RestartingReplica:
    """A replica that answers queries. If its process dies, a new one loads the model again."""

    def __init__(
        self,
        replica: Replica,
        start: _StartPredictor,
        files: Fingerprint,
        on_texts: Callable[[dict[int, str]], set[int]],
    ) -> None:
        self._replica, self._start, self._files, self._on_texts = replica, start, files, on_texts

    def answer(self, batch: Sequence[Query]) -> Answers:
        """A row fails if the process dies on it alone, twice."""
        answers = bisect_failures(self._answer_or_retry, batch, ChildDied)
        self._files.check(is_running=True)
        return answers

    def _answer_or_retry(self, batch: Sequence[Query]) -> Answers:
        try:
            return self._answer(batch)
        except ChildDied:
            if len(batch) > 1:
                raise
        return self._answer(batch)

    def _answer(self, batch: Sequence[Query]) -> Answers:
        if not self._replica.is_running:
            self._restart()
        minutes = self._start.model.runtime.stall_minutes
        try:
            return self._replica.run(_AnswerBatch(batch), minutes, self._on_texts)
        except ChildDied as death:
            if not self._replica.is_closed:
                log.warning("%s\nIt is started again.", death)
            raise

    def _restart(self) -> None:
        try:
            with _unchanged(self._files):
                self._replica.run(self._replica.loading(self._start), self._start.stall_minutes)
        except Failure as failure:  # No row is to blame for this, so it must not be a `ChildDied`.
            self._replica.stop()
            raise Failure(str(failure)) from None


@contextmanager
def _unchanged(files: Fingerprint) -> Iterator[None]:
    """Around a load. If that fails, a changed file is the better reason."""
    try:
        yield
    finally:
        files.check(is_running=False)


def _checked(devices: object) -> tuple[int, ...]:
    try:
        return TypeAdapter(Devices).validate_python(devices)
    except ValueError:
        raise BadInput(f"devices should be the numbers of GPUs, not {excerpt(devices)}.") from None
