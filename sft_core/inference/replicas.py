"""`Replicas`: copies of one model, each an `Engine` in a child process on devices of its own.

Sampling, validation, the check before an upload and a served model all send their jobs here. A job
says itself what an engine is to do, so any layer can define one. This module needs no torch.
"""

import json
import logging
import math
import threading
from abc import abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from safetensors import safe_open

from sft_core.base.errors import Failure
from sft_core.base.frozen import Frozen
from sft_core.host.child import Child, ChildDied, results_of
from sft_core.host.devices import Node, reserved
from sft_core.host.hardware import host_memory, threads_for, visible_gpus_env
from sft_core.host.processes import scratch_folder
from sft_core.model.spec import DeviceMap, ModelSpec, bytes_of_weights
from sft_core.store import Home

if TYPE_CHECKING:
    from sft_core.inference.engine import Engine

log = logging.getLogger(__name__)

# The rest of a device is for activations and for the keys and values of generation.
_FOR_WEIGHTS = 0.8
# Of the CPU's memory, for the weights that the GPUs cannot hold.
_FOR_OFFLOAD = 0.6


class EngineJob(Protocol):
    """Something for an engine to do. It is pickled to a replica's process, and its result back."""

    def run(self, engine: "Engine") -> Any: ...


class ModelJob(Frozen):
    """The base of a job that names its model. When `run` is called, the engine has that loaded."""

    model: ModelSpec
    work: Path | None = None
    """A step's folder that outlasts a failed attempt, for partial results, progress and logs."""
    is_export: bool = False
    """Load it as transformers and PEFT alone would, and fail if a weight is missing or unused."""
    replica: int = 0
    replicas: int = 1
    """Which share of the job to do, and of how many. `Replicas.run` fills these in."""

    @property
    def stall_minutes(self) -> float | None:
        return self.model.runtime.stall_minutes

    @abstractmethod
    def run(self, engine: "Engine") -> Any: ...


class Replicas(ExitStack):
    """Starts its processes for the first job, and keeps them until it is closed or a job fails.

    Jobs for one base model share those processes, whatever their adapters. Other weights get new
    ones, since only the end of a process surely frees a GPU's memory.
    """

    def __init__(self, node: Node | None = None) -> None:
        """`node` has devices that the caller may use as it likes. Without it, the replicas wait
        their turn for the run's devices, and hold them for as long as the processes live."""
        super().__init__()
        self._node = node
        self.members: list[Replica] = []

    def run(self, job: ModelJob, max_replicas: int | None = None) -> list[Any]:
        """Have each replica load the job's model and do its share. Returns their results."""
        try:
            if not self._can_take(job.model, max_replicas):
                self._make_members(job.model, max_replicas)
            members = self.members[:max_replicas]
            children = [member.started() for member in members]  # So that they start side by side.
            for index, member in enumerate(members):
                member.send(member.loading(job.but(replica=index, replicas=len(members))))
            return results_of(children, job.stall_minutes, job.work)
        except BaseException:
            self.close()
            raise

    def _can_take(self, model: ModelSpec, max_replicas: int | None) -> bool:
        if not self.members or model.load_key != self._load_key:
            return False
        return len(self.members) >= min(self._capacity, max_replicas or self._capacity)

    def _make_members(self, model: ModelSpec, max_replicas: int | None) -> None:
        self.close()
        self.callback(self.members.clear)
        runtime, node = model.runtime, self._node or model.runtime.nodes[0]
        each, device_map = _place(model, node.processes)
        self._load_key, self._capacity = model.load_key, node.processes // each
        count = min(self._capacity, max_replicas or self._capacity)
        if device_map:
            log.info(
                "The model does not fit on one device, so it is spread over GPUs, RAM and disk"
            )
        if not self._node:
            [node] = self.enter_context(reserved(runtime.home, [node.but(processes=count * each)]))
        device_map = device_map and device_map.but(folder=self._offload_folder(runtime.home))
        for index in range(count):
            slots = list(node.slots[index * each :][:each]) if runtime.cuda else []
            self.members.append(Replica(threads_for(count) | visible_gpus_env(slots), device_map))
            self.callback(self.members[-1].close)

    def _offload_folder(self, home: Home) -> Path:
        """Not in /tmp, which may be in memory. If we are killed, `sft gc` deletes it."""
        (work := home.work("")).mkdir(parents=True, exist_ok=True)
        folder = self.enter_context(scratch_folder(work))
        self.enter_context(home.lock(folder.name))
        return folder


