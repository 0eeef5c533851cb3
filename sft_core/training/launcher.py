"""Training as cached work: its key, and running it under DeepSpeed's launcher on each node."""

import base64
import json
import logging
import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sft_core import legacy
from sft_core.base.digests import installed_versions
from sft_core.base.errors import Transient
from sft_core.base.frozen import Frozen
from sft_core.config.settings import Recipe
from sft_core.data.tables import SELECTION
from sft_core.host.devices import Node, reserved
from sft_core.host.hardware import accelerator_env, cuda_name, driver_version, threads_for
from sft_core.host.processes import free_port
from sft_core.host.workers import Worker, run_workers
from sft_core.model.spec import Runtime
from sft_core.store import UNBUILT, Home, Output, Part, Work
from sft_core.store.models import Lineage, ModelPin
from sft_core.store.outputs import LIBRARIES
from sft_core.text.token_rows import TokenRows
from sft_core.training import checkpoints
from sft_core.training.batching import BatchSchedule
from sft_core.training.job import (
    VERSION,
    ExecutionSettings,
    Job,
    OomFallback,
    TrainingSettings,
    execution_for,
    settings_for,
)
from sft_core.training.stats import TrainingStats

log = logging.getLogger(__name__)

# Besides those in every manifest.
_MORE_LIBRARIES = ("accelerate", "bitsandbytes", "numpy")


def train_work(
    home: Home,
    recipe: Recipe,
    base: ModelPin,
    weights: Part,
    tokenizer: Part,
    tokens: Output,
    table: Path | None = None,
) -> Work:
    """A training that starts from the base model. `table` is as in a `Job`."""
    # The key needs no tokenizer, as the rows are ids, and rows to measure on only to pick by them.
    keyed, unkeyed = {"rows": tokens.part("train"), "weights": weights}, {"tokenizer": tokenizer}
    if recipe.train.keep_best:
        keyed["holdout"] = tokens.part(SELECTION)
    else:
        unkeyed["holdout"] = tokens.part("holdout")
    how: dict[str, Any] = {name: part.path for name, part in unkeyed.items()}
    how |= {"execution": execution_for(home, recipe, base), "table": table}
    settings = settings_for(recipe, None if weights == UNBUILT else weights.path)
    return Work("train", VERSION, train, settings, keyed, how)


def continuing(home: Home, work: Work, start: Part | None, lineage: Lineage | None) -> Work:
    """The same training, but from the model `start`. It takes over an equivalent one's cache key if
    that has already begun. `lineage` says how `start` was trained, if it is the champion."""
    equivalents = legacy.equivalent_trainings(home, work, work.how["execution"].train.deepspeed)

    def starting_from(start: Part | None) -> Work:
        inputs = {**work.inputs, "start": start} if start else work.inputs
        works = [replace(each, inputs=inputs) for each in equivalents]
        for each in works:
            if home.output(each.step, each.key).exists() or home.work(each.key).exists():
                return each
        return works[0]

    # A champion is not trained again on the very rows and settings that made it.
    if start and lineage and lineage.key_without_start in [each.key for each in equivalents]:
        if not lineage.start:
            return starting_from(None)
        if (own := starting_from(UNBUILT.but(digest=lineage.start))).find(home):
            return own
    return starting_from(start)


def lineage_of(trained: Output) -> Lineage:
    key = trained.manifest.key
    start = (inputs := dict(key.inputs)).pop("start", None)
    return Lineage(lesson=key.but(inputs=inputs).digest, start=start, key=key)


def tokens_to_train(full: Work) -> int:
    """Those of a `train_work` that is not cached."""
    assert isinstance(full.settings, TrainingSettings)
    rows = TokenRows(full.inputs["rows"].path)
    return BatchSchedule.of(rows, full.settings).tokens(rows)


def train(
    settings: TrainingSettings,
    output: Path,
    execution: ExecutionSettings,
    order: NDArray[np.intp] | None = None,
    score_reference: Callable[[], dict[str, Path]] = dict,
    **inputs: Any,
) -> TrainingStats:
    """Run the training. After a transient failure, restart it with the GPUs still held, provided
    that the attempt made progress. So a long training does not use up the task's few retries."""
    work, runtime = output.parent, execution.runtime
    inputs |= score_reference()  # Before the devices are taken, as it needs them.
    if order is not None:
        np.save(inputs.setdefault("order", work / "order.npy"), order)
    job = Job(settings=settings, execution=execution, output=output, work=work, **inputs)

    def progress() -> tuple[list[int], OomFallback]:
        return checkpoints.complete_steps(work), OomFallback.of(work)

    with reserved(runtime.home, runtime.nodes) as nodes:
        while True:
            before, workers = progress(), launchers(nodes, runtime.cuda, job)
            try:
                figures = run_workers(workers, work, runtime.stall_minutes)[0]
                return TrainingStats(**figures, environment=environment_of(runtime))
            except Transient as fault:
                if progress() == before:
                    raise
                log.warning("%s\nStarting the worker again.", fault)


def launchers(
    nodes: Sequence[Node], cuda: bool, job: Frozen, module: str = "sft_core.training.worker"
) -> list[Worker]:
    """The launcher that the `deepspeed` command would start on each node. We start them ourselves
    so that each has a guard, which kills it if the run dies; that command's SSH gives none."""
    devices = {
        node.in_slurm or node.host: list(map(cuda_name if node.is_here else str, node.slots))
        for node in nodes
    }
    world = base64.urlsafe_b64encode(json.dumps(devices).encode())
    on_loopback = all(node.host == "localhost" or node.host.startswith("127.") for node in nodes)
    is_one_host = len({node.host for node in nodes}) == 1
    master = "127.0.0.1" if on_loopback or is_one_host else nodes[0].host.rpartition("@")[2]
    command = [
        *("-m", "sft_core.training.node", f"--world_info={world.decode()}"),
        *(f"--master_addr={master}", f"--master_port={free_port()}", "--no_local_rank"),
    ]
    interface = {"GLOO_SOCKET_IFNAME": "lo"} if master == "127.0.0.1" and not cuda else {}
    workers = []
    for rank, node in enumerate(nodes):
        arguments = [*command, f"--node_rank={rank}", "--module", module]
        environment = threads_for(node.processes) | accelerator_env(cuda) | interface
        workers.append(Worker(arguments, job, environment, node.remote))
    return workers


def environment_of(runtime: Runtime) -> dict[str, str]:
    """The software and hardware of a training, as others may give other weights. It is that of
    this host, even where the training has several."""
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    found = {
        "python": platform.python_version(),
        **installed_versions(*LIBRARIES, *_MORE_LIBRARIES),
        "processor": processor[1] if processor else platform.machine(),
        "device": runtime.device.name,
        "hosts": str(len(runtime.nodes)),
    }
    if runtime.cuda:
        return found | {"driver": str(driver_version())} | installed_versions("liger-kernel")
    return found | {"threads": threads_for(runtime.nodes[0].processes)["OMP_NUM_THREADS"]}
