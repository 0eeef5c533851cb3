"""One worker on each of this host's devices, each with a whole model and a share of the work."""

from pathlib import Path

from sft_core.devices import reserved
from sft_core.hardware import threads_for
from sft_core.model.spec import ModelJob
from sft_core.store.outputs import Figures
from sft_core.workers import Worker, run_workers


def run_sharded(module: str, job: ModelJob, work: Path, most: int | None = None) -> Figures:
    """The figures of the first."""
    runtime, [node] = job.runtime, job.runtime.nodes
    count = min(node.processes, most or node.processes)
    with reserved(runtime.home, [node.but(processes=count)]) as [ours]:
        workers = [
            Worker(
                ["-m", module],
                job.but(shard=shard, shards=count),
                threads_for(count) | seeing_only([slot] if runtime.cuda else []),
            )
            for shard, slot in enumerate(ours.slots)
        ]
        return run_workers(workers, work, runtime.stall_minutes)[0]


def seeing_only(slots: list[int]) -> dict[str, str]:
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, slots))}