class Replica:
    """One copy of the model. For one thread at a time, though any may close it."""

    def __init__(self, environment: dict[str, str], device_map: DeviceMap | None) -> None:
        self._environment, self._device_map = environment, device_map
        self._child: Child | None = None
        self._lock = threading.Lock()
        self.is_closed = False

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def run(
        self,
        job: EngineJob,
        stall_minutes: float | None,
        answers: Callable[[Any], Any] | None = None,
    ) -> Any:
        """After `ChildDied`, the next job gets a new process, and so has to be a `loading` one.
        `answers` is as in `Child`."""
        try:
            self.started().answers = answers
            return self.send(job).result(stall_minutes)
        except ChildDied:
            self.stop()
            raise

    def loading(self, job: ModelJob) -> EngineJob:
        """The job, preceded by loading its model on this replica's devices."""
        return _LoadAndRun(job, self._device_map)

    def send(self, job: EngineJob) -> Child:
        (child := self.started()).send(f"{__name__}:run_in_child", job)
        return child

    def started(self) -> Child:
        with self._lock:
            if self.is_closed:
                raise Failure("The model has been closed.")
            self._child = self._child or Child(self._environment, name="sft-replica")
            return self._child

    def stop(self) -> None:
        with self._lock:
            if child := self._child:
                self._child = None
                child.close()

    def close(self) -> None:
        self.is_closed = True
        self.stop()


class _LoadAndRun(NamedTuple):
    job: ModelJob
    device_map: DeviceMap | None

    def run(self, engine: "Engine") -> Any:
        if self.job.model.gguf:
            # Not in the caller of `sft.load`, as importing httpx draws a random number.
            from sft_core.inference.llama_server import LlamaServer

            with LlamaServer(self.job.model) as server:
                return self.job.run(cast("Engine", server))
        engine.use(self.job.model, self.device_map, self.job.is_export)
        return self.job.run(engine)


def run_in_child(job: EngineJob) -> Any:
    return job.run(_own_engine())


@cache
def _own_engine() -> "Engine":
    from sft_core.inference.engine import Engine  # It imports torch.

    return Engine()


def _place(model: ModelSpec, most: int) -> tuple[int, DeviceMap | None]:
    """How many devices one replica takes, up to `most`, and how it is split if it does not fit on
    one. What the devices cannot hold is offloaded to the CPU, and then to disk."""
    if model.gguf:  # llama.cpp spreads it over the devices that it sees.
        return most, None
    room = round(model.runtime.device.memory * _FOR_WEIGHTS)
    count = _parameters(model.weights)
    size = bytes_of_weights(count, count, model.numerics)
    if model.adapter:
        size += sum(file.stat().st_size for file in model.adapter.glob("*.safetensors"))
    # Quantized weights cannot be offloaded, and were trained whole on one device.
    if size <= room or not room or model.numerics.quantize:
        return 1, None
    devices = min(most, math.ceil(size / room))
    if not model.runtime.cuda:
        return devices, DeviceMap(gpus=(), cpu=room * devices)
    offloaded = round(host_memory() * _FOR_OFFLOAD / (most // devices))
    return devices, DeviceMap(gpus=(room,) * devices, cpu=offloaded)


def _parameters(folder: Path) -> int:
    count = 0
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "numpy") as tensors:
            names = tensors.keys()
            count += sum(math.prod(tensors.get_slice(name).get_shape()) for name in names)
    config = json.loads((folder / "config.json").read_bytes())
    width = 4 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 2
    return count or sum(file.stat().st_size for file in folder.glob("*.bin")) // width
