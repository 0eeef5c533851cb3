"""Which devices of which hosts a run may use, and taking turns on them."""

import math
import os
import re
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from sft_core.base.errors import BadInput, excerpt
from sft_core.base.frozen import Document, Frozen
from sft_core.config.settings import TrainSettings
from sft_core.host import slurm
from sft_core.host.hardware import chosen_gpus, gpus
from sft_core.host.processes import Remote
from sft_core.store import Home
from sft_core.store.home import log_wait

_HOST_LINE = re.compile(r"(\w[\w.@:-]*)\s+slots=([1-9]\d*)")

_holder_name: ContextVar[str | None] = ContextVar("holder_name", default=None)


class Holder(Document):
    """Who has a device's lock. It is stored beside the lock, for those who wait."""

    name: str
    process: int
    host: str
    is_server: bool
    """A server keeps its devices until someone stops it."""

    def __str__(self) -> str:
        return f"{self.name} (process {self.process} on {self.host})"


class Node(Frozen):
    """One host of a training, and the devices on it that the run may use."""

    host: str
    slots: tuple[int, ...]
    """GPUs as nvidia-smi numbers them. On a CPU, the numbers only name locks."""
    processes: int
    """How many of those slots the run needs."""
    in_slurm: str | None = None
    """Slurm's name for it, if its ranks are started by srun."""
    number: int = 0
    """Its place among those nodes. The first is the one that the run is on."""

    @property
    def is_here(self) -> bool:
        own = socket.gethostname()
        return not self.number and self.host in ("localhost", own, own.split(".")[0])

    @property
    def remote(self) -> Remote | None:
        if self.in_slurm:
            return Remote(self.in_slurm, "srun")
        return None if self.is_here else Remote(self.host, "ssh")

    def lock(self, slot: int) -> str:
        """Slurm gives each job devices of its own, and may number every job's from 0."""
        host = socket.gethostname().split(".")[0] if self.is_here else self.in_slurm or self.host
        job = f"job{slurm.job_id()}.{self.number}-" if slurm.job_id() else ""
        return f"device-{job}{host}-{slot}"


def this_host(train: TrainSettings) -> Node:
    """This host as a node, for inference and for a training that has no hostfile."""
    wanted = None if train.hostfile else train.processes
    visible = tuple(gpu.index for gpu in gpus())
    if visible and (missing := set(train.devices or ()) - set(visible)):
        raise BadInput(
            f"train.devices names GPU {min(missing)}, but the visible ones are {list(visible)}."
        )
    chosen = chosen_gpus(train)
    slots = train.devices or tuple(gpu.index for gpu in chosen) or tuple(range(wanted or 1))
    if any(gpu.slice_of for gpu in chosen):
        if (wanted or 1) > 1:
            raise BadInput(
                f"train.processes is {wanted}, but a MIG slice cannot train together with another "
                "device. Use one process, or name whole GPUs in train.devices."
            )
        wanted = 1  # The run takes whichever slice is free.
    if wanted and wanted > len(slots):
        source = "train.devices names" if train.devices else "the visible GPUs are"
        raise BadInput(f"train.processes is {wanted}, but {source} only {len(slots)}.")
    return Node(host="localhost", slots=slots, processes=wanted or len(slots))


def training_nodes(train: TrainSettings) -> tuple[Node, ...]:
    if not train.hostfile:
        return _of_the_job(train, job) if (job := slurm.job_nodes()) else (this_host(train),)
    nodes = []
    for host, count in _read_hostfile(Path(train.hostfile)).items():
        slots = train.devices or tuple(range(count))
        nodes.append(Node(host=host, slots=slots, processes=len(slots)))
    if train.processes not in (None, total := sum(node.processes for node in nodes)):
        raise BadInput(f"train.processes is {train.processes}, but train.hostfile gives {total}.")
    return tuple(nodes)


@contextmanager
def holding_devices_as(name: str) -> Iterator[None]:
    """Those who wait for a device that is reserved in this block are told this name."""
    token = _holder_name.set(name)
    try:
        yield
    finally:
        _holder_name.reset(token)


