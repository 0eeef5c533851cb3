"""Engines in worker processes: one replica of a model on each of this host's devices."""

import logging
import shutil
from contextlib import ExitStack
from pathlib import Path

from sft_core.base.frozen import Frozen
from sft_core.host.devices import reserved
from sft_core.host.hardware import threads_for, visible_gpus_env
from sft_core.host.workers import RunningWorker, Worker, await_results
from sft_core.inference.placement import SPREAD_OUT, place
from sft_core.model.spec import DeviceMap, ModelSpec
from sft_core.store import Figures

log = logging.getLogger(__name__)


class EngineJob(Frozen):
    """What every job for an engine has. The pool fills in the last three fields."""

    model: ModelSpec
    work: Path = Path()
    """A folder that outlasts a failed attempt, for partial results and logs."""
    is_export: bool = False
    """Load it as transformers and PEFT alone would, and fail if a weight is missing or unused."""
    replica: int = 0
    replicas: int = 1
    device_map: DeviceMap | None = None


class EnginePool(ExitStack):
    """Starts its workers for the first job, and keeps them and their devices until it is closed.

    Jobs for one base model share those workers, whatever their adapters. A job for another base
    gets new workers, since only the end of a process surely frees a GPU's memory.
    """

    def __init__(self) -> None:
        super().__init__()
        self._workers: list[RunningWorker] = []

    def run(self, job: EngineJob, max_replicas: int | None = None) -> Figures:
        """Each replica does its share of the job. Returns the figures of the first."""
        try:
            if self._can_take(job, max_replicas):
                workers = self._workers[:max_replicas]
                for replica, worker in enumerate(workers):
                    worker.send(self._share(job, replica, len(workers)))
            else:
                workers = self._start(job, max_replicas)
            return await_results(workers, job.work, job.model.runtime.stall_minutes)[0]
        except BaseException:
            self.close()
            raise

    def _share(self, job: EngineJob, replica: int, replicas: int) -> EngineJob:
        return job.but(replica=replica, replicas=replicas, device_map=self._device_map)

    def _can_take(self, job: EngineJob, max_replicas: int | None) -> bool:
        if not self._workers or job.model.load_key != self._load_key:
            return False
        return len(self._workers) >= min(self._capacity, max_replicas or self._capacity)

    def _start(self, job: EngineJob, max_replicas: int | None) -> list[RunningWorker]:
        self.close()
        self.callback(self._workers.clear)
        runtime, [node] = job.model.runtime, job.model.runtime.nodes
        per_replica, device_map = place(job.model, node.processes)
        self._load_key, self._capacity = job.model.load_key, node.processes // per_replica
        replicas = min(self._capacity, max_replicas or self._capacity)
        if device_map:
            log.info(SPREAD_OUT)
        wanted = [node.but(processes=replicas * per_replica)]
        [ours] = self.enter_context(reserved(runtime.home, wanted))
        # Named after a lock that we hold, the folder is ours alone and safe from `sft gc`.
        folder = runtime.home.work(ours.lock(ours.slots[0]))
        shutil.rmtree(folder, ignore_errors=True)
        self.callback(shutil.rmtree, folder, ignore_errors=True)
        self._device_map = device_map and device_map.but(folder=folder)
        for replica in range(replicas):
            slots = list(ours.slots[replica * per_replica :][:per_replica]) if runtime.cuda else []
            share = self._share(job, replica, replicas)
            environment = threads_for(replicas) | visible_gpus_env(slots)
            worker = Worker(["-m", "sft_core.inference.worker"], share, environment, resident=True)
            self._workers.append(self.enter_context(RunningWorker(worker, folder / str(replica))))
        return self._workers
