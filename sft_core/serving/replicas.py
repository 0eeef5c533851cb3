"""Copies of one model, each in a process on its own devices. One that dies is started again."""

import logging
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from sft_core.base.errors import Failure
from sft_core.host.child import Child, ChildDied
from sft_core.host.devices import Node
from sft_core.host.hardware import threads_for, visible_gpus_env
from sft_core.host.processes import scratch_folder
from sft_core.host.workers import LOADING_MINUTES
from sft_core.inference.placement import SPREAD_OUT, place
from sft_core.model.spec import DeviceMap, ModelSpec
from sft_core.serving.locate import Fingerprint
from sft_core.serving.queries import Answers, Load, Query, bisect_failures
from sft_core.store import Home

log = logging.getLogger(__name__)

_PREDICTOR = "sft_core.serving.predictor:PREDICTOR"


class Replica:
    def __init__(self, environment: dict[str, str], device_map: DeviceMap | None) -> None:
        self._environment, self._device_map = environment, device_map
        self._child: Child | None = None
        self._is_closed, self._lock = False, threading.Lock()

    def start_loading(self, load: Load, files: Fingerprint) -> None:
        self._load, self._files = load, files
        with self._lock:
            if self._is_closed:
                raise Failure("The model has been closed.")
            self._child = child = self._child or Child(self._environment)
        child.send(f"{_PREDICTOR}.use", load, self._device_map)

    def finish_loading(self) -> None:
        assert self._child
        minutes = self._load.spec.runtime.stall_minutes
        try:
            self._child.result(minutes and max(minutes, LOADING_MINUTES))
        finally:  # A changed file is the better reason for a failure too.
            self._files.check(is_running=False)

    def answer(self, batch: Sequence[Query]) -> Answers:
        """A row fails if the process dies on it alone, twice."""
        answers = bisect_failures(self._answer_or_retry, batch, ChildDied)
        self._files.check(is_running=True)
        return answers

    def close(self) -> None:
        self._is_closed = True
        self._stop()

    def _answer_or_retry(self, batch: Sequence[Query]) -> Answers:
        try:
            return self._answer(batch)
        except ChildDied:
            if len(batch) > 1:
                raise
        return self._answer(batch)

    def _answer(self, batch: Sequence[Query]) -> Answers:
        child = self._child or self._restart()
        try:
            child.send(f"{_PREDICTOR}.answer", batch)
            return child.result(self._load.spec.runtime.stall_minutes)
        except ChildDied as death:
            self._stop()
            if not self._is_closed:
                log.warning("%s\nIt is started again.", death)
            raise

    def _restart(self) -> Child:
        try:
            self.start_loading(self._load, self._files)
            self.finish_loading()
        except Failure as failure:  # No row is to blame for this, so it must not be a `ChildDied`.
            self._stop()
            raise Failure(str(failure)) from None
        assert self._child
        return self._child

    def _stop(self) -> None:
        with self._lock:
            if child := self._child:
                self._child = None
                child.close()


class Replicas(ExitStack):
    """As many as the node's devices hold, up to `most`."""

    def __init__(self, node: Node, most: int | None) -> None:
        super().__init__()
        self._node, self._most = node, most
        self._load_key: object = None
        self.members: list[Replica] = []

    def use(self, load: Load, files: Fingerprint) -> None:
        """Another adapter takes the place of the last. Other weights get new processes, since only
        the end of a process surely frees a GPU's memory. After a failure, nothing is loaded."""
        try:
            if not self.members or load.spec.load_key != self._load_key:
                self._make_members(load.spec)
            for replica in self.members:
                replica.start_loading(load, files)
            for replica in self.members:
                replica.finish_loading()
        except BaseException:
            self.close()
            raise

    def _make_members(self, spec: ModelSpec) -> None:
        self.close()
        self.callback(self.members.clear)
        self._load_key = spec.load_key
        each, device_map = place(spec, self._node.processes)
        if device_map:
            log.info(SPREAD_OUT)
            device_map = device_map.but(folder=self._offload_folder(spec.runtime.home))
        count = min(self._node.processes // each, self._most or self._node.processes)
        for index in range(count):
            slots = list(self._node.slots[index * each :][:each]) if spec.runtime.cuda else []
            self.members.append(Replica(threads_for(count) | visible_gpus_env(slots), device_map))
            self.callback(self.members[-1].close)

    def _offload_folder(self, home: Home) -> Path:
        """Not in /tmp, which may be in memory. If we are killed, `sft gc` deletes it."""
        (work := home.work("")).mkdir(parents=True, exist_ok=True)
        folder = self.enter_context(scratch_folder(work))
        self.enter_context(home.lock(folder.name))
        return folder