@contextmanager
def reserved(home: Home, nodes: Sequence[Node], for_server: bool = False) -> Iterator[list[Node]]:
    """Wait for enough free devices, lock them, and yield the nodes with just those slots. It takes
    all of them or none, so two runs cannot each hold half of what the other needs."""
    name = "`sft serve-model`" if for_server else _holder_name.get() or _command()
    holder = Holder(name=name, process=os.getpid(), host=socket.gethostname(), is_server=for_server)
    with ExitStack() as held:
        logged = None
        while not (ours := _take(home, nodes, holder, held)):
            if (wait := _wait_for(home, nodes)) != logged:
                log_wait(*(logged := wait))
            time.sleep(1)
        if logged:
            log_wait("")
        yield ours


def _command() -> str:
    """This program, with its subcommand if it is ours. Other arguments may hold a secret."""
    program = Path(sys.argv[0]).name
    return f"`sft {sys.argv[1]}`" if program == "sft" else f"`{program or 'python'}`"


def _take(home: Home, nodes: Sequence[Node], holder: Holder, held: ExitStack) -> list[Node]:
    with home.lock("devices"), ExitStack() as attempt:
        ours = []
        for node in nodes:
            free = [slot for slot in node.slots if not home.is_locked(node.lock(slot))]
            if len(free) < node.processes:
                return []
            ours.append(node.but(slots=tuple(free[: node.processes])))
        for lock in (node.lock(slot) for node in ours for slot in node.slots):
            attempt.enter_context(home.lock(lock))
            with suppress(OSError):  # On a full disk, a model can still be scored or served.
                holder.save(home.lock_holder_file(lock))
        held.enter_context(attempt.pop_all())
        return ours


def _wait_for(home: Home, nodes: Sequence[Node]) -> tuple[str, bool]:
    """What is waited for and who has it, and whether the servers leave too few devices."""
    names, blocked = set(), False
    for node in nodes:
        taken = filter(home.is_locked, map(node.lock, node.slots))
        holders = [each for lock in taken if (each := Holder.at(home.lock_holder_file(lock)))]
        names |= set(map(str, holders))
        blocked |= len(node.slots) - sum(each.is_server for each in holders) < node.processes
    count = sum(node.processes for node in nodes)
    what = f"{count} free GPU{'s' * (count > 1)}" if gpus() else "the CPU"
    if names:
        what += f", held by {' and '.join(sorted(names))}"
    if blocked:
        what += ". Stop that server, or give each its own GPUs, with --device and train.devices"
    return what, blocked


def _of_the_job(train: TrainSettings, job: Sequence[slurm.JobNode]) -> tuple[Node, ...]:
    """A rank for each GPU, or on CPUs for each node. Fewer ranks take as few nodes as they can."""
    first, *others = job
    alone = this_host(train if not others else train.but(processes=None))
    if not others or (gpus() and train.processes and train.processes <= alone.processes):
        return (this_host(train).but(in_slurm=first.name),)
    if gpus():
        slots = [alone.slots, *(train.devices or _numbered(each) for each in others)]
    else:
        slots = [tuple(range(math.ceil((train.processes or 1) / len(job))))] * len(job)
    nodes, left = [], train.processes or sum(map(len, slots))
    for number, (each, own) in enumerate(zip(job, slots, strict=True)):
        if count := min(left, len(own)):
            node = Node(host=each.hostname, slots=own, processes=count)
            nodes.append(node.but(in_slurm=each.name, number=number))
        left -= count
    if left:
        total = sum(map(len, slots))
        raise BadInput(f"train.processes is {train.processes}, but the Slurm job has {total} GPUs.")
    return tuple(nodes)


def _numbered(node: slurm.JobNode) -> tuple[int, ...]:
    if not all(map(str.isdecimal, node.gpus)):
        raise BadInput(f"Slurm has given {node.name} MIG slices, which cannot train with others.")
    return tuple(map(int, node.gpus))


def _read_hostfile(file: Path) -> dict[str, int]:
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise BadInput(f"train.hostfile cannot be read: {error}") from None
    hosts: dict[str, int] = {}
    for number, line in enumerate(lines, start=1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        if not (match := _HOST_LINE.fullmatch(entry)) or match[1] in hosts:
            raise BadInput(
                f"train.hostfile: line {number} of {file} should name a new host, as in "
                f"`node-1 slots=8`, but it is {excerpt(line)}."
            )
        hosts[match[1]] = int(match[2])
    if not hosts:
        raise BadInput(f"train.hostfile: {file} names no host.")
    if sum(Node(host=host, slots=(), processes=0).is_here for host in hosts) > 1:
        raise BadInput(f"train.hostfile: {file} names this host twice.")
    return hosts
