"""A Slurm job: its nodes and their GPUs, and starting a process on one of them."""

import os
import shutil
import socket
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sft_core.base.errors import BadInput, Transient

# srun takes these from the job's #SBATCH lines. They would give a step of one task one task's share
# of its node, and a step on one node the count of the whole job.
_OF_THE_JOBS_TASKS = (
    *("NTASKS", "NPROCS", "NTASKS_PER_NODE", "NTASKS_PER_GPU", "CPUS_PER_TASK", "CPUS_PER_GPU"),
    *("GPUS", "GPUS_PER_TASK", "TRES_PER_TASK", "GPU_BIND", "TRES_BIND", "DISTRIBUTION"),
)
_DESCRIBE = 'echo "sft-node $SLURMD_NODENAME $(uname -n) $CUDA_VISIBLE_DEVICES"'
_ANSWER_SECONDS = 300


class JobNode(NamedTuple):
    name: str
    """Slurm's name for it, which no name server need know."""
    hostname: str
    gpus: tuple[str, ...]
    """As CUDA_VISIBLE_DEVICES names them in a step there."""


def job_id() -> str | None:
    """Of the job that this process is in. It stays the same when the job is requeued."""
    return os.environ.get("SLURM_JOB_ID") or None


def is_requeued() -> bool:
    return bool(job_id()) and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def job_nodes() -> tuple[JobNode, ...]:
    """The nodes to start ranks on, this one first. There are none outside a job, and none if it has
    one node on which sft already is a step, or is in a container without srun."""
    if not job_id():
        return ()
    if os.environ.get("SLURM_PROCID", "0") != "0":
        raise BadInput("srun has started sft several times. Leave srun out: sft starts its ranks.")
    count = int(os.environ.get("SLURM_JOB_NUM_NODES") or os.environ.get("SLURM_NNODES") or 1)
    if count == 1 and ("SLURM_STEP_ID" in os.environ or not shutil.which("srun")):
        return ()
    if not shutil.which("srun"):
        raise BadInput(f"This Slurm job has {count} nodes, but srun is not on the PATH.")
    nodes, here = _described(job_id(), count), os.environ.get("SLURMD_NODENAME")
    # The shell of `salloc` is on none of them, or else is not held to the job's GPUs.
    own = [
        each
        for each in nodes
        if each.name == here
        or (not here and not each.gpus and each.hostname == socket.gethostname())
    ]
    if not own:
        raise BadInput(
            "sft scores models where it runs, so start it on a node of the Slurm job: with sbatch, "
            "or under salloc with `srun --nodes=1 --ntasks=1 sft …`."
        )
    return (own[0], *(each for each in nodes if each != own[0]))


def on_node(name: str, command: list[str], folder: Path) -> list[str]:
    """The command as a step that has all of the job's share of that node."""
    return _srun("--nodes=1", "--ntasks=1", f"--nodelist={name}", f"--chdir={folder}", *command)


def _srun(*arguments: str) -> list[str]:
    unset = [f"--unset=SLURM_{name}" for name in _OF_THE_JOBS_TASKS]
    options = ("--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--quiet")
    return ["env", *unset, "srun", *options, *_all_gpus(), *arguments]


def _all_gpus() -> list[str]:
    """Under `--gpus-per-task`, a step gets one task's GPUs unless it asks for a number."""
    if "SLURM_GPUS_PER_TASK" not in os.environ:
        return []
    if "," in os.environ.get("SLURM_TASKS_PER_NODE", ""):
        raise BadInput("This Slurm job's tasks are spread unevenly. Ask for --gpus-per-node.")
    return [f"--gpus-per-node={os.environ.get('SLURM_GPUS_ON_NODE', 0)}"]


@cache
def _described(_job: str | None, count: int) -> tuple[JobNode, ...]:
    """Each node is asked, as they may have different GPUs, and cgroups number those anew."""
    everywhere = (f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1")
    command = _srun(*everywhere, "sh", "-c", _DESCRIBE)
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_ANSWER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Transient(f"srun has not started in {_ANSWER_SECONDS} seconds.") from None
    found = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("sft-node ")]
    if len(found) != count:
        raise Transient(f"srun cannot reach the job's {count} nodes: {done.stderr.strip()}")
    return tuple(
        JobNode(
            name, hostname, tuple(gpus[0].split(",")) if gpus not in ([], ["NoDevFiles"]) else ()
        )
        for name, hostname, *gpus in sorted(found)
    )
