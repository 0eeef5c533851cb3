"""Copies of a model on this host's devices, each in a worker with a share of the work."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from sft_core.host.devices import reserved
from sft_core.host.hardware import cuda_name, threads_for
from sft_core.host.workers import Worker, run_workers
from sft_core.inference.placement import place
from sft_core.model.spec import ModelJob
from sft_core.store.outputs import Figures

log = logging.getLogger(__name__)


def run_sharded(module: str, job: ModelJob, work: Path, most: int | None = None) -> Figures:
    """At most that many copies. Returns the figures of the first."""
    runtime, [node] = job.runtime, job.runtime.nodes
    with TemporaryDirectory(prefix="offload-", dir=work) as scratch:
        each, split = place(job, node.processes, Path(scratch))
        copies = min(node.processes // each, most or node.processes)
        if split:
            log.info("The model is too large for one device, and is split over what there is")
        with reserved(runtime.home, [node.but(processes=copies * each)]) as [ours]:
            slots = list(ours.slots) if runtime.cuda else []
            workers = [
                Worker(
                    ["-m", module],
                    job.but(shard=shard, shards=copies, split=split),
                    threads_for(copies) | seeing_only(slots[shard * each :][:each]),
                )
                for shard in range(copies)
            ]
            return run_workers(workers, work, runtime.stall_minutes)[0]


def seeing_only(slots: list[int]) -> dict[str, str]:
    names = ",".join(map(cuda_name, slots))
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": names}
