"""The train step: start the worker under DeepSpeed's launcher on each node, and follow it."""

import base64
import json
import logging
from collections.abc import Sequence
from pathlib import Path

from sft_core.base.errors import Transient
from sft_core.base.frozen import Frozen
from sft_core.host.devices import Node, reserved
from sft_core.host.hardware import accelerator_env, cuda_name, threads_for
from sft_core.host.processes import free_port
from sft_core.host.workers import Worker, run_workers
from sft_core.store import Figures
from sft_core.training import checkpoints
from sft_core.training.environment import environment_of
from sft_core.training.job import ExecutionSettings, Job, TrainingSettings
from sft_core.training.oom_fallback import OomFallback

log = logging.getLogger(__name__)


def train(
    settings: TrainingSettings, output: Path, execution: ExecutionSettings, **inputs: Path
) -> Figures:
    """Run the training. After a transient failure, restart it with the GPUs still held, provided
    that the attempt made progress. So a long training does not use up the task's few retries."""
    work, runtime = output.parent, execution.runtime
    job = Job(settings=settings, execution=execution, output=output, work=work, **inputs)

    def progress() -> tuple[list[int], OomFallback]:
        return checkpoints.sealed_steps(work), OomFallback.of(work)

    with reserved(runtime.home, runtime.nodes) as nodes:
        while True:
            before, workers = progress(), launchers(nodes, runtime.cuda, job)
            try:
                figures = run_workers(workers, work, runtime.stall_minutes)[0]
                return figures | {"environment": environment_of(runtime)}
            except Transient as fault:
                if progress() == before:
                    raise
                log.warning("%s\nStarting the worker again.", fault)


def launchers(
    nodes: Sequence[Node], cuda: bool, job: Frozen, module: str = "sft_core.training.worker"
) -> list[Worker]:
    """The launcher that the `deepspeed` command would start on each node. We start them ourselves
    so that each has a guard, which kills it if the run dies; that command's SSH gives none."""
    devices = {n.host: list(map(cuda_name if n.is_here else str, n.slots)) for n in nodes}
    world = base64.urlsafe_b64encode(json.dumps(devices).encode())
    on_loopback = all(node.host == "localhost" or node.host.startswith("127.") for node in nodes)
    master = "127.0.0.1" if on_loopback or len(nodes) == 1 else nodes[0].host.rpartition("@")[2]
    command = [
        *("-m", "sft_core.training.launch", f"--world_info={world.decode()}"),
        *(f"--master_addr={master}", f"--master_port={free_port()}", "--no_local_rank"),
    ]
    interface = {"GLOO_SOCKET_IFNAME": "lo"} if master == "127.0.0.1" and not cuda else {}
    workers = []
    for rank, node in enumerate(nodes):
        arguments = [*command, f"--node_rank={rank}", "--module", module]
        environment = threads_for(node.processes) | accelerator_env(cuda) | interface
        workers.append(Worker(arguments, job, environment, None if node.is_here else node.host))
    return workers
