"""The memory budget that all ranks keep to, and the memory that they really took."""

import resource
from typing import Any

import psutil
import torch
import torch.distributed as distributed

from sft_core.base.errors import BadInput
from sft_core.host.hardware import Device
from sft_core.memory.budget import Budget
from sft_core.memory.measuring import measure_activations
from sft_core.memory.memory_profile import Footprint, ParameterCounts
from sft_core.model import kernels
from sft_core.model.layers import parameter_count
from sft_core.model.paths import ModelPath
from sft_core.training.job import Job, OomFallback, memory_setup


def agreed_budget(job: Job, counts: ParameterCounts, path: ModelPath, oom: OomFallback) -> Budget:
    """The budget of the rank with the least memory: all ranks must split a step the same way."""
    device = job.execution.runtime.device
    if path.device.type == "cuda":  # Another node's GPUs may differ from the launching host's.
        gpu = torch.cuda.get_device_properties(path.device)
        capability = kernels.capability(path.device)
        device = Device(name=gpu.name, memory=gpu.total_memory, capability=capability)
    setup = memory_setup(job.settings, job.execution, device)
    footprint = Footprint(weights=counts, activations=measure_activations(path))
    own = Budget(footprint, setup.but(checkpointing=True) if oom.checkpointing else setup)
    budgets = [own] * distributed.get_world_size()
    distributed.all_gather_object(budgets, own)
    return min(budgets, key=lambda each: (each.capacity(False), each.usable))


class PeakMemory:
    def __init__(self, cuda: bool) -> None:
        """Create this before loading the model: on a CPU it notes what Python already holds."""
        self._cuda = cuda
        self._runtime = 0 if cuda else psutil.Process().memory_info().rss

    def of_fullest_rank(self) -> tuple[int, int]:
        """The peak bytes, and the part that the budget estimates: on a CPU, less Python's own."""
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        own = torch.cuda.max_memory_allocated() if self._cuda else resident
        peak = torch.tensor([own, own - self._runtime], device="cuda" if self._cuda else "cpu")
        distributed.all_reduce(peak, distributed.ReduceOp.MAX)
        return int(peak[0]), int(peak[1])


# JOINED: Keeps the tensors of an 8-bit optimizer within the size limit of bitsandbytes.

# Its kernels take a tensor's size as an int32. The margin is for ZeRO's padding.
MOST_ELEMENTS = 2**31 - 2**16


def split_groups(groups: list[dict[str, Any]], shards: int) -> list[dict[str, Any]]:
    """Split each parameter group that is too large into several with the same settings. ZeRO hands
    the optimizer this rank's shard of a group as one flat tensor, which must be under the limit."""
    most = MOST_ELEMENTS * shards
    parts: list[dict[str, Any]] = []
    for group in groups:
        parts.append(group | {"params": []})
        size = 0
        for parameter in group["params"]:
            if (count := parameter_count(parameter)) > most:
                raise BadInput(
                    f"train.adam_8bit: one of the model's tensors has {count:,} weights, which is "
                    "more than an 8-bit optimizer can count. Turn it off, or use more GPUs."
                )
            if size + count > most:
                parts.append(group | {"params": []})
                size = 0
            parts[-1]["params"].append(parameter)
            size += count
    return parts
