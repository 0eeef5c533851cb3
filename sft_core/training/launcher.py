"""The train step: start the worker under the `deepspeed` launcher, and follow it."""

import os
from pathlib import Path

from sft_core.errors import Transient
from sft_core.hardware import gpus, threads_for
from sft_core.processes import free_port
from sft_core.store.outputs import Figures
from sft_core.training.job import Conduct, Job, TrainingSettings
from sft_core.workers import Worker, run_workers


def train(settings: TrainingSettings, output: Path, conduct: Conduct, **inputs: Path) -> Figures:
    work = output.parent
    overflows = len(list(work.glob("out-of-memory-*")))
    job = Job(
        settings=settings,
        conduct=conduct,
        output=output,
        work=work,
        memory_share=0.5**overflows,
        **inputs,
    )
    ranks, cuda = conduct.runtime.processes, conduct.runtime.cuda
    worker = Worker(command(ranks, cuda, "sft_core.training.worker"), job, environment(ranks, cuda))
    try:
        return run_workers([worker], work)[0]
    except Transient as error:
        if "OutOfMemoryError" not in str(error):
            raise
        (work / f"out-of-memory-{overflows}").touch()
        raise Transient(
            "Out of memory. The next attempt holds half as many tokens at a time. If that is not "
            f"enough: train.zero_stage=3, model.quantize=4bit, or a lower data.max_length.\n{error}"
        ) from None


def command(ranks: int, cuda: bool, module: str) -> list[str]:
    """What the `deepspeed` script runs, with the Python that we run in."""
    slots = [gpu.index for gpu in gpus()[:ranks]] if cuda else range(ranks)
    return [
        *("-m", "deepspeed.launcher.runner"),
        # Unless told otherwise, it uses a hostfile that happens to lie in /job.
        *("--hostfile", os.devnull + ".none"),
        *("--include", "localhost:" + ",".join(map(str, slots))),
        *("--master_addr", "127.0.0.1", "--master_port", str(free_port())),
        *("--no_local_rank", "--module", module),
    ]


def environment(ranks: int, cuda: bool) -> dict[str, str]:
    threads = threads_for(ranks)
    if not cuda:
        return threads | {
            "DS_ACCELERATOR": "cpu",
            "GLOO_SOCKET_IFNAME": "lo",
            "LOCAL_SIZE": str(ranks),
        }
    return threads | {
        # The slots above are nvidia-smi's, so the launcher must see every GPU, in that order.
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(max(gpu.index for gpu in gpus()) + 1))),
        # Every tree has a size of its own, which would fragment a pool of fixed blocks.
        "PYTORCH_ALLOC_CONF": os.environ.get("PYTORCH_ALLOC_CONF", "expandable_segments:True"),
    }
